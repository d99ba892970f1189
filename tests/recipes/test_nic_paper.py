import numpy as np
import onnxruntime
import pytest

import mantlet
from benchmarks import guard_runtimes
from mantlet.data import demo_digits
from recipes import nic_paper as recipe


@pytest.fixture(scope="module")
def reproduced(tmp_path_factory):
    data, stem = demo_digits(), tmp_path_factory.mktemp("nic") / "dense"
    network = mantlet.train(data, arch="mlp", defence="none", widths=[32], epochs=3).network
    return recipe.detection(network, data, stem), stem, data.test.x


def test_invariants_keep_the_false_alarms_only_when_calibrated_together(reproduced, capsys):
    result, stem, x = reproduced
    assert max(found["clean"] for found in result["invariants"]) < 0.08 < result["any"]["clean"]
    for team in "all", "chosen":
        flag = onnxruntime.InferenceSession(f"{stem}-{team}.onnx").run(["flag"], {"input": x})[0]
        assert 0.01 < flag.mean() == result[team]["clean"] < 0.08
    assert result["chosen"]["bytes"] < result["all"]["bytes"]
    recipe.show_detection({"dense": result}, stem.parent)
    assert "| dense |" in capsys.readouterr().out


def test_the_three_designs_run_the_same_detectors(reproduced):
    _, stem, x = reproduced
    scores = []
    for name in recipe.DESIGNS:
        with guard_runtimes.DESIGNS[name](f"{stem}-all.onnx") as call:
            scores.append([call(sample[None])[0] for sample in x[:20]])
    assert np.ptp(scores[0]) > 0.1
    np.testing.assert_allclose(scores[:2], [scores[2]] * 2, atol=1e-3)
