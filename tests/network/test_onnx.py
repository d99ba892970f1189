"""ONNX from scikit-learn, from onnxruntime's quantiser, and graphs written here."""

import subprocess
import sys
import warnings
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper
from onnxruntime import quantization
from skl2onnx import convert_sklearn
from skl2onnx.common.data_types import DoubleTensorType, FloatTensorType
from sklearn import datasets, linear_model, neural_network, pipeline, preprocessing, svm

import mantlet
from mantlet import InputError
from mantlet.errors import CheckError
from mantlet.network import (
    Builder,
    Runner,
    import_file,
    ops,
    read_network,
    read_with_data,
    save,
    to_module,
    to_onnx,
)
from mantlet.network.readers.onnx_ops import CONVERTERS
from tests.network.helpers import (
    assert_computes,
    dataset,
    export,
    kinds,
    node,
    noise,
    pixels,
    run_onnx,
    write_onnx,
)

ESTIMATORS = {
    "logistic": linear_model.LogisticRegression,
    "ridge": linear_model.RidgeClassifier,
    "svm": svm.LinearSVC,
    "sgd": lambda: linear_model.SGDClassifier(loss="log_loss", random_state=0),
    "mlp": lambda: neural_network.MLPClassifier((8,), "tanh", max_iter=30, random_state=0),
}


@pytest.mark.parametrize(
    ("name", "variant"),
    [(name, variant) for name in ESTIMATORS for variant in ("three names", "two numbers")]
    + [("logistic", "double"), ("mlp", "double")],
)
def test_scikit_learn(name, variant, tmp_path):
    x, y = datasets.load_wine(return_X_y=True)
    classes = {"three names": ["a", "b", "c"], "two numbers": [3, 7, 7], "double": [0, 1, 2]}
    y = np.array(classes[variant])[y]
    with warnings.catch_warnings(action="ignore"):
        model = ESTIMATORS[name]()
        if name != "svm":  # which skl2onnx cannot convert inside a pipeline
            model = pipeline.make_pipeline(preprocessing.StandardScaler(), model)
        model.fit(x, y)
        tensor = DoubleTensorType if variant == "double" else FloatTensorType
        proto = convert_sklearn(model, initial_types=[("x", tensor([None, 13]))])
    onnx.save(proto, tmp_path / "m.onnx")
    imported = import_file(tmp_path / "m.onnx")
    names = np.array(imported.network.class_names or ["0", "1", "2"])
    for scores in (Runner(imported.network)(x), imported.original(x)):
        assert (names[scores.argmax(1)] == model.predict(x).astype(str)).all()
    assert kinds(imported.network)[-1] == "Dense"


@pytest.fixture(scope="module")
def float_model(tmp_path_factory):
    torch.manual_seed(0)
    nn = torch.nn

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first = nn.Sequential(nn.Conv2d(3, 8, 3, 1, 1), nn.ReLU(), nn.MaxPool2d(2))
            self.second = nn.Sequential(nn.Conv2d(8, 8, 3, 1, 1, groups=2), nn.LeakyReLU(0.1))
            self.last = nn.Sequential(nn.Flatten(), nn.Linear(400, 16), nn.ReLU(), nn.Linear(16, 5))

        def forward(self, x):
            x = self.first(x)
            return self.last(torch.cat([x + self.second(x), x * x.sigmoid()], 1)).softmax(1)

    path = tmp_path_factory.mktemp("float") / "m.onnx"
    return export(Net().eval(), (3, 10, 10), path, input_names=["x"], opset_version=17)


class Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self.samples = iter(pixels(16, 1, 3, 10, 10))

    def get_next(self):
        return next(({"x": x} for x in self.samples), None)


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
def test_int8_predicts_as_onnxruntime_does(form, per_channel, float_model, tmp_path):
    path, unsigned = tmp_path / "int8.onnx", quantization.QuantType.QUInt8
    # Weights of 7 bits: with 8, onnxruntime saturates sums on processors that lack VNNI.
    options = {"per_channel": per_channel, "reduce_range": True}
    if form == "dynamic":
        quantization.quantize_dynamic(float_model, path, weight_type=unsigned, **options)
    else:
        options |= {"quant_format": quantization.QuantFormat[form], "activation_type": unsigned}
        quantization.quantize_static(float_model, path, Calibration(), **options)
    network, x = read_network(path), torch.from_numpy(pixels(40, 3, 10, 10, seed=1))
    theirs = np.concatenate([run_onnx(path, sample[None].numpy())[0] for sample in x])
    scores = to_module(network)(x.requires_grad_())
    np.testing.assert_allclose(scores.softmax(1).detach(), theirs, atol=0.003)
    assert "Affine" not in kinds(network) and "Softmax" not in kinds(network)
    scores.square().sum().backward()
    assert x.grad.flatten(1).any(1).all()
    assert kinds(read_network(to_onnx(network))) == kinds(network)


W = noise(12, 4)
DENSE = [node("Flatten", "h", "flat"), node("MatMul", "flat w")]


@pytest.mark.parametrize("dtype", ["uint8", "int64", "float16", "float64"])
def test_input_types(dtype, tmp_path):
    code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    nodes = [node("Cast", "x", "h", to=TensorProto.FLOAT), *DENSE]
    path = write_onnx(tmp_path / "m.onnx", nodes, ["n", 12], dtype=code, w=W)
    x = (pixels(4, 12) * 255).round()
    assert_computes(read_network(path, scale=255), x / 255, x @ W)


@pytest.mark.parametrize(
    ("theirs", "ours", "last"),
    [
        (["n", 2, 2, 3], (3, 2, 2), True),
        ([1, 3, 2, 2], (3, 2, 2), False),
        (["n", 3, "h", "w"], (3, 2, 2), False),
        (["n", "h", "w", 3], (3, 2, 2), True),
        (["n", 12], (3, 2, 2), False),
        ([8, 4, 3], (1, 4, 3), False),
        (["n", 4, 3, 1], (4, 3), False),
    ],
)
def test_layout_is_read_from_the_graph(theirs, ours, last, tmp_path):
    path = write_onnx(tmp_path / "m.onnx", [node("Identity", "x", "h"), *DENSE], theirs, w=W)
    x, mean = pixels(5, *ours), np.arange(ours[0]) / 10
    given = (x - mean.reshape(-1, *[1] * (len(ours) - 1))) / 2
    expected = (given.transpose(0, 2, 3, 1) if last else given).reshape(5, 12) @ W
    network = read_network(path, dataset(ours, image=len(ours) == 3), mean=mean, std=2)
    assert network.input_shape == ours and "Transpose" not in kinds(network)
    assert_computes(network, x, expected)
    if len(ours) == 3 and len(theirs) > 2:
        module = mantlet.load(path, mean=mean, std=2)
        np.testing.assert_allclose(module(torch.from_numpy(x)), expected, atol=1e-5)


def test_a_cube_is_channels_last_if_the_graph_transposes_it(tmp_path):
    nodes = [node("Transpose", "x", "t", perm=[0, 3, 1, 2]), node("GlobalMaxPool", "t")]
    network = read_network(write_onnx(tmp_path / "m.onnx", nodes, [1, 3, 3, 3]), dataset((3, 3, 3)))
    assert_computes(network, pixels(4, 3, 3, 3), pixels(4, 3, 3, 3).max((2, 3)))


def test_a_flat_input_takes_the_order_that_the_graph_unfolds_it_in(tmp_path):
    nodes = [
        node("Reshape", "x image", "a"),
        node("Transpose", "a", "b", perm=[0, 3, 1, 2]),
        node("GlobalAveragePool", "b"),
    ]
    path = write_onnx(tmp_path / "m.onnx", nodes, [1, 300], image=np.array([1, 10, 10, 3]))
    x = pixels(4, 3, 10, 10)
    assert_computes(read_network(path, dataset((3, 10, 10))), x, x.mean((2, 3)))
    np.testing.assert_allclose(mantlet.load(path)(torch.from_numpy(x)), x.mean((2, 3)), 1e-5)


def test_grey_images_fill_the_channels_of_a_colour_model(tmp_path):
    path = write_onnx(tmp_path / "m.onnx", [node("Identity", "x", "h"), *DENSE], [1, 3, 2, 2], w=W)
    x, mean = pixels(5, 1, 2, 2), np.float32([0.1, 0.2, 0.3])
    expected = (x - mean[:, None, None]).reshape(5, 12) @ W
    assert_computes(read_network(path, dataset((1, 2, 2)), mean=mean), x, expected)


def test_a_model_without_a_batch_axis(tmp_path):
    path = write_onnx(tmp_path / "m.onnx", [node("MatMul", "w x")], [12], w=W.T)
    assert_computes(read_network(path), pixels(3, 12), pixels(3, 12) @ W)


@pytest.mark.parametrize(
    "ending",
    [
        [node("ArgMax", "z", axis=1, keepdims=0)],
        [node("Softmax", "z", "p"), node("ArgMax", "p", "i", axis=-1), node("Squeeze", "i")],
        [node("Softmax", "z", "p"), node("Add", "p tiny", "q"), node("Log", "q")],
        [node("Exp", "z", "e"), node("ReduceSum", "e", "s"), node("Div", "e s")],
        [node("Tanh", "z")],
    ],
)
def test_final_squashing_is_stripped(ending, tmp_path):
    out = TensorProto.INT64 if any(n.op_type == "ArgMax" for n in ending) else None
    nodes, tiny = [node("MatMul", "x w", "z"), *ending], np.float32(1e-7)
    imported = import_file(write_onnx(tmp_path / "m.onnx", nodes, [1, 12], out=out, w=W, tiny=tiny))
    x = noise(9, 12) / 4
    assert_computes(imported.network, x, x @ W)
    assert (imported.original(x).argmax(1) == (x @ W).argmax(1)).all()


@pytest.mark.parametrize("squashed", [False, True])
def test_a_lone_output_is_two_classes(squashed, tmp_path):
    nodes = [node("MatMul", "x w", "z"), node("Sigmoid" if squashed else "Identity", "z")]
    imported = import_file(write_onnx(tmp_path / "m.onnx", nodes, ["n", 12], w=W[:, :1]))
    x = noise(20, 12) / 8
    assert_computes(imported.network, x, x @ W[:, :1] * [0, 1])
    assert (imported.original(x).argmax(1) == (x @ W[:, 0] > 0)).all()


@pytest.mark.parametrize(
    ("opset", "nodes"),
    [
        (6, [node("Add", "x c", "a", broadcast=1), node("Clip", "a", "h", min=-0.5, max=0.5)]),
        (7, [node("LRN", "x", "h", size=3, alpha=0.5)]),
        (9, [node("Softmax", "x", "h", axis=2)]),
        (
            9,
            [node("Slice", "x", "a", starts=[1], ends=[9], axes=[3]), node("Tile", "a twice", "h")],
        ),
        (11, [node("MaxPool", "x", "h", kernel_shape=[2, 2], auto_pad="SAME_LOWER")]),
        (13, [node("Softmax", "x", "h", axis=1)]),
        (13, [node("Greater", "x c", "a"), node("Where", "a x c", "h")]),
        (13, [node("LessOrEqual", "x c", "a"), node("Cast", "a", "h", to=TensorProto.FLOAT)]),
        (13, [node("Cast", "x", "a", to=6), node("Cast", "a", "h", to=1)]),
        (13, [node("Min", "c x", "a"), node("Ceil", "x", "b"), node("Mean", "a b c", "h")]),
        (13, [node("ReduceMin", "x", "a", axes=[1]), node("Sub", "a x", "h")]),
        (13, [node("Einsum", "x x", "h", equation="nchw,ncvw->nvch")]),
        (13, [node("Einsum", "x c", "h", equation="nchw,w->nwhc")]),
        (13, [node("SpaceToDepth", "x", "h", blocksize=2)]),
        (
            13,
            [node("LpNormalization", "x", "a", p=1), node("ThresholdedRelu", "a", "h", alpha=0.3)],
        ),
    ],
)
def test_rarer_operators(opset, nodes, tmp_path):
    constants = {"w": W, "c": noise(2), "twice": np.array([1, 1, 1, 2])}
    path = write_onnx(tmp_path / "m.onnx", nodes + DENSE, [1, 3, 2, 2], opset, **constants)
    x = 2 * noise(6, 3, 2, 2, seed=3)
    if opset == 6:
        expected = (x + noise(2)).clip(-0.5, 0.5).reshape(6, 12) @ W
    else:
        expected = np.concatenate([run_onnx(path, sample[None])[0] for sample in x])
    assert_computes(read_network(path), x, expected)


def test_gelu_as_keras_spells_it(tmp_path):
    nodes = [node("Mul", "x gain", "a"), node("Erfc", "a", "b"), node("Mul", "x half", "c")]
    constants = {"w": W, "gain": np.float32(-(0.5**0.5)), "half": np.float32(0.5)}
    path = write_onnx(
        tmp_path / "m.onnx", [*nodes, node("Mul", "c b", "h"), *DENSE], [1, 12], **constants
    )
    network, x = read_network(path), noise(4, 12)
    assert kinds(network) == ["Gelu", "Dense"]
    assert_computes(network, x, torch.nn.functional.gelu(torch.from_numpy(x)).numpy() @ W)


def test_a_misread_operator_fails_the_self_check(tmp_path, monkeypatch):
    path = write_onnx(tmp_path / "m.onnx", [node("Elu", "x", "h"), *DENSE], [1, 12], w=W)
    read_network(path)
    monkeypatch.setitem(CONVERTERS, "Elu", CONVERTERS["Relu"])
    with pytest.raises(CheckError, match="differ from onnxruntime's"):
        read_network(path)


def small_network():
    builder = Builder((1, 3, 4))
    builder.add(ops.Reshape((12,)))
    builder.add(ops.Dense(noise(5, 12), noise(5)), name="hidden")
    builder.add(ops.Relu(), name="active")
    builder.add(ops.Dense(noise(3, 5), noise(3)), name="hidden")
    return builder.network(("ant", "bee", "cat \x1b"), {"defence": "none", "epochs": 3})


def test_written_files_are_standard_and_carry_their_history(tmp_path):
    save(small_network(), tmp_path / "m.onnx")
    onnx.checker.check_model(tmp_path / "m.onnx", full_check=True)
    graph, again = onnx.load(tmp_path / "m.onnx").graph, read_network(tmp_path / "m.onnx")
    assert graph.output[0].name == "logits" and not any(n.domain for n in graph.node)
    assert graph.input[0].type.tensor_type.shape.dim[0].dim_param
    assert (again.class_names, again.provenance) == (
        small_network().class_names,
        small_network().provenance,
    )
    assert [n.name for n in again.nodes] == [n.name for n in small_network().nodes]


def test_a_guarded_file_gives_its_logits(tmp_path):
    proto = to_onnx(small_network())
    proto.graph.node.append(node("Sin", "active", "score"))
    proto.graph.output.append(helper.make_tensor_value_info("score", TensorProto.FLOAT, None))
    save(proto, tmp_path / "m.onnx")
    assert kinds(read_network(tmp_path / "m.onnx")) == kinds(small_network())


def test_a_newer_format_is_refused(tmp_path):
    proto = to_onnx(small_network())
    helper.set_model_props(proto, {"mantlet_format": "99"})
    save(proto, tmp_path / "m.onnx")
    with pytest.raises(InputError, match="upgrade mantlet"):
        read_network(tmp_path / "m.onnx")


def test_labels_follow_the_models_class_names():
    _, data = read_with_data(small_network(), dataset((1, 3, 4), names=("bee", "ant")))
    assert data.test.y[:2].tolist() == [1, 0]
    unnamed = replace(small_network(), class_names=None)
    named = dataset((1, 3, 4), names=("x", "y", "z"))
    assert read_network(unnamed, named).class_names == ("x", "y", "z")


def test_training_a_module_changes_only_the_network_that_it_returns():
    network, x = small_network(), pixels(4, 1, 3, 4)
    module, before = to_module(network, trainable=True), Runner(network)(x)
    module(torch.from_numpy(x)).sum().backward()
    torch.optim.SGD(module.parameters(), 0.1).step()
    assert_computes(module.to_network(), x, module(torch.from_numpy(x)).detach().numpy())
    assert not np.allclose(Runner(module.to_network())(x), before)
    assert np.array_equal(Runner(network)(x), before)
    hidden = module.activations(torch.from_numpy(x), ["hidden"])["hidden"].detach()
    np.testing.assert_allclose(Runner(module.to_network(), ["hidden"])(x)["hidden"], hidden, 1e-4)


def test_import_and_prediction_need_no_pytorch(tmp_path):
    save(small_network(), tmp_path / "m.onnx")
    script = (
        "import sys, numpy; from mantlet.network import Runner, read_network;"
        "Runner(read_network(sys.argv[1]))(numpy.zeros((2, 12)));"
        "sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script, tmp_path / "m.onnx"]).returncode == 0
