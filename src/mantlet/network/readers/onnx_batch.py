"""Follows a baked-in batch through an ONNX graph, so that it can be traced for one sample."""

import math
from typing import Any

import numpy as np

from mantlet.network.readers.value import Value, resolve_shape

Place = tuple[int, int]
"""The axis that holds the batch, and how many of its entries lie between one sample and the next
(more than 1 where, say, attention has merged the batch with its heads)."""

_BROADCASTING = {"Add", "Sub", "Mul", "Div", "Concat", "Gemm", "Where", "MatMul", "Max", "Min"}


class BakedBatch:
    def __init__(self, size: int, input_name: str) -> None:
        self._size = size
        self._places: dict[str, Place] = {input_name: (0, 1)}

    def convert(self, convert: Any, call: Any, node: Any, inputs: list[Any]) -> Any:
        """Run a converter with the batch taken out of its constants."""
        index = next((i for i, given in enumerate(inputs) if isinstance(given, Value)), None)
        if index is None:
            return convert(call, *inputs)
        x, kind = inputs[index], node.op_type
        axis, inner = place = self._places[node.input[index]]
        whole = [size * self._size if i == axis else size for i, size in enumerate(x.shape)]
        if kind in ("Shape", "Size"):
            return convert(call, np.broadcast_to(0, whole))
        if kind in ("Reshape", "Flatten", "Squeeze", "Unsqueeze"):
            target = _shape_after(convert, call, whole, inputs[1:])
            result, place = self._reshaped(x, inner * math.prod(x.shape[axis + 1 :]), target)
        else:
            if kind == "Expand" and len(inputs[1]) >= x.ndim - axis:
                inputs = [x, inputs[1].copy()]
                inputs[1][axis - x.ndim] = 1
            if kind in _BROADCASTING:
                inputs = [self._for_one_sample(given, axis - x.ndim) for given in inputs]
            result = convert(call, *inputs)
            if isinstance(result, Value):
                place = _moved(kind, call, inputs, axis, x.ndim, result.ndim), inner
        self._places |= dict.fromkeys(node.output, place)
        return result

    def _reshaped(self, x: Value, stride: int, target: tuple[int, ...]) -> tuple[Value, Place]:
        for axis, size in enumerate(target):
            after = math.prod(target[axis + 1 :])
            if stride % after == 0 and size * after % (stride * self._size) == 0:
                shape = (*target[:axis], size // self._size, *target[axis + 1 :])
                return x.reshape(shape), (axis, stride // after)
        raise ValueError("it mixes the samples of a batch")

    def _for_one_sample(self, given: Any, axis: int) -> Any:
        """A constant that was stretched over the batch."""
        if (
            not isinstance(given, np.ndarray)
            or given.ndim < -axis
            or given.shape[axis] % self._size
        ):
            return given
        first, *others = np.split(given, self._size, axis)
        return first if all(np.array_equal(first, other) for other in others) else given


def _shape_after(convert: Any, call: Any, whole: list[int], settings: list[Any]) -> tuple[int, ...]:
    shape = convert(call, np.broadcast_to(0, whole), *settings).shape
    return resolve_shape(shape, math.prod(whole))


def _moved(kind: str, call: Any, inputs: list[Any], axis: int, before: int, after: int) -> int:
    """Where the batch axis is after a node that takes the rank from `before` to `after`."""
    if kind == "Transpose":
        return list(call.get("perm", range(before)[::-1])).index(axis)
    if kind == "Gather":
        return axis if axis <= call.get("axis", 0) % before else axis + after - before
    if kind.startswith("Reduce") and after < before:
        gone = call.given("axes", (*inputs, None)[1]) or ()
        return axis - sum(other % before < axis for other in gone)
    return axis + max(after - before, 0)
