"""Operators that only move values."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from mantlet.network.ops.base import F, Monotone, Shape, op, require, torch

if TYPE_CHECKING:
    from torch import Tensor


def _resized(shape: Shape, axis: int, size: int) -> Shape:
    require(0 <= axis < len(shape), f"shape {shape} has no axis {axis}")
    require(size > 0, "its output is empty")
    return (*shape[:axis], size, *shape[axis + 1 :])


@op
class Reshape(Monotone):
    shape: tuple[int, ...]

    def output_shape(self, *shapes: Shape) -> Shape:
        same = math.prod(shapes[0]) == math.prod(self.shape) and min(self.shape) > 0
        require(same, f"shape {shapes[0]} cannot become {self.shape}")
        return self.shape

    def run(self, w: Any, x: Tensor) -> Tensor:
        return x.reshape(-1, *self.shape)

    def emit(self, g: Any, x: str) -> str:
        return g.node("Reshape", x, g.integers(-1, *self.shape))


@op
class Transpose(Monotone):
    axes: tuple[int, ...]

    def output_shape(self, *shapes: Shape) -> Shape:
        require(sorted(self.axes) == list(range(len(shapes[0]))), "its axes do not fit")
        return tuple(shapes[0][axis] for axis in self.axes)

    def run(self, w: Any, x: Tensor) -> Tensor:
        return x.permute(0, *(axis + 1 for axis in self.axes))

    def emit(self, g: Any, x: str) -> str:
        return g.node("Transpose", x, perm=[0, *(axis + 1 for axis in self.axes)])


@op
class Concat(Monotone):
    axis: int

    def output_shape(self, *shapes: Shape) -> Shape:
        alike = len({_resized(shape, self.axis, 1) for shape in shapes}) == 1
        require(alike, f"shapes {shapes} cannot be joined")
        return _resized(shapes[0], self.axis, sum(shape[self.axis] for shape in shapes))

    def run(self, w: Any, *x: Tensor) -> Tensor:
        return torch.cat(x, self.axis + 1)

    def emit(self, g: Any, *x: str) -> str:
        return g.node("Concat", *x, axis=self.axis + 1)


@op
class Slice(Monotone):
    axis: int
    start: int
    stop: int
    step: int = 1

    def output_shape(self, *shapes: Shape) -> Shape:
        kept = range(shapes[0][self.axis])[self.start : self.stop : self.step]
        return _resized(shapes[0], self.axis, len(kept))

    def run(self, w: Any, x: Tensor) -> Tensor:
        return x[(slice(None),) * (self.axis + 1) + (slice(self.start, self.stop, self.step),)]

    def emit(self, g: Any, x: str) -> str:
        limits = (self.start, self.stop, self.axis + 1, self.step)
        return g.node("Slice", x, *map(g.integers, limits))


@op
class Take(Monotone):
    """Any selection or reordering along an axis."""

    axis: int
    indices: tuple[int, ...]

    def output_shape(self, *shapes: Shape) -> Shape:
        inside = all(0 <= index < shapes[0][self.axis] for index in self.indices)
        require(inside, "an index is out of range")
        return _resized(shapes[0], self.axis, len(self.indices))

    def run(self, w: Any, x: Tensor) -> Tensor:
        return x.index_select(self.axis + 1, torch.tensor(self.indices, device=x.device))

    def emit(self, g: Any, x: str) -> str:
        return g.node("Gather", x, g.integers(*self.indices), axis=self.axis + 1)

    def expand(self, builder: Any, x: str) -> str:
        runs: list[list[int]] = []
        for index in self.indices:
            if runs and runs[-1][1] == index:
                runs[-1][1] += 1
            else:
                runs.append([index, index + 1])
        pieces = [builder.add(Slice(self.axis, start, stop), x) for start, stop in runs]
        return builder.add(Concat(self.axis), *pieces)


@op
class Pad(Monotone):
    """Zeros on each side of each axis."""

    before: tuple[int, ...]
    after: tuple[int, ...]

    def output_shape(self, *shapes: Shape) -> Shape:
        return tuple(map(sum, zip(shapes[0], self.before, self.after, strict=True)))

    def run(self, w: Any, x: Tensor) -> Tensor:
        sides = zip(reversed(self.before), reversed(self.after), strict=True)
        return F.pad(x, [amount for side in sides for amount in side])

    def emit(self, g: Any, x: str) -> str:
        return g.node("Pad", x, g.integers(0, *self.before, 0, *self.after))
