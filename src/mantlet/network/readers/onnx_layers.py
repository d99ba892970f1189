"""ONNX's layers: convolution, pooling, normalisation, reduction and resizing."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from mantlet.network import limits, ops
from mantlet.network.ops.base import require
from mantlet.network.readers import functions as fn
from mantlet.network.readers.onnx_ops import CONVERTERS, Call, Converter, converts
from mantlet.network.readers.value import Value


def _window(n: Call, x: Value, kernel: Sequence[int]) -> tuple[list[int], list[int], list[int]]:
    """Strides, pads and dilations."""
    rank = len(kernel)
    strides, dilations = n.get("strides", [1] * rank), n.get("dilations", [1] * rank)
    pads = list(n.get("pads", [0] * 2 * rank))
    if n.get("auto_pad") in ("SAME_UPPER", "SAME_LOWER"):
        pads = fn.same_pads(x, kernel, strides, dilations)
        pads = pads if n.get("auto_pad") == "SAME_UPPER" else pads[rank:] + pads[:rank]
    return strides, pads, dilations


@converts("Conv")
def conv(n: Call, x: Value, weight: Any, bias: Any = None) -> Value:
    return fn.conv(x, weight, bias, *_window(n, x, weight.shape[2:]))


@converts("Gemm")
def gemm(n: Call, a: Any, b: Any, c: Any = None) -> Value:
    a = fn.swap_last(a) if n.get("transA") else a.reshape((a.shape[0], -1))
    y = fn.matmul(a, fn.swap_last(b) if n.get("transB") else b) * n.get("alpha", 1.0)
    return y if c is None else y + c * n.get("beta", 1.0)


def _overhang(n: Call, x: Value, strides: list[int], pads: list[int]) -> list[int]:
    """The padding that `ceil_mode` adds: enough for a last window that starts on real values."""
    kernel = n.get("kernel_shape")
    extra = [0] * len(pads)
    for i, size in enumerate(x.shape[2:] if n.get("ceil_mode") else ()):
        room = size + pads[i] + pads[i + len(kernel)] - kernel[i]
        more = -room % strides[i]
        extra[i + len(kernel)] = more if room + more < size + pads[i] else 0
    return extra


def _pool(kind: type) -> Converter:
    def convert(n: Call, x: Value) -> Value:
        kernel = n.get("kernel_shape")
        strides, pads, dilations = _window(n, x, kernel)
        require(set(dilations) == {1}, "dilated pooling is not supported")
        extra = _overhang(n, x, strides, pads)
        if n.get("count_include_pad"):
            x = fn.pad(x, [(0, 0), (0, 0), *np.reshape(pads, (2, -1)).T.tolist()])
            return fn.pool(kind, x, kernel, strides, extra)
        return fn.pool(kind, x, kernel, strides, np.add(pads, extra).tolist())

    return convert


def _reduction(kind: str, before: Converter = lambda x: x, after: Converter = lambda x: x) -> Any:
    def convert(n: Call, x: Value, axes: Any = None) -> Value:
        axes = n.given("axes", axes) or ([] if n.get("noop_with_empty_axes") else range(x.ndim))
        return after(fn.reduce(kind, before(x), axes, n.get("keepdims", 1)))

    return convert


def _softmax(kind: type) -> Converter:
    def convert(n: Call, x: Value) -> Value:
        if n.opset >= 13:
            return fn.on_rows(kind(), x, n.get("axis", -1))
        rows = x.reshape((*x.shape[: n.get("axis", 1)], -1))
        return fn.on_rows(kind(), rows).reshape(x.shape)

    return convert


average_pool, softmax = _pool(ops.AveragePool), _softmax(ops.Softmax)
CONVERTERS |= {
    "MaxPool": _pool(ops.MaxPool),
    "AveragePool": average_pool,
    "GlobalMaxPool": lambda n, x: fn.reduce("max", x, range(2, x.ndim)),
    "GlobalAveragePool": lambda n, x: fn.reduce("mean", x, range(2, x.ndim)),
    "ReduceMean": _reduction("mean"),
    "ReduceSum": _reduction("sum"),
    "ReduceMax": _reduction("max"),
    "ReduceMin": _reduction("min"),
    "ReduceL1": _reduction("sum", fn.absolute),
    "ReduceL2": _reduction("sum", lambda x: x**2, lambda x: x**0.5),
    "ReduceSumSquare": _reduction("sum", lambda x: x**2),
    "Softmax": softmax,
    "LogSoftmax": _softmax(ops.LogSoftmax),
}


def _by_channel(x: Value, *constants: Any) -> list[Any]:
    shape = (-1,) + (1,) * (x.ndim - 2)
    return [fn.constant(values).astype(np.float64).reshape(shape) for values in constants]


@converts("BatchNormalization")
def _batch_norm(n: Call, x: Value, *constants: Any) -> Value:
    gain, shift, mean, variance = _by_channel(x, *constants)
    scale = gain / np.sqrt(variance + n.get("epsilon", 1e-5))
    return x.affine(scale, shift - mean * scale)


@converts("InstanceNormalization")
def _instance_norm(n: Call, x: Value, gain: Any, shift: Any) -> Value:
    return fn.standardise(x, 2, n.get("epsilon", 1e-5)).affine(*_by_channel(x, gain, shift))


@converts("GroupNormalization")
def _group_norm(n: Call, x: Value, gain: Any, shift: Any) -> Value:
    groups = fn.standardise(x.reshape((1, n.get("num_groups"), -1)), 2, n.get("epsilon", 1e-5))
    each = [np.repeat(values, x.shape[1] // len(values)) for values in (gain, shift)]
    return groups.reshape(x.shape).affine(*_by_channel(x, *each))


@converts("LayerNormalization")
def _layer_norm(n: Call, x: Value, gain: Any, shift: Any = None) -> Value:
    y = fn.standardise(x, n.get("axis", -1), n.get("epsilon", 1e-5)) * gain
    return y if shift is None else y + shift


@converts("LRN")
def _local_response(n: Call, x: Value) -> Value:
    size, squares = n.get("size"), (x**2).reshape((1, 1, x.shape[1], -1))
    limits.check_values((size,))
    pads = ((size - 1) // 2, 0, size // 2, 0)
    means = fn.conv(squares, np.full((1, 1, size, 1), 1 / size), None, (1, 1), pads, (1, 1))
    level = means.reshape(x.shape).affine(n.get("alpha", 1e-4), n.get("bias", 1.0))
    return x * level ** -n.get("beta", 0.75)


@converts("LpNormalization")
def _unit_length(n: Call, x: Value) -> Value:
    return fn.unit_length(x, n.get("axis", -1), n.get("p", 2))


@converts("Einsum")
def _einsum(n: Call, a: Any, b: Any) -> Value:
    """A product of two operands, as in Keras's attention."""
    given, arrow, wanted = n.get("equation").replace(" ", "").partition("->")
    left, right = given.split(",")
    require(arrow and "." not in given, "its equation must name every axis")
    stack = [i for i in wanted if i in left and i in right]
    inner = [i for i in left if i in right and i not in wanted]
    rows, columns = [i for i in left if i not in right], [i for i in right if i not in left]
    size = dict(zip(left + right, a.shape + b.shape, strict=True))

    def as_matrices(x: Any, letters: str, down: list[str], across: list[str]) -> Any:
        x = x.transpose([letters.index(i) for i in stack + down + across])
        return x.reshape((*x.shape[: len(stack)], math.prod(size[i] for i in down), -1))

    y = fn.matmul(as_matrices(a, left, rows, inner), as_matrices(b, right, inner, columns))
    letters = stack + rows + columns
    return y.reshape([size[i] for i in letters]).transpose([letters.index(i) for i in wanted])


@converts("Attention")
def _attention(n: Call, query: Value, key: Value, value: Value, mask: Any = None) -> Value:
    require(query.ndim == 4 and not n.get("is_causal"), "only plain 4-D attention is supported")
    scores = fn.matmul(query, fn.swap_last(key)) * n.get("scale", query.shape[-1] ** -0.5)
    if mask is not None:
        is_switch = fn.constant(mask, "its mask").dtype == bool
        scores = scores + (np.where(mask, 0, -1e30) if is_switch else np.maximum(mask, -1e30))
    return fn.matmul(fn.on_rows(ops.Softmax(), scores), value)


_NEAREST: dict[str, Converter] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda places: np.ceil(places - 0.5),
    "round_prefer_ceil": lambda places: np.floor(places + 0.5),
}


@converts("Resize", "Upsample")
def _resize(n: Call, x: Value, *inputs: Any) -> Value:
    old = n.opset < 11
    scales, sizes = (*inputs[0 if old else 1 :], None, None)[:2]
    scales, sizes = n.given("scales", scales), n.given("sizes", sizes)
    mode = n.get("mode", "nearest")
    corners = n.get("coordinate_transformation_mode", "asymmetric" if old else "half_pixel")
    require(
        mode in ("nearest", "linear") and not n.get("antialias"), "it must be nearest or linear"
    )
    for i, axis in enumerate(n.get("axes", range(x.ndim))):
        if axis == 0:
            continue
        length = x.shape[axis]
        size = sizes[i] if sizes else int(np.float32(length * scales[i]))
        limits.check_values((size,))
        scale, steps = size / length if sizes else scales[i], np.arange(size)
        places = steps / scale if corners == "asymmetric" else (steps + 0.5) / scale - 0.5
        if corners == "align_corners":
            places = np.linspace(0, length - 1, size)
        if mode == "nearest":
            rounding = n.get("nearest_mode", "floor" if old else "round_prefer_floor")
            places = _NEAREST[rounding](places.round(6))
        x = fn.sample_at(x, places, axis)
    return x
