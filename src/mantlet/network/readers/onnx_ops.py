"""ONNX's operators on traced values. Each takes the node, then its inputs (None where absent).

At least one input is traced: nodes on constants alone are folded before they come here.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np
from onnx import TensorProto

from mantlet.network import limits, ops
from mantlet.network.ops.base import require
from mantlet.network.readers import functions as fn
from mantlet.network.readers.source import Label
from mantlet.network.readers.value import Value, scalar


@dataclass(frozen=True)
class Call:
    """A node's attributes and surroundings."""

    attributes: dict[str, Any]
    opset: int
    outputs: int
    unit: Any = None
    """The worth of 1, where the first input stands for an int8 layer's whole-number sums."""

    def get(self, name: str, default: Any = None) -> Any:
        return self.attributes.get(name, default)

    def given(self, name: str, operand: Any, default: Any = None) -> Any:
        """A setting that old opsets hold in an attribute, and new ones in an input."""
        if operand is None:
            return self.get(name, default)
        return fn.constant(operand, f"its {name}").ravel().tolist()


Converter = Callable[..., Any]
CONVERTERS: dict[str, Converter] = {}


def converts(*kinds: str) -> Callable[[Converter], Converter]:
    def register(convert: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(kinds, convert))
        return convert

    return register


def _plain(function: Callable[..., Any]) -> Converter:
    return lambda n, *inputs: function(*inputs)


def _folded(function: Callable[..., Any]) -> Converter:
    """For any number of inputs. A traced one goes first, so that every step is traced."""
    return lambda n, *inputs: reduce(
        function, sorted(inputs, key=lambda operand: not isinstance(operand, Value))
    )


def _elementwise(kind: type) -> Converter:
    return lambda n, x: x.map(kind())


def _selu(x: Value, alpha: float, gain: float) -> Value:
    require(alpha >= 0, "its alpha is negative")
    return x.map(ops.Elu(alpha)) * gain


for _kind in *ops.Standard.__subclasses__(), ops.HardSwish, ops.Floor, ops.Sign:
    CONVERTERS[_kind.__name__] = _elementwise(_kind)

_ONE_LINERS: dict[str, Converter] = {
    "Add": _plain(operator.add),
    "Sub": _plain(operator.sub),
    "Mul": _plain(operator.mul),
    "Div": _plain(operator.truediv),
    "Pow": _plain(operator.pow),
    "Neg": _plain(operator.neg),
    "Sum": _folded(operator.add),
    "Max": _folded(fn.maximum),
    "Min": _folded(fn.minimum),
    "Abs": _plain(fn.absolute),
    "Sqrt": lambda n, x: x**0.5,
    "Round": _plain(fn.rounded),
    "Ceil": lambda n, x: -(-x).map(ops.Floor()),
    "Greater": _plain(fn.greater),
    "Less": lambda n, a, b: fn.greater(b, a),
    "GreaterOrEqual": lambda n, a, b: 1 - fn.greater(b, a),
    "LessOrEqual": lambda n, a, b: 1 - fn.greater(a, b),
    "Not": lambda n, x: 1 - x,
    "And": _plain(operator.mul),
    "Where": _plain(fn.where),
    "MatMul": _plain(fn.matmul),
    "PRelu": _plain(fn.prelu),
    "LeakyRelu": lambda n, x: x.map(ops.LeakyRelu(n.get("alpha", 0.01))),
    "Elu": lambda n, x: _selu(x, n.get("alpha", 1.0), 1),
    "Selu": lambda n, x: _selu(x, n.get("alpha", 1.6732632), n.get("gamma", 1.050701)),
    "Celu": lambda n, x: _selu(x / n.get("alpha", 1.0), 1.0, n.get("alpha", 1.0)),
    "Gelu": lambda n, x: x.map(ops.Gelu(n.get("approximate") == "tanh")),
    "Swish": lambda n, x: x * (x * n.get("alpha", 1.0)).map(ops.Sigmoid()),
    "Mish": lambda n, x: x * x.map(ops.Softplus()).map(ops.Tanh()),
    "Softsign": lambda n, x: x / (fn.absolute(x) + 1),
    "ThresholdedRelu": lambda n, x: x * fn.greater(x, n.get("alpha", 1.0)),
    "HardSigmoid": lambda n, x: fn.clip(x.affine(n.get("alpha", 0.2), n.get("beta", 0.5)), 0, 1),
    "Transpose": lambda n, x: x.transpose(n.get("perm", range(x.ndim)[::-1])),
    "Flatten": lambda n, x: x.reshape((math.prod(x.shape[: n.get("axis", 1)]), -1)),
    "Concat": lambda n, *parts: fn.concat(parts, n.get("axis", 1)),
    "Expand": lambda n, x, shape: x.broadcast_to(n.given("shape", shape)),
    "Size": lambda n, x: np.array(x.size),
    "Shape": lambda n, x: np.array(x.shape[n.get("start", 0) : n.get("end")], np.int64),
    "CastLike": lambda n, x, like: x if isinstance(x, Value) else x.astype(np.float32),
}
CONVERTERS.update(_ONE_LINERS)


@converts("Mean")
def _mean(n: Call, *parts: Any) -> Value:
    return CONVERTERS["Sum"](n, *parts) / len(parts)


@converts("Identity", "Dropout")
def _identity(n: Call, x: Value, *_: Any) -> Value:
    return x


@converts("Clip")
def _clip(n: Call, x: Value, low: Any = None, high: Any = None) -> Value:
    return fn.clip(x, n.given("min", low, -math.inf), n.given("max", high, math.inf))


def _is_affine(op: ops.Op, scale: float, shift: float) -> bool:
    return isinstance(op, ops.Affine) and not np.any((op.scale != scale) | (op.shift != shift))


@converts("Reciprocal")
def _reciprocal(n: Call, x: Value) -> Value:
    """skl2onnx spells a sigmoid as 1 / (1 + exp(-x))."""
    nodes = x.tracer.nodes
    total = nodes.get(x.node)
    power = nodes.get(total.inputs[0]) if total and _is_affine(total.op, 1, 1) else None
    minus = nodes.get(power.inputs[0]) if power and isinstance(power.op, ops.Exp) else None
    if minus and _is_affine(minus.op, -1, 0):
        return replace(x, node=minus.inputs[0]).map(ops.Sigmoid())
    return x**-1


@converts("Cast")
def _cast(n: Call, x: Value) -> Value:
    if n.get("to") in (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16):
        return x
    if n.get("to") == TensorProto.BOOL:
        return fn.greater(fn.absolute(x), 0)
    return fn.absolute(x).map(ops.Floor()) * x.map(ops.Sign())


@converts("Reshape")
def _reshape(n: Call, x: Value, shape: Any = None) -> Value:
    return x.reshape([size or x.shape[axis] for axis, size in enumerate(n.given("shape", shape))])


@converts("Squeeze")
def _squeeze(n: Call, x: Value, axes: Any = None) -> Value:
    return fn.squeeze(x, n.given("axes", axes))


@converts("Unsqueeze")
def _unsqueeze(n: Call, x: Value, axes: Any = None) -> Value:
    return fn.unsqueeze(x, n.given("axes", axes))


@converts("Slice")
def _slice(
    n: Call, x: Value, starts: Any = None, ends: Any = None, axes: Any = None, steps: Any = None
) -> Value:
    starts, ends = n.given("starts", starts), n.given("ends", ends)
    axes, steps = n.given("axes", axes, range(len(ends))), n.given("steps", steps, [1] * len(ends))
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        x = x.take(range(x.shape[axis])[start:end:step], axis)
    return x


@converts("Split")
def _split(n: Call, x: Value, sizes: Any = None) -> list[Value]:
    size = x.shape[n.get("axis", 0)]
    part = -(-size // n.outputs)
    even = [min(part, size - start) for start in range(0, size, part)]
    return fn.split(x, n.given("split", sizes, even), n.get("axis", 0))


@converts("Gather")
def _gather(n: Call, x: Any, indices: Any) -> Any:
    if isinstance(indices, Label):
        return replace(indices, classes=tuple(fn.constant(x, "its classes").ravel().tolist()))
    return fn.gather(x, indices, n.get("axis", 0))


@converts("Tile")
def _tile(n: Call, x: Value, repeats: Any) -> Value:
    limits.check_values([x.size, *n.given("repeats", repeats)])
    for axis, count in enumerate(repeats):
        x = x.take(np.tile(np.arange(x.shape[axis]), count), axis)
    return x


@converts("Pad")
def _pad(n: Call, x: Value, pads: Any = None, fill: Any = None, axes: Any = None) -> Value:
    sides = np.zeros((x.ndim, 2), int)
    sides[n.given("axes", axes, slice(None))] = np.reshape(n.given("pads", pads), (2, -1)).T
    return fn.pad(x, sides.tolist(), n.get("mode", "constant"), scalar(n.given("value", fill, 0)))


@converts("SpaceToDepth")
def _space_to_depth(n: Call, x: Value) -> Value:
    block, (_, channels, height, width) = n.get("blocksize"), x.shape
    x = x.reshape((channels, height // block, block, width // block, block))
    return x.transpose((2, 4, 0, 1, 3)).reshape((1, -1, height // block, width // block))


@converts("TopK")
def _top(n: Call, x: Value, count: Any = None) -> Value:
    """The values only. Whatever reads their places finds nothing that computes them."""
    along_a_row = x.shape[n.get("axis", -1)] == x.shape[-1] == x.size
    require(along_a_row and n.get("largest", 1), "it is supported only for the largest of one row")
    largest = ops.Largest(int(scalar(n.given("k", count))))
    return x.through(largest, (x.size,)).with_rank(x.ndim)


@converts("ArgMax")
def _argmax(n: Call, x: Value) -> Label:
    require(x.shape[n.get("axis", 0)] == x.size, "it is supported only for choosing the class")
    return Label(x)
