"""What the formats have in common, on traced values. Maps are (1, channels, *sizes)."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mantlet.network import limits, ops
from mantlet.network.ops.base import require
from mantlet.network.readers.value import Value, inverse, join, scalar

UNLIMITED = 1 << 24  # beyond this, every float32 is a whole number


def constant(operand: Any, what: str = "its weights") -> NDArray:
    require(isinstance(operand, np.ndarray), f"{what} must be stored in the model, not computed")
    return operand


def _weights(operand: Any) -> NDArray:
    return np.ascontiguousarray(constant(operand), np.float32)


def _two(sizes: Sequence[int], filler: int) -> tuple[int, int]:
    """A 1-D window as a 2-D one of height 1."""
    require(len(sizes) in (1, 2), f"{len(sizes)}-D windows are not supported")
    return (int(sizes[0]) if len(sizes) == 2 else filler, int(sizes[-1]))


def _four(pads: Sequence[int]) -> tuple[int, int, int, int]:
    return (*_two(pads[: len(pads) // 2], 0), *_two(pads[len(pads) // 2 :], 0))


def _slide(op: ops.Op, x: Value) -> Value:
    if x.shape[0] > 1:  # several maps a sample, such as the frames of a clip
        return concat([_slide(op, part) for part in split(x, [1] * x.shape[0], 0)], 0)
    y = x.through(op, (x.shape[1], *_two(x.shape[2:], 1)))
    return y.reshape((1, y.shape[0], *y.shape[5 - x.ndim :]))


def same_pads(
    x: Value, kernel: Sequence[int], strides: Sequence[int], dilations: Sequence[int]
) -> list[int]:
    """TensorFlow's "SAME": the odd pixel goes at the end."""
    totals = [
        max((-(-size // stride) - 1) * stride + (width - 1) * dilation + 1 - size, 0)
        for size, width, stride, dilation in zip(
            x.shape[2:], kernel, strides, dilations, strict=True
        )
    ]
    return [total // 2 for total in totals] + [total - total // 2 for total in totals]


def conv(
    x: Value,
    weight: Any,
    bias: Any,
    strides: Sequence[int],
    pads: Sequence[int],
    dilations: Sequence[int],
) -> Value:
    weight = _weights(weight)
    weight = weight.reshape(*weight.shape[:2], *_two(weight.shape[2:], 1))
    bias = np.zeros(len(weight), np.float32) if bias is None else _weights(bias).ravel()
    groups = max(x.shape[1] // weight.shape[1], 1)
    op = ops.Conv(weight, bias, _two(strides, 1), _four(pads), _two(dilations, 1), groups)
    return _slide(op, x)


def pool(
    kind: type, x: Value, kernel: Sequence[int], strides: Sequence[int], pads: Sequence[int]
) -> Value:
    if len(kernel) == 3:  # as in PyTorch's local response normalisation: an axis at a time
        for i in range(3):
            rows = x.moveaxis(2 + i, -1)
            y = rows.reshape((1, -1, rows.shape[-1]))
            y = pool(kind, y, kernel[i : i + 1], strides[i : i + 1], pads[i::3])
            x = y.reshape((*rows.shape[:-1], -1)).moveaxis(-1, 2 + i)
        return x
    return _slide(kind(_two(kernel, 1), _two(strides, 1), _four(pads)), x)


def matmul(a: Any, b: Any) -> Value:
    """As NumPy's, where at least one side is traced."""
    if b.ndim == 1:
        return matmul(a, b.reshape((-1, 1))).reshape(a.shape[:-1])
    if a.ndim == 1:
        return matmul(a.reshape((1, -1)), b).reshape(b.shape[:-2] + b.shape[-1:])
    require(a.shape[-1] == b.shape[-2], f"shapes {a.shape} and {b.shape} cannot be multiplied")
    if not isinstance(a, Value):
        return swap_last(matmul(swap_last(b), swap_last(a)))
    stack = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    shape = (*stack, a.shape[-2], b.shape[-1])
    if isinstance(b, Value):
        sides = [side.with_rank(len(shape)) for side in (a, b)]
        skip = int(stack[:1] == (1,))
        node = a.tracer.add(ops.MatMul(), *(side.laid_out(side.shape[skip:]) for side in sides))
        return a.tracer.value(node, shape)
    inputs, outputs = b.shape[-2:]
    if b.size == inputs * outputs:
        weight, bias = _weights(b.reshape(inputs, outputs).T), np.zeros(outputs, np.float32)
        if a.size == inputs:
            return a.through(ops.Dense(weight, bias), (inputs,)).reshape(shape)
        return a.through(ops.RowDense(weight, bias), (a.size // inputs, inputs)).reshape(shape)
    # A stack of matrices is a 1x1 convolution with a group for each, or one if they share an input.
    rows, shared = a.shape[-2], math.prod(a.shape[:-2]) == 1
    columns = swap_last(a if shared else a.broadcast_to((*stack, rows, inputs)))
    weight = swap_last(np.broadcast_to(b, (*stack, inputs, outputs))).reshape(-1, inputs, 1)
    y = conv(columns.reshape((1, -1, rows)), weight, None, (1,), (0, 0), (1,))
    return swap_last(y.reshape((*stack, outputs, rows)))


def squeeze(x: Any, axes: Any) -> Any:
    """With no axes given, every axis of size 1 goes."""
    axes = tuple(axes) if axes is not None and len(axes) else None
    return x.reshape(np.broadcast_to(0, x.shape).squeeze(axes).shape)


def unsqueeze(x: Any, axes: Any) -> Any:
    return x.reshape(np.expand_dims(np.broadcast_to(0, x.shape), axes).shape)


def swap_last(x: Any) -> Any:
    return x.transpose((*range(x.ndim - 2), x.ndim - 1, x.ndim - 2))


def reduce(kind: str, x: Value, axes: Sequence[int], keep: bool = True) -> Value:
    """`kind` is mean, sum, max or min."""
    if kind == "min":
        return -reduce("max", -x, axes, keep)
    gone = sorted({range(x.ndim)[axis] for axis in axes})
    kept = [axis for axis in range(x.ndim) if axis not in gone]
    shape = [1 if i in gone else size for i, size in enumerate(x.shape) if keep or i in kept]
    sizes = [x.shape[axis] for axis in gone]
    count = math.prod(sizes)
    if count == 1:
        return x.reshape(shape)
    window = (sizes[0], sizes[1]) if len(sizes) == 2 else (1, count)
    op = ops.MaxPool(window, (1, 1)) if kind == "max" else ops.AveragePool(window, (1, 1))
    y = x.transpose(kept + gone).through(op, (x.size // count, *window)).reshape(shape)
    return y * count if kind == "sum" else y


def on_rows(op: ops.Op, x: Value, axis: int = -1) -> Value:
    """Apply an operator that works on the last axis."""
    order = list(range(x.ndim))
    order.append(order.pop(axis))
    x = x.transpose(order)
    rows = [size for size in x.shape[:-1] if size != 1]
    return x.through(op, (*rows, x.shape[-1])).reshape(x.shape).transpose(inverse(order))


def standardise(x: Value, axis: int, epsilon: float) -> Value:
    """To mean 0 and variance 1 over all axes from `axis` on."""
    rows = x.reshape((*x.shape[:axis], -1))
    ones = np.ones(rows.shape[-1], np.float32)
    return on_rows(ops.LayerNorm(ones, 0 * ones, epsilon), rows).reshape(x.shape)


def pad(x: Value, sides: Sequence[Sequence[int]], mode: Any = "constant", fill: float = 0) -> Value:
    """`sides` holds (before, after) for each axis; a negative amount crops."""
    require(len(sides) == x.ndim, "its padding does not fit its input")
    limits.check_values(
        [size + abs(a) + abs(b) for size, (a, b) in zip(x.shape, sides, strict=True)]
    )
    if fill and mode == "constant":
        return pad(x, sides) + np.pad(np.zeros(x.shape), sides, constant_values=fill)
    for axis, (before, after) in enumerate(sides):
        if min(before, after) < 0:
            x = x.take(np.arange(max(-before, 0), x.shape[axis] - max(-after, 0)), axis)
        amounts = (max(int(before), 0), max(int(after), 0))
        if any(amounts) and mode == "constant":
            x = _zero_pad(x, axis, amounts)
        elif any(amounts):
            x = x.take(np.pad(np.arange(x.shape[axis]), amounts, mode), axis)
    return x


def _zero_pad(x: Value, axis: int, amounts: tuple[int, int]) -> Value:
    def make(at: int, rank: int) -> ops.Pad:
        return ops.Pad(*(tuple(amount * (i == at) for i in range(rank)) for amount in amounts))

    return x.along(axis, make)


def concat(parts: Sequence[Any], axis: int) -> Value:
    """Constant parts, such as a class token, become padding and a shift."""
    traced = [part for part in parts if isinstance(part, Value)]
    if len(traced) == len(parts):
        return join(ops.Concat(axis), *traced, axis=axis) if len(traced) > 1 else traced[0]
    padded: list[Value] = []
    waiting = 0
    for part in parts:
        if isinstance(part, Value):
            padded.append(_zero_pad(part, axis, (waiting, 0)))
        waiting = 0 if isinstance(part, Value) else waiting + part.shape[axis]
    padded[-1] = _zero_pad(padded[-1], axis, (0, waiting))
    shift = [np.zeros(part.shape) if isinstance(part, Value) else part for part in parts]
    return concat(padded, axis) + np.concatenate(shift, axis)


def split(x: Value, sizes: Sequence[int], axis: int) -> list[Value]:
    require(sum(sizes) == x.shape[axis] and min(sizes) > 0, "its parts do not add up")
    ends = np.cumsum(sizes)
    return [x.take(range(end - size, end), axis) for size, end in zip(sizes, ends, strict=True)]


def gather(x: Value, indices: Any, axis: int) -> Value:
    axis, indices = range(x.ndim)[axis], constant(indices, "its indices")
    return x.take(indices, axis).reshape(x.shape[:axis] + indices.shape + x.shape[axis + 1 :])


def sample_at(x: Value, places: NDArray, axis: int) -> Value:
    """Linear interpolation along an axis."""
    places = np.clip(places, 0, x.shape[axis] - 1)
    if not np.any(places % 1):
        return x.take(places.astype(int), axis)
    limits.check_values((x.shape[axis], len(places)))
    weights = np.maximum(1 - np.abs(np.arange(x.shape[axis])[:, None] - places), 0)
    return matmul(x.moveaxis(axis, -1), weights).moveaxis(-1, axis)


def clip(x: Value, low: Any = -math.inf, high: Any = math.inf) -> Value:
    return x.map(ops.Clip(scalar(low), scalar(high)))


def maximum(a: Any, b: Any) -> Value:
    a, b = (a, b) if isinstance(a, Value) else (b, a)
    if not isinstance(b, Value) and np.size(b) == 1:
        return clip(a, low=b)
    return (a - b).map(ops.Relu()) + b


def minimum(a: Any, b: Any) -> Value:
    a, b = (a, b) if isinstance(a, Value) else (b, a)
    if not isinstance(b, Value) and np.size(b) == 1:
        return clip(a, high=b)
    return b - (b - a).map(ops.Relu())


def absolute(x: Value) -> Value:
    return x.map(ops.Relu()) * 2 - x


def prelu(x: Value, slope: Any) -> Value:
    slope = x.for_node(constant(slope, "its slopes"))
    return x.map(ops.LeakyRelu(float(slope)) if slope.ndim == 0 else ops.PRelu(slope))


def greater(a: Any, b: Any) -> Value:
    return (a - b).map(ops.Step())


def where(condition: Any, a: Any, b: Any) -> Value:
    # An infinite attention mask would turn into NaN when multiplied by zero.
    a, b = (v if isinstance(v, Value) else np.clip(np.float64(v), -1e30, 1e30) for v in (a, b))
    condition = condition if isinstance(condition, Value) else np.float64(condition)
    return condition * a + (1 - condition) * b


def rounded(x: Value) -> Value:
    return x.map(ops.Quantize(1.0, -UNLIMITED, UNLIMITED))


def quantise(x: Value, scale: Any, zero: Any, dtype: Any, exact: Any = None) -> Value:
    """What is left of `x` after it is stored as integers of `dtype` and read back.

    `exact` is an `Accumulator` whose arrays broadcast to `x`.
    """
    codes = np.iinfo(dtype)
    require(np.all(np.asarray(scale) > 0), "its scale is not positive")
    if np.unique(scale).size == np.unique(zero).size == 1:
        low = max(codes.min - int(scalar(zero)), -UNLIMITED)
        high = min(codes.max - int(scalar(zero)), UNLIMITED)
        if exact is not None:
            arrays = {k: x.for_node(v) for k, v in vars(exact).items() if isinstance(v, np.ndarray)}
            exact = replace(exact, **arrays)
        return x.map(ops.Quantize(scalar(scale), low, high, exact))
    return ((x / scale + zero).map(ops.Quantize(1.0, codes.min, codes.max)) - zero) * scale


def unit_length(x: Value, axis: int, norm: int) -> Value:
    total = reduce("sum", absolute(x) if norm == 1 else x**2, [axis])
    return x * clip(total, low=1e-30) ** (-1 / norm)
