"""TFLite's operators on real values, whatever type the file stores them in. Maps are NHWC.

Each takes the operator's options, then its inputs (None where absent).
"""

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from mantlet.network import limits, ops
from mantlet.network.ops.base import require
from mantlet.network.readers import functions as fn
from mantlet.network.readers.source import Label
from mantlet.network.readers.value import Value, scalar

Converter = Callable[..., Any]
_SAME = 0

FUSED: dict[int, Converter] = {
    0: lambda x: x,
    1: lambda x: x.map(ops.Relu()),
    2: lambda x: fn.clip(x, -1, 1),
    3: lambda x: fn.clip(x, 0, 6),
    4: lambda x: x.map(ops.Tanh()),
}


def _integers(operand: Any) -> list[int]:
    return [int(item) for item in fn.constant(operand, "its settings").ravel()]


def _window(o: Any, x: Value, kernel: tuple[int, ...]) -> tuple[Any, Any, Any]:
    strides = (o.strideH, o.strideW)
    dilations = (getattr(o, "dilationHFactor", 1), getattr(o, "dilationWFactor", 1))
    pads = fn.same_pads(x, kernel, strides, dilations) if o.padding == _SAME else [0] * 4
    return strides, pads, dilations


def _conv(o: Any, x: Value, weight: Any, bias: Any = None) -> Value:
    x, weight = x.moveaxis(3, 1), weight.transpose((0, 3, 1, 2))
    return fn.conv(x, weight, bias, *_window(o, x, weight.shape[2:])).moveaxis(1, 3)


def _pool(kind: type) -> Converter:
    def convert(o: Any, x: Value) -> Value:
        x, kernel = x.moveaxis(3, 1), (o.filterHeight, o.filterWidth)
        return fn.pool(kind, x, kernel, *_window(o, x, kernel)[:2]).moveaxis(1, 3)

    return convert


def _fully_connected(o: Any, x: Value, weight: Any, bias: Any = None) -> Value:
    rows = x if o and o.keepNumDims else x.reshape((-1, weight.shape[1]))
    y = fn.matmul(rows, fn.swap_last(weight))
    return y if bias is None else y + bias


def _batch_matmul(o: Any, a: Any, b: Any) -> Value:
    return fn.matmul(fn.swap_last(a) if o.adjX else a, fn.swap_last(b) if o.adjY else b)


def _concat(parts: Any, axis: int) -> Any:
    traced = any(isinstance(part, Value) for part in parts)
    return fn.concat(parts, axis) if traced else np.concatenate(parts, axis)


def _strided_slice(o: Any, x: Any, *settings: Any) -> Any:
    require(not o.ellipsisMask and not o.offset, "an ellipsis is not supported")
    axis = 0
    for bit, (start, stop, step) in enumerate(zip(*map(_integers, settings), strict=True)):
        if o.newAxisMask >> bit & 1:
            x = fn.unsqueeze(x, axis)
        elif o.shrinkAxisMask >> bit & 1:
            x = x.take([start], axis).reshape(x.shape[:axis] + x.shape[axis + 1 :])
            continue
        else:
            first = None if o.beginMask >> bit & 1 else start
            last = None if o.endMask >> bit & 1 else stop
            x = x.take(range(x.shape[axis])[first:last:step], axis)
        axis += 1
    return x


def _slice(o: Any, x: Any, starts: Any, sizes: Any) -> Any:
    for axis, (start, size) in enumerate(zip(_integers(starts), _integers(sizes), strict=True)):
        x = x.take(range(x.shape[axis])[start : None if size < 0 else start + size], axis)
    return x


def _split(o: Any, axis: Any, x: Value) -> list[Value]:
    (axis,) = _integers(axis)
    require(0 < o.numSplits <= x.shape[axis], "its parts do not add up")
    return fn.split(x, [x.shape[axis] // o.numSplits] * o.numSplits, axis)


def _split_sizes(o: Any, x: Value, sizes: Any, axis: Any) -> list[Value]:
    (axis,), sizes = _integers(axis), _integers(sizes)
    return fn.split(x, [x.shape[axis] - sum(sizes) - 1 if s < 0 else s for s in sizes], axis)


def _resize(linear: bool) -> Converter:
    def convert(o: Any, x: Value, sizes: Any) -> Value:
        limits.check_values(_integers(sizes))
        for axis, size in enumerate(_integers(sizes), 1):
            centre, length = 0.5 * o.halfPixelCenters, x.shape[axis]
            places = (np.arange(size) + centre) * length / size - centre * linear
            if o.alignCorners:
                places = np.linspace(0, length - 1, size) + 0.5 * (not linear)
            x = fn.sample_at(x, places if linear else np.floor(places), axis)
        return x

    return convert


def _space_to_batch(o: Any, x: Value, block: Any, sides: Any) -> Value:
    """With `_batch_to_space`, how TensorFlow writes a dilated convolution."""
    x = fn.pad(x, [(0, 0), *sides.tolist(), (0, 0)])
    rank, sizes = len(block), zip(x.shape[1:-1], _integers(block), strict=True)
    x = x.reshape((*(n for size, step in sizes for n in (size // step, step)), x.shape[-1]))
    x = x.transpose((*range(1, 2 * rank, 2), *range(0, 2 * rank + 1, 2)))
    return x.reshape((-1, *x.shape[rank:]))


def _batch_to_space(o: Any, x: Value, block: Any, crops: Any) -> Value:
    rank, shape = len(block), (1, *x.shape[1:-1] * block, x.shape[-1])
    x = x.reshape((*_integers(block), *x.shape[1:]))
    x = x.transpose((*(axis for i in range(rank) for axis in (rank + i, i)), 2 * rank))
    return fn.pad(x.reshape(shape), [(0, 0), *(-crops).tolist(), (0, 0)])


def _argmax(o: Any, x: Value, axis: Any) -> Label:
    require(x.shape[_integers(axis)[0]] == x.size, "it is supported only for choosing the class")
    return Label(x)


def _plain(function: Converter) -> Converter:
    return lambda o, *inputs: function(*inputs)


def _elementwise(op: ops.Op) -> Converter:
    return lambda o, x: x.map(op)


def _reduction(kind: str) -> Converter:
    return lambda o, x, axes: fn.reduce(kind, x, _integers(axes), bool(o and o.keepDims))


CONVERTERS: dict[str, Converter] = {
    "CONV_2D": _conv,
    "DEPTHWISE_CONV_2D": lambda o, x, weight, bias=None: _conv(
        o, x, weight.transpose((3, 1, 2, 0)), bias
    ),
    "FULLY_CONNECTED": _fully_connected,
    "BATCH_MATMUL": _batch_matmul,
    "MAX_POOL_2D": _pool(ops.MaxPool),
    "AVERAGE_POOL_2D": _pool(ops.AveragePool),
    "MEAN": _reduction("mean"),
    "SUM": _reduction("sum"),
    "REDUCE_MAX": _reduction("max"),
    "REDUCE_MIN": _reduction("min"),
    "REDUCE_PROD": lambda o, x, axes: np.prod(
        fn.constant(x, "its input"), tuple(_integers(axes)), keepdims=o.keepDims
    ),
    "ADD": _plain(operator.add),
    "ADD_N": lambda o, *x: reduce(operator.add, x),
    "SUB": _plain(operator.sub),
    "MUL": _plain(operator.mul),
    "DIV": _plain(operator.truediv),
    "POW": _plain(operator.pow),
    "NEG": _plain(operator.neg),
    "ABS": _plain(fn.absolute),
    "MAXIMUM": _plain(fn.maximum),
    "MINIMUM": _plain(fn.minimum),
    "SQUARE": lambda o, x: x**2,
    "SQRT": lambda o, x: x**0.5,
    "RSQRT": lambda o, x: x**-0.5,
    "SQUARED_DIFFERENCE": lambda o, a, b: (a - b) ** 2,
    "ROUND": _plain(fn.rounded),
    "FLOOR": _elementwise(ops.Floor()),
    "RELU": _plain(FUSED[1]),
    "RELU_N1_TO_1": _plain(FUSED[2]),
    "RELU6": _plain(FUSED[3]),
    "TANH": _plain(FUSED[4]),
    "RELU_0_TO_1": _elementwise(ops.Clip(0.0, 1.0)),
    "LOGISTIC": _elementwise(ops.Sigmoid()),
    "ELU": _elementwise(ops.Elu()),
    "EXP": _elementwise(ops.Exp()),
    "LOG": _elementwise(ops.Log()),
    "HARD_SWISH": _elementwise(ops.HardSwish()),
    "LEAKY_RELU": lambda o, x: x.map(ops.LeakyRelu(o.alpha)),
    "GELU": lambda o, x: x.map(ops.Gelu(bool(o and o.approximate))),
    "PRELU": _plain(fn.prelu),
    "SOFTMAX": lambda o, x: fn.on_rows(ops.Softmax(), x * o.beta),
    "LOG_SOFTMAX": lambda o, x: fn.on_rows(ops.LogSoftmax(), x),
    "L2_NORMALIZATION": lambda o, x: fn.unit_length(x, -1, 2),
    "ARG_MAX": _argmax,
    "QUANTIZE": lambda o, x: x,
    "DEQUANTIZE": lambda o, x: x,
    "CAST": lambda o, x: x,
    "SHAPE": lambda o, x: np.array(x.shape),
    "RESHAPE": lambda o, x, shape=None: x.reshape(
        o.newShape if shape is None else _integers(shape)
    ),
    "SQUEEZE": lambda o, x: fn.squeeze(x, o and o.squeezeDims),
    "EXPAND_DIMS": lambda o, x, axis: fn.unsqueeze(x, _integers(axis)[0]),
    "TRANSPOSE": lambda o, x, order: x.transpose(_integers(order)),
    "CONCATENATION": lambda o, *parts: _concat(parts, o.axis),
    "PACK": lambda o, *parts: _concat([fn.unsqueeze(part, o.axis) for part in parts], o.axis),
    "UNPACK": lambda o, x: [fn.gather(x, np.array(i), o.axis) for i in range(x.shape[o.axis])],
    "SPACE_TO_BATCH_ND": _space_to_batch,
    "BATCH_TO_SPACE_ND": _batch_to_space,
    "SPLIT": _split,
    "SPLIT_V": _split_sizes,
    "SLICE": _slice,
    "STRIDED_SLICE": _strided_slice,
    "GATHER": lambda o, x, indices: fn.gather(x, indices, o.axis if o else 0),
    "PAD": lambda o, x, sides: fn.pad(x, sides.tolist()),
    "PADV2": lambda o, x, sides, fill: fn.pad(x, sides.tolist(), fill=max(scalar(fill), -1e30)),
    "MIRROR_PAD": lambda o, x, sides: fn.pad(x, sides.tolist(), ("reflect", "symmetric")[o.mode]),
    "RESIZE_BILINEAR": _resize(linear=True),
    "RESIZE_NEAREST_NEIGHBOR": _resize(linear=False),
}
