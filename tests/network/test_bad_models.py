import numpy as np
import onnx
import pytest
from onnx import TensorProto

from mantlet import InputError
from mantlet.errors import CheckError
from mantlet.network import limits, read_network
from mantlet.network.readers import litert
from tests.network.helpers import dataset, node, noise, write_onnx
from tests.network.test_tflite import Lite, mobile

W = noise(12, 4)


@pytest.fixture
def plain(tmp_path):
    return write_onnx(tmp_path / "m.onnx", [node("MatMul", "x w")], ["n", 12], w=W)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"label,x\n1,2\n", "not an ONNX or TFLite model"),
        (b"\x89PNG\r\n\x1a\n" + bytes(99), "not an ONNX or TFLite model"),
        (b"\x89HDF\r\n\x1a\n", "Keras"),
        (b"PK\x03\x04" + bytes(20), "cut short"),
        (b"\x1c\0\0\0TFL3", "cut short"),
        (b'\x40\0\0\0\0\0\0\0{"w":', "weights but no graph"),
        (b"version https://git-lfs", "git lfs pull"),
    ],
)
def test_files_that_are_no_model(content, cause, tmp_path):
    (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(InputError, match=f"m.onnx: .*{cause}"):
        read_network(tmp_path / "m.onnx")


def test_a_folder_and_a_missing_file(tmp_path):
    with pytest.raises(InputError, match="folder"):
        read_network(tmp_path)
    with pytest.raises(InputError, match="no such file"):
        read_network(tmp_path / "m.onnx")


def test_the_content_decides_the_format(plain):
    assert read_network(plain.rename(plain.with_name("MODEL.TFLITE"))).classes == 4


def test_every_unsupported_operator_is_named_as_plain_text(tmp_path):
    nodes = [
        node("Sin", "x", "a", name="first\x1b[2J"),
        node("Cos", "w", "folded"),
        node("Cos", "a", "b", name="second"),
        node("Sin", "b", "c", name="third"),
        node("MatMul", "c folded"),
    ]
    with pytest.raises(InputError) as error:
        read_network(write_onnx(tmp_path / "m.onnx", nodes, [1, 12], w=W))
    assert str(error.value).endswith("Sin at 'first?[2J', 'third'; Cos at 'second'")


@pytest.mark.parametrize(
    ("nodes", "shape", "cause"),
    [
        ([node("MatMul", "x bad")], [1, 12], "NaN"),
        ([node("MatMul", "x w", name="fc")], [1, 7], "MatMul at 'fc'.*7.*12"),
        ([node("MatMul", "x w")], [1, 5, 12], "one score a class"),
        ([node("Identity", "w")], [1, 12], "does not depend on its input"),
        ([node("Add", "x y")], [1, 12], "cycle"),
        ([node("Add", "x absent")], [1, 12], "nothing computes"),
        ([node("Relu", "x")], [1, 10**6, 10**6], "the limit is"),
        ([node("ConstantOfShape", "huge", "c"), node("Add", "x c")], [1, 12], "the limit is"),
        ([node("Tile", "x huge")], [1, 12], "the limit is"),
        ([node("MatMul", "x w")], ["n", "width"], "give data"),
    ],
)
def test_graphs_that_are_no_classifier(nodes, shape, cause, tmp_path):
    constants = {"w": W, "bad": W * np.nan, "huge": np.array([10**6, 10**6])}
    with pytest.raises(InputError, match=cause):
        read_network(write_onnx(tmp_path / "m.onnx", nodes, shape, **constants))


def test_a_misfit_gives_both_shapes(plain):
    with pytest.raises(InputError, match=r"shape 12, .* shape 3x5x5"):
        read_network(plain, dataset((3, 5, 5)))


@pytest.mark.parametrize(
    "options", [{"std": 0}, {"scale": -1}, {"mean": np.nan}, {"mean": [1, 2]}, {"std": "wide"}]
)
def test_senseless_preprocessing(options, plain):
    with pytest.raises(InputError, match=next(iter(options))):
        read_network(plain, **options)


def with_external_weights(plain, location):
    model, path = onnx.load(plain), plain.parent / "home" / "m.onnx"
    tensor = model.graph.initializer[0]
    tensor.ClearField("raw_data")
    tensor.data_location = TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value=str(location))
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(model.SerializeToString())
    return path


def test_external_data_must_lie_in_the_models_folder(plain, tmp_path):
    inside = with_external_weights(plain, "w.bin")
    with pytest.raises(InputError, match="must lie beside it"):
        read_network(inside)
    for folder in (tmp_path, inside.parent):
        W.tofile(folder / "w.bin")
    assert read_network(inside).classes == 4
    (inside.parent / "link.bin").symlink_to(tmp_path / "w.bin")
    for location in ("../w.bin", tmp_path / "w.bin", "link.bin"):
        with pytest.raises(InputError, match="outside the model's folder"):
            read_network(with_external_weights(plain, location))


def test_sizes_past_the_limit_are_refused_unread(plain):
    model = with_external_weights(plain, "w.bin")
    for path, large in ((plain, plain), (model, model.parent / "w.bin")):
        with large.open("ab") as file:
            file.truncate(limits.MODEL_BYTES + 1)
        with pytest.raises(InputError, match="the limit is 1,024 MiB"):
            read_network(path)


def small_onnx(path):
    nodes = [
        node("Pad", "x pads", "a"),
        node("Conv", "a k", "b", strides=[1, 1], pads=[1, 1, 0, 0], group=1),
        node("MaxPool", "b", "c", kernel_shape=[2, 2], strides=[2, 2]),
        node("QuantizeLinear", "c s", "d"),
        node("DequantizeLinear", "d s", "e"),
        node("Transpose", "e", "f", perm=[0, 2, 3, 1]),
        node("Reshape", "f flat", "g"),
        node("Gemm", "g w", "h", alpha=0.5),
        node("Softmax", "h", axis=1),
    ]
    constants = {"pads": np.array([0, 0, 1, 1] * 2), "flat": np.array([-1, 12]), "w": W[:, :2]}
    return write_onnx(
        path, nodes, [1, 1, 3, 3], k=noise(3, 1, 2, 2), s=np.float32(0.1), **constants
    )


def test_a_model_that_aborts_litert_is_bad_input(tmp_path):
    model = Lite((1, 4), "int8")
    model.add("ADD", [0, 0], (1, 4), "Add", scale=1e-12)
    with pytest.raises(InputError, match="LiteRT cannot run it"):
        read_network(model.write(tmp_path / "m.tflite"))


@pytest.mark.parametrize("write", [small_onnx, lambda path: mobile("int8").write(path)])
def test_damaged_files_load_or_are_refused(write, tmp_path, monkeypatch):
    # LiteRT's process is slow to start, and the reader is what is under test: replay its answer.
    answers, run_apart, attempts = [], litert.run_apart, 400

    def once(*job):
        answers[:] = answers or run_apart(*job)
        return answers

    monkeypatch.setattr(litert, "run_apart", once)
    path, rng, refused = write(tmp_path / "model"), np.random.default_rng(0), 0
    whole = np.frombuffer(path.read_bytes(), np.uint8)
    read_network(path)
    for attempt in range(attempts):
        damaged = whole[: rng.integers(len(whole))] if attempt % 10 == 0 else whole.copy()
        if attempt % 10:
            damaged[rng.integers(len(whole), size=2)] = rng.choice([0, 1, 2, 7, 127, 128, 255], 2)
        path.write_bytes(damaged.tobytes())
        try:
            read_network(path)
        except (InputError, CheckError):
            refused += 1
    assert attempts / 6 < refused < attempts
