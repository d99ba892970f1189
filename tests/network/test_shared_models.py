import json
import warnings

import numpy as np
import pytest
import torch
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import mantlet
from mantlet.data import load_data
from mantlet.network import Runner, check_preprocessing, import_file, read_network, save
from tests.conftest import SHARED
from tests.network.helpers import kinds, noise, run_onnx

MANIFEST = SHARED / "models" / "manifest.json"
ENTRIES = json.loads(MANIFEST.read_text()) if MANIFEST.exists() else [{"file": "", "data": "none"}]


@pytest.fixture(scope="module")
def data(shared):
    return {name: load_data(shared / "data" / name, limit=1000) for name in ("mnist", "cifar10")}


@pytest.mark.parametrize("entry", [e for e in ENTRIES if e["data"]], ids=lambda e: e["file"])
def test_the_published_count_is_reproduced(entry, shared, data, tmp_path):
    path, test = shared / "models" / entry["file"], data[entry["data"]].test
    options = {name: entry[name] for name in ("scale", "mean", "std")}
    imported = import_file(path, data[entry["data"]], **options)
    scores = Runner(imported.network)(test.x)
    assert (scores.argmax(1) == test.y).sum() == entry["correct_of_first_1000"]
    assert not {"Softmax", "LogSoftmax"} & set(kinds(imported.network)[-2:])

    few = test.x[:20]
    assert (imported.original(few).argmax(1) == scores[:20].argmax(1)).all()
    x = torch.from_numpy(few).requires_grad_()
    in_torch = mantlet.load(path, **options)(x)
    np.testing.assert_allclose(in_torch.detach(), scores[:20], atol=1e-3)
    in_torch.sum().backward()
    assert x.grad.flatten(1).any(1).all()

    save(imported.network, tmp_path / "again.onnx")
    again = read_network(tmp_path / "again.onnx")
    assert kinds(again) == kinds(imported.network)
    np.testing.assert_allclose(run_onnx(tmp_path / "again.onnx", few)[0], scores[:20], atol=1e-3)
    np.testing.assert_allclose(Runner(again)(few), scores[:20], atol=1e-3)


@pytest.mark.parametrize("name", ["keywords", "wake_words"])
def test_int8_scores_equal_litert_to_the_last_step(name, shared, data):
    path = shared / "models" / f"mlperf_tiny_{name}_int8.tflite"
    enlarged = data["cifar10"].test.x[:12].repeat(3, 2).repeat(3, 3)
    x = 8 * noise(30, 1, 49, 10) if name == "keywords" else enlarged
    with warnings.catch_warnings(action="ignore"):
        lite = Interpreter(
            str(path),
            experimental_op_resolver_type=OpResolverType.BUILTIN_REF,
            experimental_preserve_all_tensors=True,
        )
    lite.allocate_tensors()
    port, scores = lite.get_input_details()[0], lite._get_ops_details()[-1]["inputs"][0]
    scale, zero = port["quantization"]
    step, offset = lite.get_tensor_details()[scores]["quantization"]
    for sample, ours in zip(x, mantlet.load(path)(torch.from_numpy(x)).numpy(), strict=True):
        codes = ((sample.transpose(1, 2, 0) / scale).round() + zero).clip(-128, 127)
        lite.set_tensor(port["index"], codes[None].astype(np.int8))
        lite.invoke()
        assert ((ours / step).round() + offset == lite.get_tensor(scores)[0]).all()


@pytest.mark.parametrize(
    ("file", "source", "advice"),
    [
        ("mlperf_tiny_resnet8.onnx", "cifar10", "--scale 255 --mean 0 --std 1"),
        ("oval_cifar_base_kw.onnx", "cifar10", "--scale 1 --mean 0.4"),
        ("burn_cnn_bn_logsoftmax.onnx", "mnist", "--mean 0.1307 --std 0.3081"),
    ],
)
def test_wrong_preprocessing_is_named(file, source, advice, shared, data, caplog):
    network = read_network(shared / "models" / file, data[source])
    assert advice in check_preprocessing(network, data[source])
    assert advice in caplog.text


def test_advice_allows_for_the_preprocessing_already_given(shared, data):
    module = mantlet.load(shared / "models" / "dnnv_mlp_shape_ops.onnx", mean=9, std=0.01)
    assert "near chance" in check_preprocessing(module, data["mnist"], mean=9, std=0.01)


def test_a_weak_model_with_the_right_preprocessing_gets_no_notice(shared, data):
    options = {"mean": (0.485, 0.456, 0.406), "std": 0.225}
    network = read_network(shared / "models" / "oval_cifar_base_kw.onnx", **options)
    assert check_preprocessing(network, data["cifar10"], **options) is None
