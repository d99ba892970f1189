"""A model's tensors, traced for a batch of one.

A file may put its batch axis anywhere, merge it with another axis or bake it in. With one sample
none of that matters: a tensor is some node's output, seen through a reshape and a transposition.
Those views cost nothing until an operator needs a layout, so that NHWC round trips vanish.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mantlet.network import limits, ops
from mantlet.network.graph import INPUT, Builder
from mantlet.network.ops import Op, Shape
from mantlet.network.ops.base import require


class Tracer(Builder):
    _suffix = "."  # so that the parts of a node "dense" leave "dense_1" free for the next one

    def __init__(self, input_shape: Shape) -> None:
        super().__init__(input_shape)
        self._moved: dict[tuple, str] = {}
        self.born = {INPUT: 0}

    def input(self) -> Value:
        return self.value(INPUT, (1, *self.input_shape))

    def value(self, node: str, shape: Sequence[int]) -> Value:
        return Value(self, node, tuple(map(int, shape)), tuple(range(len(shape))))

    def add(self, op: Op, *inputs: str, name: str | None = None) -> str:
        limits.check_nodes(len(self.nodes) // 4)  # most traced nodes fold away
        name = super().add(op, *inputs, name=name)
        limits.check_values(self.shape(name))
        self.born[name] = len(self.nodes)
        return name

    def move(self, op: ops.Reshape | ops.Transpose, node: str) -> str:
        """Add a change of layout, once however many nodes read it."""
        if isinstance(op, ops.Reshape) and self.shape(node) == op.shape:
            return node
        key = (node, type(op), *op.settings().values())
        if key not in self._moved:
            self._moved[key] = self.add(op, node, name=type(op).__name__.lower())
        return self._moved[key]


def squeezed(shape: Sequence[int]) -> Shape:
    return tuple(size for size in shape if size != 1)


def _long_axes(shape: Sequence[int]) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size != 1]


def inverse(order: Sequence[int]) -> Shape:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


@dataclass(frozen=True, eq=False)
class Value:
    """`node.reshape(stored).transpose(axes)`. Behaves like an array, so constants mix freely."""

    tracer: Tracer
    node: str
    stored: Shape
    axes: Shape

    __array_ufunc__ = None  # makes `array * value` come here

    @property
    def shape(self) -> Shape:
        return tuple(self.stored[axis] for axis in self.axes)

    @property
    def ndim(self) -> int:
        return len(self.axes)

    @property
    def size(self) -> int:
        return math.prod(self.stored)

    @property
    def in_order(self) -> bool:
        moved = [axis for axis in self.axes if self.stored[axis] != 1]
        return moved == sorted(moved)

    def transpose(self, order: Sequence[int]) -> Value:
        axes = tuple(self.axes[axis] for axis in order)
        require(sorted(axes) == list(range(self.ndim)), f"{list(order)} is no order of its axes")
        return replace(self, axes=axes)

    def moveaxis(self, source: int, target: int) -> Value:
        order = list(range(self.ndim))
        moved = order.pop(source)
        order.insert(target % self.ndim, moved)
        return self.transpose(order)

    def reshape(self, shape: Sequence[int]) -> Value:
        shape = resolve_shape(shape, self.size)
        if shape == self.shape:
            return self
        if self.in_order:
            return self.tracer.value(self.node, shape)
        if squeezed(shape) != squeezed(self.shape):
            return self.tracer.value(self.laid_out(squeezed(self.shape)), shape)
        places = dict(zip(_long_axes(shape), _long_axes(self.shape), strict=True))
        order = sorted(range(len(shape)), key=lambda i: self.axes[places[i]] if i in places else -1)
        return Value(self.tracer, self.node, tuple(shape[i] for i in order), inverse(order))

    def laid_out(self, shape: Sequence[int]) -> str:
        """The name of a node that holds these values in this order, with the given shape."""
        node = self.node
        if not self.in_order:
            long = _long_axes(self.stored)
            order = tuple(long.index(axis) for axis in self.axes if axis in long)
            node = self.tracer.move(ops.Reshape(squeezed(self.stored)), node)
            node = self.tracer.move(ops.Transpose(order), node)
        return self.tracer.move(ops.Reshape(tuple(shape) or (1,)), node)

    def through(self, op: Op, taken_as: Sequence[int]) -> Value:
        """Apply `op` to this value laid out as `taken_as`. The result has the node's shape."""
        node = self.tracer.add(op, self.laid_out(taken_as))
        return self.tracer.value(node, self.tracer.shape(node))

    def map(self, op: Op) -> Value:
        """Apply an operator for which layout does not matter."""
        return replace(self, node=self.tracer.add(op, self.node))

    def along(self, axis: int, make: Callable[[int, int], Op]) -> Value:
        """Apply `make(axis, rank)`, an operator that resizes one axis, in the present layout."""
        place = inner = self.axes[axis]
        node, shape = self.node, self.tracer.shape(self.node)
        if self.stored[place] != 1 and squeezed(shape) == squeezed(self.stored):
            inner = _long_axes(shape)[_long_axes(self.stored).index(place)]
        else:
            skip = int(place > 0 and self.stored[0] == 1)
            node, inner = self.tracer.move(ops.Reshape(self.stored[skip:]), node), place - skip
        node = self.tracer.add(make(inner, len(self.tracer.shape(node))), node)
        stored = (*self.stored[:place], self.tracer.shape(node)[inner], *self.stored[place + 1 :])
        return replace(self, node=node, stored=stored)

    def take(self, indices: ArrayLike, axis: int) -> Value:
        size = self.shape[axis]
        wanted = np.asarray(indices).ravel()
        require(wanted.size and -size <= wanted.min() <= wanted.max() < size, "a bad index")
        picks = (wanted % size).tolist()
        step = picks[1] - picks[0] if len(picks) > 1 else 1
        if step < 1 or picks != list(range(picks[0], picks[-1] + 1, step)):
            return self.along(axis, lambda at, _: ops.Take(at, tuple(picks)))
        if len(picks) == size:
            return self
        return self.along(axis, lambda at, _: ops.Slice(at, picks[0], picks[-1] + 1, step))

    def with_rank(self, rank: int) -> Value:
        return self.reshape((1,) * (rank - self.ndim) + self.shape)

    def broadcast_to(self, shape: Sequence[int]) -> Value:
        shape = np.broadcast_shapes(self.shape, tuple(shape))
        limits.check_values(shape)
        value = self.with_rank(len(shape))
        for axis, size in enumerate(shape):
            if value.shape[axis] != size:
                value = value.take(np.zeros(size, int), axis)
        return value

    def for_node(self, constant: ArrayLike) -> NDArray:
        """A constant that broadcasts to this value, rearranged to broadcast to its node."""
        array = np.asarray(constant, np.float64)
        if array.size == 1:
            return array.reshape(())
        array = array.reshape((1,) * (self.ndim - array.ndim) + array.shape)
        array = np.broadcast_to(array.transpose(inverse(self.axes)), self.stored)
        return compact(array.reshape(self.tracer.shape(self.node)))

    def affine(self, scale: ArrayLike, shift: ArrayLike) -> Value:
        value = self.broadcast_to(np.broadcast_shapes(np.shape(scale), np.shape(shift)))
        return value.map(ops.Affine(value.for_node(scale), value.for_node(shift)))

    def __add__(self, other: Any) -> Value:
        return join(ops.Add(), self, other) if isinstance(other, Value) else self.affine(1, other)

    def __mul__(self, other: Any) -> Value:
        return join(ops.Mul(), self, other) if isinstance(other, Value) else self.affine(other, 0)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Value:
        return self.affine(-1, 0)

    def __sub__(self, other: Any) -> Value:
        return self + (-other if isinstance(other, Value) else -np.asarray(other, np.float64))

    def __rsub__(self, other: Any) -> Value:
        return self.affine(-1, other)

    def __truediv__(self, other: Any) -> Value:
        return self * (1 / (other if isinstance(other, Value) else np.asarray(other, np.float64)))

    def __rtruediv__(self, other: Any) -> Value:
        return self**-1 if np.ndim(other) == 0 and other == 1 else self**-1 * other

    def __pow__(self, exponent: Any) -> Value:
        return self.map(ops.Power(scalar(exponent)))


def scalar(constant: Any) -> float:
    require(not isinstance(constant, Value), "a setting depends on the input")
    distinct = np.unique(constant)
    require(distinct.size == 1, "it takes one value here, not one for each channel")
    return float(distinct[0])


def compact(array: NDArray) -> NDArray:
    """Shrink to size 1 every axis along which nothing changes."""
    for axis in sorted(range(array.ndim), key=lambda axis: abs(array.strides[axis])):
        first = array[(slice(None),) * axis + (slice(1),)]
        if array.strides[axis] == 0 or (array == first).all():
            array = first
    return array.reshape(()).copy() if array.size == 1 else array.copy()


def resolve_shape(shape: Sequence[int], size: int) -> Shape:
    """Work out the axis that is given as -1."""
    sizes = [int(length) for length in shape]
    if sizes.count(-1) == 1 and 0 not in sizes:
        sizes[sizes.index(-1)] = size // -math.prod(sizes)
    fits = math.prod(sizes) == size and all(length > 0 for length in sizes)
    require(fits, f"{size} values cannot take shape {[int(length) for length in shape]}")
    return tuple(sizes)


def join(op: Op, *values: Value, axis: int | None = None) -> Value:
    """Apply `op` to several values, in the layout of the largest, newest one.

    `axis` is for `Concat`.
    """
    tracer, rank = values[0].tracer, max(value.ndim for value in values)
    values = tuple(value.with_rank(rank) for value in values)
    lead = max(values, key=lambda value: (value.size, tracer.born[value.node]))
    views = [value.transpose(inverse(lead.axes)) for value in values]
    if axis is None and all(view.shape == lead.stored for view in views):
        shape = tracer.shape(lead.node)
        return replace(lead, node=tracer.add(op, *(view.laid_out(shape) for view in views)))
    place = None if axis is None else lead.axes[axis]
    skip = int(rank > 1 and place != 0 and all(view.shape[0] == 1 for view in views))
    if place is not None:
        op = ops.Concat(place - skip)
    node = tracer.add(op, *(view.laid_out(view.shape[skip:]) for view in views))
    return Value(tracer, node, (1,) * skip + tracer.shape(node), lead.axes)
