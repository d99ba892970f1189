"""TFLite models built here with the schema, and judged by LiteRT."""

import flatbuffers
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from mantlet import InputError
from mantlet.network import Runner, read_network
from tests.network.helpers import assert_computes, kinds, noise, pixels

VALID, RELU, RELU6 = 1, 1, 3


class Lite:
    """Writes a model. With an integer `dtype`, every float is quantised."""

    def __init__(self, shape, dtype="float32"):
        self.dtype, self.model, self.graph = np.dtype(dtype), schema.ModelT(), schema.SubGraphT()
        self.model.version, self.model.subgraphs = 3, [self.graph]
        self.model.buffers, self.model.operatorCodes = [schema.BufferT()], []
        self.graph.tensors, self.graph.operators = [], []
        self.last = self.tensor(shape, self.dtype, 1 / 255, -128)
        self.graph.inputs = [self.last]

    def tensor(self, shape, dtype, scale=None, zero=0, data=None, axis=0):
        tensor, dtype = schema.TensorT(), np.dtype(dtype)
        tensor.shape, tensor.name = list(shape), f"t{len(self.graph.tensors)}"
        tensor.type = getattr(schema.TensorType, dtype.name.upper())
        if dtype.kind != "f" and scale is not None:
            coding = tensor.quantization = schema.QuantizationParametersT()
            coding.scale, coding.quantizedDimension = np.ravel(scale).astype("f4"), axis
            coding.zeroPoint = [zero + 128 * (dtype == np.uint8)] * len(coding.scale)
        if data is not None:
            tensor.buffer = len(self.model.buffers)
            self.model.buffers.append(schema.BufferT())
            self.model.buffers[-1].data = np.frombuffer(np.asarray(data, dtype).tobytes(), "u1")
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1

    def integers(self, values):
        return self.tensor(np.shape(values), "int32", data=values)

    def weights(self, shape, axis=0):
        """A weight and its bias, for the last tensor."""
        weight, bias = noise(*shape) / np.sqrt(np.prod(shape) / shape[axis]), noise(shape[axis]) / 9
        if self.dtype.kind == "f":
            return self.tensor(shape, "f4", data=weight), self.tensor(bias.shape, "f4", data=bias)
        others = tuple(i for i in range(len(shape)) if i != axis or self.dtype == np.uint8)
        scale = abs(weight).max(others, keepdims=True) / 127
        codes = (weight / scale).round() + 128 * (self.dtype == np.uint8)
        unit = scale.ravel() * self.graph.tensors[self.last].quantization.scale
        return (
            self.tensor(shape, self.dtype, scale, data=codes, axis=axis),
            self.tensor(bias.shape, "int32", unit, data=(bias / unit).round()),
        )

    def add(self, kind, inputs, shape, options=None, scale=None, zero=-9, dtype=None, **settings):
        code, operator = schema.OperatorCodeT(), schema.OperatorT()
        code.builtinCode = getattr(schema.BuiltinOperator, kind)
        code.deprecatedBuiltinCode, code.version = min(code.builtinCode, 127), 1
        operator.opcodeIndex, operator.inputs = len(self.model.operatorCodes), inputs
        if options:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, f"{options}Options")
            operator.builtinOptions = getattr(schema, f"{options}OptionsT")(**settings)
        shapes = shape if isinstance(shape, list) else [shape]
        operator.outputs = [
            self.tensor(s, dtype or self.dtype, scale or 0.0213, zero) for s in shapes
        ]
        self.model.operatorCodes.append(code)
        self.graph.operators.append(operator)
        self.last = operator.outputs[0]
        return operator.outputs if isinstance(shape, list) else self.last

    def write(self, path):
        self.graph.outputs, builder = [self.last], flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), b"TFL3")
        path.write_bytes(builder.Output())
        return path


def run_lite(path, x):
    lite = Interpreter(str(path), experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
    lite.allocate_tensors()
    given, result = lite.get_input_details()[0], lite.get_output_details()[0]
    (scale, zero), (step, offset) = given["quantization"], result["quantization"]
    rows = []
    for batch in x.reshape(-1, *given["shape"]):
        codes = (batch / np.float32(scale)).round() + zero if scale else batch
        lite.set_tensor(given["index"], codes.astype(given["dtype"]))
        lite.invoke()
        rows.append((lite.get_tensor(result["index"]).astype("f4") - offset) * (step or 1))
    return np.concatenate(rows)


def mobile(dtype, batch=1):
    m = Lite((batch, 9, 8, 3), dtype)
    small, stride = (batch, 5, 4, 6), {"strideW": 1, "strideH": 1}
    fused = {"fusedActivationFunction": RELU6, "strideW": 2, "strideH": 2}
    first = m.add("CONV_2D", [0, *m.weights((6, 3, 3, 3))], small, "Conv2D", zero=-128, **fused)
    inputs = [first, *m.weights((1, 3, 3, 6), 3)]
    m.add("DEPTHWISE_CONV_2D", inputs, small, "DepthwiseConv2D", 0.011, depthMultiplier=1, **stride)
    m.add("ADD", [first, m.last], small, "Add", 0.0307)
    m.add("MUL", [first, m.last], small, "Mul")
    window = {"filterWidth": 2, "filterHeight": 2, **stride}
    m.add("MAX_POOL_2D", [m.last], small, "Pool2D", **window)
    m.add("AVERAGE_POOL_2D", [m.last], small, "Pool2D", **window)
    m.add("PAD", [m.last, m.integers([[0, 0], [0, 1], [1, 0], [0, 0]])], (batch, 6, 5, 6), "Pad")
    inputs = [m.last, *m.weights((8, 2, 2, 6))]
    m.add("CONV_2D", inputs, (batch, 5, 4, 8), "Conv2D", padding=VALID, **stride)
    m.add("MEAN", [m.last, m.integers([1, 2])], (batch, 1, 1, 8), "Reducer", 0.017, keepDims=True)
    m.add("RESHAPE", [m.last, m.integers([batch, 8])], (batch, 8), scale=0.017)
    m.add("FULLY_CONNECTED", [m.last, *m.weights((5, 8))], (batch, 5), "FullyConnected")
    return m


@pytest.mark.parametrize(
    ("dtype", "batch"), [("float32", 1), ("float32", 4), ("int8", 1), ("uint8", 1)]
)
def test_a_mobile_network_scores_as_in_litert(dtype, batch, tmp_path):
    path, x = mobile(dtype, batch).write(tmp_path / "m.tflite"), pixels(40, 3, 9, 8)
    network = read_network(path)
    assert_computes(network, x, run_lite(path, x.transpose(0, 2, 3, 1)), 1e-5)
    assert not {"Transpose", "Pad"} & set(kinds(network))


def test_shape_arithmetic_float16_weights_and_a_label(tmp_path):
    m = Lite((1, 4, 3, 2))
    m.add("SHAPE", [0], (4,), "Shape", dtype="int32", outType=schema.TensorType.INT32)
    limits = [m.last, *(m.integers([v]) for v in (0, 1, 1))]
    m.add("STRIDED_SLICE", limits, (), "StridedSlice", dtype="int32", shrinkAxisMask=1)
    m.add("PACK", [m.last, m.integers(-1)], (2,), "Pack", dtype="int32", valuesCount=2)
    for tensor in m.graph.tensors:
        tensor.quantization = None
    flat = m.add("RESHAPE", [0, m.last], (1, 24))
    m.add("DEQUANTIZE", [m.tensor((5, 24), "f2", data=noise(5, 24))], (5, 24))
    m.add("FULLY_CONNECTED", [flat, m.last, -1], (1, 5), "FullyConnected")
    m.add("SOFTMAX", [m.last], (1, 5), "Softmax", beta=1.0)
    m.add("ARG_MAX", [m.last, m.integers(1)], (1,), "ArgMax", dtype="int32", outputType=2)
    m.graph.tensors[-1].quantization = None
    path, x = m.write(tmp_path / "m.tflite"), noise(20, 4, 3, 2)
    network = read_network(path)
    assert kinds(network) == ["Reshape", "Dense"]
    assert (Runner(network)(x.transpose(0, 3, 1, 2)).argmax(1) == run_lite(path, x)).all()


SHAPE = (1, 4, 6, 3)


def dilated_by_batching(m):
    """As TensorFlow writes a dilated convolution."""
    block, stride = m.integers([2, 3]), {"strideW": 1, "strideH": 1, "padding": VALID}
    m.add("SPACE_TO_BATCH_ND", [0, block, m.integers([[1, 1], [3, 0]])], (6, 3, 3, 3))
    m.add("CONV_2D", [m.last, *m.weights((2, 2, 2, 3))], (6, 2, 2, 2), "Conv2D", **stride)
    m.add("BATCH_TO_SPACE_ND", [m.last, block, m.integers([[0, 1], [0, 0]])], (1, 3, 6, 2))


STEPS = {
    **{
        kind: lambda m, kind=kind: m.add(kind, [0], SHAPE)
        for kind in ("HARD_SWISH", "ELU", "ABS", "NEG", "SQUARE", "RELU_N1_TO_1", "LOGISTIC")
    },
    "gelu": lambda m: m.add("GELU", [0], SHAPE, "Gelu", approximate=True),
    "leaky": lambda m: m.add("LEAKY_RELU", [0], SHAPE, "LeakyRelu", alpha=0.3),
    "prelu": lambda m: m.add("PRELU", [0, m.tensor((1, 1, 3), "f4", data=noise(3))], SHAPE),
    "sub": lambda m: m.add("SUB", [m.tensor((3,), "f4", data=noise(3)), 0], SHAPE, "Sub"),
    "l2": lambda m: m.add("L2_NORMALIZATION", [0], SHAPE, "L2Norm"),
    "mirror": lambda m: m.add(
        *("MIRROR_PAD", [0, m.integers([[0, 0], [2, 1], [0, 0], [0, 0]])], (1, 7, 6, 3)),
        **{"options": "MirrorPad", "mode": 1},
    ),
    "bilinear": lambda m: m.add(
        *("RESIZE_BILINEAR", [0, m.integers([7, 4])], (1, 7, 4, 3), "ResizeBilinear"),
        halfPixelCenters=True,
    ),
    "nearest": lambda m: m.add(
        "RESIZE_NEAREST_NEIGHBOR", [0, m.integers([8, 3])], (1, 8, 3, 3), "ResizeNearestNeighbor"
    ),
    "split": lambda m: m.add(
        "CONCATENATION",
        m.add("SPLIT", [m.integers(2), 0], [(1, 4, 3, 3)] * 2, "Split", numSplits=2)[::-1],
        *((1, 4, 3, 6), "Concatenation"),
        axis=3,
    ),
    "slice": lambda m: m.add(
        "SLICE", [0, m.integers([0, 1, 0, 1]), m.integers([1, 2, -1, 2])], (1, 2, 6, 2)
    ),
    "matmul": lambda m: m.add("BATCH_MATMUL", [0, 0], (1, 4, 6, 6), "BatchMatMul", adjY=True),
    "transpose": lambda m: m.add("TRANSPOSE", [0, m.integers([0, 2, 3, 1])], (1, 6, 3, 4)),
    "dilated": dilated_by_batching,
}


@pytest.mark.parametrize("name", STEPS)
def test_operators(name, tmp_path):
    m = Lite(SHAPE)
    STEPS[name](m)
    size = np.prod(m.graph.tensors[m.last].shape)
    m.add("RESHAPE", [m.last, m.integers([1, size])], (1, size))
    m.add("FULLY_CONNECTED", [m.last, *m.weights((5, size))], (1, 5), "FullyConnected")
    path, x = m.write(tmp_path / "m.tflite"), noise(5, *SHAPE[1:], seed=2)
    assert_computes(read_network(path), x.transpose(0, 3, 1, 2).copy(), run_lite(path, x))


def test_every_unsupported_operator_is_named(tmp_path):
    m = Lite((1, 4))
    for kind in ("SIN", "RELU", "COS", "SIN"):
        m.add(kind, [m.last], (1, 4))
    with pytest.raises(InputError, match="SIN at 't1', 't4'; COS at 't3'"):
        read_network(m.write(tmp_path / "m.tflite"))


@pytest.mark.parametrize("asymmetric", [False, True])
def test_dynamic_range_quantisation(asymmetric, tmp_path):
    m = Lite((1, 16))
    codes = m.tensor((5, 16), "int8", 0.01, data=(30 * noise(5, 16)).round())
    options = {"options": "FullyConnected", "asymmetricQuantizeInputs": asymmetric}
    m.add("FULLY_CONNECTED", [0, codes, -1], (1, 5), **options)
    path, x = m.write(tmp_path / "m.tflite"), noise(20, 16) + 1
    assert_computes(read_network(path), x, run_lite(path, x))
