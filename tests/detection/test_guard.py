import io
import json
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image

import mantlet
from mantlet import masking
from mantlet.cli import run
from mantlet.detection.distances import logit_margin
from mantlet.detection.evidence import Evidence
from mantlet.detection.examples import Attacker
from mantlet.detection.graph import attach, dense
from mantlet.detection.team import calibrate
from mantlet.errors import InputError
from mantlet.network import Builder, Runner, ops, save, to_module, to_onnx
from tests.training.helper import robust_and_fragile


@pytest.fixture(scope="module")
def guarded(network, digits, tmp_path_factory):
    path = tmp_path_factory.mktemp("guard") / "guarded.onnx"
    return mantlet.guard(network, digits, 0.1, path), path


@pytest.fixture(scope="module")
def features():
    data = robust_and_fragile()
    return mantlet.train(data, arch="mlp", defence="none", widths=[8], epochs=5).network, data


def outputs(path, x):
    return onnxruntime.InferenceSession(path).run(None, {"input": x})


def kinds(result):
    return [part.kind for part in result.detectors]


def test_the_file_is_standard_onnx_with_unchanged_logits(guarded, network, digits):
    result, path = guarded
    model = onnx.load(path)
    onnx.checker.check_model(model, full_check=True)
    assert {node.domain for node in model.graph.node} == {""}
    assert [output.name for output in model.graph.output] == ["logits", "score", "flag"]
    logits, score, flag = outputs(path, digits.test.x)
    np.testing.assert_allclose(logits, Runner(network)(digits.test.x), atol=1e-5)
    np.testing.assert_array_equal(flag, score > result.threshold)
    assert mantlet.inspect(path).provenance["guard"]["threshold"] == result.threshold
    assert outputs(path, digits.test.x[:1])[2].shape == (1,)
    assert result.bytes_added == path.stat().st_size - to_onnx(network).ByteSize() < 32_000
    assert not masking.unsupported(result.guarded.joint)


def test_false_alarms_are_the_files_and_stay_low_with_noise_and_jpeg(guarded, digits):
    result, path = guarded
    assert result.false_alarms == outputs(path, digits.test.x)[2].mean()
    assert 0.025 < result.false_alarms < 0.07
    assert kinds(result)[:2] == ["logit margin", "patch filter"]

    def as_jpeg(image):
        Image.fromarray(np.uint8(np.rint(255 * image[0]))).save(
            file := io.BytesIO(), "jpeg", quality=90
        )
        return np.float32(Image.open(file))[None] / 255

    noise = np.random.default_rng(5).normal(0, 1 / 255, digits.test.x.shape)
    noisy = outputs(path, np.float32((digits.test.x + noise).clip(0, 1)))[2].mean()
    jpeg = outputs(path, np.stack([as_jpeg(image) for image in digits.test.x]))[2].mean()
    assert jpeg == result.jpeg_false_alarms < 0.1
    assert noisy == pytest.approx(result.noisy_false_alarms, abs=0.02) and noisy < 0.1


@pytest.mark.parametrize(
    ("attack", "eps"), [("FGSM", 0.1), ("LinfPGD", 0.1), ("L2DeepFoolAttack", 9)]
)
def test_another_librarys_attacks_are_found(guarded, network, digits, attack, eps):
    import foolbox

    x, y = torch.from_numpy(digits.test.x[:200]), torch.from_numpy(digits.test.y[:200])
    model = foolbox.PyTorchModel(to_module(network), (0, 1))
    torch.manual_seed(0)
    _, attacked, fooled = getattr(foolbox.attacks, attack)()(model, x, y, epsilons=eps)
    successful = attacked[fooled & (model(x).argmax(1) == y)].numpy()
    assert len(successful) > 100
    assert outputs(guarded[1], successful)[2].mean() > 0.97


def test_the_informed_attack_is_reported_beside_the_detection_rate(guarded, digits, capsys):
    result, path = guarded
    assert min(found.detection_rate for found in result.detection[:3]) > 0.97
    assert result.informed.detection_rate > 0.97 > 0.7 > result.informed.informed_detection_rate
    data, saved, report = (path.parent / name for name in ("d.npz", "a.npz", "r.json"))
    np.savez(data, x_test=digits.test.x[:100], y_test=digits.test.y[:100])
    words = ["evaluate", path, "--data", data, "--eps", "0.1", "--effort", "quick"]
    assert run([*map(str, words), "--json", str(report), "--save-adversarial", str(saved)]) == 0
    figures = json.loads(report.read_text())
    assert f"{figures['guard']['wrong_and_unflagged']:.2%}" in capsys.readouterr().out
    with np.load(saved) as found:
        logits, _, flag = outputs(path, found["x"])
        assert np.abs(found["x"] - digits.test.x[found["index"]]).max() <= 0.1
        assert (logits.argmax(1) != found["y"]).all()
    assert figures["guard"]["wrong_and_unflagged"] == (~flag).sum() / 100
    assert figures["robust_accuracy"] == pytest.approx(1 - len(flag) / 100)


def test_an_input_that_breaks_the_arithmetic_is_flagged(guarded, digits):
    x = digits.test.x[:3].copy()
    x[:, 0, 14, 14] = np.nan, np.inf, -np.inf
    assert outputs(guarded[1], x)[2].all()


def test_test_data_has_no_say_in_the_detector(guarded, network, digits, caplog):
    noise = np.random.default_rng(0).random((40, 1, 28, 28), "f4")
    other = replace(digits, read_test=lambda: replace(digits.test[:40], x=noise))
    result = mantlet.guard(network, other, 0.1)
    assert result.model == guarded[0].model
    assert result.false_alarms > 0.9
    assert "above the target" in caplog.text
    assert len(result.limits) == len(guarded[0].limits) + 1


def test_a_foreign_convolutional_model_within_a_device(shared, digits):
    path = shared / "models/zoo_mnist8_cntk.onnx"
    result = mantlet.guard(path, digits, 0.3, limit=100, device="stm32f407")
    assert result.false_alarms < 0.1
    assert min(found.detection_rate for found in result.detection[:3]) > 0.95
    masking.footprint(result.guarded, None, "stm32f407", digits.domain)


def test_features_get_no_patch_filter_and_can_be_guarded_again(features, tmp_path):
    first = mantlet.guard(*features, 0.1, tmp_path / "g.onnx")
    assert "patch filter" not in kinds(first)
    assert first.noisy_false_alarms is first.jpeg_false_alarms is None
    assert first.false_alarms < 0.1
    again = mantlet.guard(tmp_path / "g.onnx", features[1], 0.1, false_alarms=0.3)
    assert [output.name for output in again.model.graph.output] == ["logits", "score", "flag"]
    assert 0.2 < again.false_alarms < 0.4


def test_attacks_that_all_fail_give_no_detection_rate(features):
    result = mantlet.guard(*features, 1e-7)
    assert {(found.successful, found.detection_rate) for found in result.detection} == {(0, None)}


def test_memory_bounds_the_file(features):
    free = mantlet.guard(*features, 0.1, method="full-nic")
    tight = mantlet.guard(*features, 0.1, method="nic", memory=free.bytes_added // 2)
    assert tight.bytes_added <= free.bytes_added // 2
    assert 0 < len(tight.detectors) < len(free.detectors)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"false_alarms": 5}, "between 0 and 1"),
        ({"false_alarms": 1e-4}, "9,999 held-out"),
        ({"method": "magic"}, "one of compact"),
        ({"memory": "lots"}, "such as 4000"),
        ({"memory": 100}, "no detector fits.*allows 100"),
        ({"memory": "1k", "method": "full-nic"}, "every layer does not fit"),
        ({"latency": 0}, "microseconds above 0"),
        ({"latency": 1e-3, "method": "full-nic"}, "--latency allows"),
        ({"device": "abacus"}, "unknown device"),
        ({"device": "stm32f407", "method": "nic"}, "no masked form"),
    ],
)
def test_what_cannot_be_done_is_refused_and_nothing_is_lost(features, tmp_path, options, cause):
    save(features[0], path := tmp_path / "m.onnx")
    before = path.read_bytes()
    with pytest.raises(InputError, match=cause):
        mantlet.guard(*features, 0.1, path, **options)
    assert path.read_bytes() == before


def test_a_model_that_knows_its_photographs_by_heart_keeps_the_rate_on_new_ones():
    random = np.random.default_rng(0)
    x = np.float32(random.integers(256, size=(1200, 3, 24, 24)) / 255)
    y = np.arange(1200) % 2
    weight = np.linalg.lstsq(x[:800].reshape(800, -1) - 0.5, y[:800] - 0.5)[0]
    builder = Builder((3, 24, 24))
    builder.add(ops.Reshape((len(weight),)))
    builder.add(dense([0 * weight, weight], [0, -weight.sum() / 2]))
    network, data = builder.network(), mantlet.load_data((x[:800], y[:800]))
    attacker = Attacker(network, 0.1, data.domain, 0)
    team = dict.fromkeys(logit_margin(Evidence(data.train, attacker, None)), 1.0)
    guarded = attach(network, calibrate(team, data.train, attacker, 0.05))
    assert (Runner(network)(x[:800]).argmax(1) == y[:800]).all()
    assert guarded.flags(x[800:]).mean() < 0.09
    assert np.mean(guarded.scores(x[800:]) > np.quantile(guarded.scores(x[:800]), 0.95)) > 0.5
