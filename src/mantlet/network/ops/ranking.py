"""Operators that put values in order."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from mantlet.network.ops.activations import Relu
from mantlet.network.ops.arithmetic import Add
from mantlet.network.ops.base import Monotone, Shape, op, require
from mantlet.network.ops.layout import Concat, Reshape, Slice
from mantlet.network.ops.linear import Affine
from mantlet.network.ops.pooling import MaxPool

if TYPE_CHECKING:
    from torch import Tensor


@op
class Largest(Monotone):
    """The `count` largest values of a flat input, in falling order."""

    count: int

    def output_shape(self, *shapes: Shape) -> Shape:
        fits = len(shapes[0]) == 1 and 0 < self.count <= shapes[0][0]
        require(fits, f"shape {shapes[0]} has no {self.count} largest values")
        return (self.count,)

    def run(self, w: Any, x: Tensor) -> Tensor:
        return x.topk(self.count).values

    def emit(self, g: Any, x: str) -> str:
        values = g.node("TopK", x, g.integers(self.count))
        g.nodes[-1].output.append(f"{values}.places")
        return values

    def expand(self, builder: Any, x: str) -> str:
        """A knock-out tournament for each place: the next is the best of those that lost."""
        places = []
        for _ in range(self.count - 1):
            winner, x = _tournament(builder, x)
            places.append(winner)
        window = 1, builder.shape(x)[0]
        builder.add(Reshape((1, *window)), x)
        builder.add(MaxPool(window, window))
        return builder.add(Concat(0), *places, builder.add(Reshape((1,))))


def _tournament(builder: Any, x: str) -> tuple[str, str]:
    """The largest value, and all the others."""
    negate, losers = Affine(np.array(-1, "f4"), np.zeros((), "f4")), []
    while (size := builder.shape(x)[0]) > 1:
        half = size // 2
        a, b = (builder.add(Slice(0, start, start + half), x) for start in (0, half))
        excess = builder.add(Relu(), builder.add(Add(), a, builder.add(negate, b)))
        losers.append(builder.add(Add(), a, builder.add(negate, excess)))
        bye = [builder.add(Slice(0, size - 1, size), x)] if size % 2 else []
        winners = builder.add(Add(), b, excess)
        x = builder.add(Concat(0), winners, *bye) if bye else winners
    return x, builder.add(Concat(0), *losers)
