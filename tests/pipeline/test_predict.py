import json

import numpy as np
import pytest
import torch

import mantlet
from mantlet.data import demo_digits
from mantlet.errors import InputError


@pytest.mark.parametrize(
    "name", ["burn_cnn_bn_logsoftmax.onnx", "marabou_keras_cnn_nhwc.onnx", "zoo_mnist8_int8.onnx"]
)
def test_accuracy_is_onnxruntimes(shared, name):
    entries = json.loads((shared / "models/manifest.json").read_text())
    (entry,) = (entry for entry in entries if entry["file"] == name)
    given = {key: entry[key] for key in ("scale", "mean", "std")}
    result = mantlet.predict(shared / "models" / name, shared / "data/mnist", limit=1000, **given)
    assert result.accuracy * 1000 == pytest.approx(entry["correct_of_first_1000"], abs=1.1)
    assert len(result.labels) == result.samples == 1000
    assert result.flags is None


def test_a_users_module_runs_on_all_of_their_arrays():
    torch.manual_seed(0)
    module, x = torch.nn.Linear(5, 3), torch.rand(50, 5)
    y = module(x).argmax(1)
    result = mantlet.predict(module, (x, y), bounds=(0, 1))
    np.testing.assert_array_equal(result.labels, y[result.index])
    assert (result.samples, result.accuracy) == (50, 1)


def test_a_model_for_other_data_is_refused(shared):
    with pytest.raises(InputError, match="1x28x28"):
        mantlet.predict(shared / "models/oval_cifar_base_kw.onnx", demo_digits())


def test_inspect_counts_as_pytorch_does():
    nn = torch.nn
    module = nn.Sequential(nn.Conv2d(1, 2, 5, 3), nn.ReLU(), nn.Flatten(), nn.Linear(128, 10))
    result = mantlet.inspect(module, demo_digits())
    assert result.parameters == sum(p.numel() for p in module.parameters())
    assert result.multiplications == 128 * 25 + 128 * 10
    assert [layer.shape for layer in result.layers] == [(2, 8, 8), (2, 8, 8), (128,), (10,)]
    assert all(answer.startswith("yes") for answer in result.stages.values())


def test_inspect_names_what_cannot_be_compiled(shared):
    stages = mantlet.inspect(shared / "models/marabou_attention_pgd.onnx").stages
    assert stages["compile"].startswith("no") and "MatMul" in stages["compile"]
