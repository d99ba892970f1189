"""Operators on two computed values, and those that mix the values of a row."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from mantlet.network.ops.base import (
    Box,
    F,
    Monotone,
    Op,
    Shape,
    centre_and_radius,
    op,
    require,
    torch,
)

if TYPE_CHECKING:
    from torch import Tensor


class _Broadcasting(Op):
    """Two inputs of one rank; an axis of size 1 stretches."""

    def output_shape(self, *shapes: Shape) -> Shape:
        first, second = shapes
        require(len(first) == len(second), f"shapes {first} and {second} differ in rank")
        return np.broadcast_shapes(first, second)

    def emit(self, g: Any, a: str, b: str) -> str:
        return g.node(type(self).__name__, a, b)


def _product_bound(a: Box, b: Box) -> Box:
    corners = torch.stack([left * right for left in a for right in b])
    return corners.amin(0), corners.amax(0)


@op
class Add(_Broadcasting, Monotone):
    def run(self, w: Any, a: Tensor, b: Tensor) -> Tensor:
        return a + b


@op
class Mul(_Broadcasting):
    def run(self, w: Any, a: Tensor, b: Tensor) -> Tensor:
        return a * b

    def bound(self, w: Any, a: Box, b: Box) -> Box:
        return _product_bound(a, b)


@op
class MatMul(_Broadcasting):
    def output_shape(self, *shapes: Shape) -> Shape:
        a, b = shapes
        require(a[-1] == b[-2], f"shapes {a} and {b} cannot be multiplied")
        return (*super().output_shape(a[:-2], b[:-2]), a[-2], b[-1])

    def run(self, w: Any, a: Tensor, b: Tensor) -> Tensor:
        return a @ b

    def bound(self, w: Any, a: Box, b: Box) -> Box:
        (a_centre, a_radius), (b_centre, b_radius) = centre_and_radius(a), centre_and_radius(b)
        centre = a_centre @ b_centre
        radius = a_centre.abs() @ b_radius + a_radius @ (b_centre.abs() + b_radius)
        return centre - radius, centre + radius


@op
class Softmax(Op):
    """Over the last axis."""

    def run(self, w: Any, x: Tensor) -> Tensor:
        return x.softmax(-1)

    def emit(self, g: Any, x: str) -> str:
        return g.node("Softmax", x, axis=-1)

    def bound(self, w: Any, x: Box) -> Box:
        low, high = x
        return (low - _others(high)).sigmoid(), (high - _others(low)).sigmoid()


@op
class LogSoftmax(Op):
    """Over the last axis."""

    def run(self, w: Any, x: Tensor) -> Tensor:
        return x.log_softmax(-1)

    def emit(self, g: Any, x: str) -> str:
        return g.node("LogSoftmax", x, axis=-1)

    def bound(self, w: Any, x: Box) -> Box:
        low, high = x
        return F.logsigmoid(low - _others(high)), F.logsigmoid(high - _others(low))


def _others(x: Tensor) -> Tensor:
    """For each value, the log of the summed exponentials of the rest of its row."""
    nothing = torch.full_like(x[..., :1], torch.finfo(x.dtype).min)
    before = torch.cat([nothing, x[..., :-1]], -1).logcumsumexp(-1)
    after = torch.cat([nothing, x.flip(-1)[..., :-1]], -1).logcumsumexp(-1).flip(-1)
    return before.logaddexp(after)


@op
class LayerNorm(Op):
    """Brings each row to mean 0 and variance 1, then scales and shifts it."""

    scale: NDArray  # one value for each place in a row
    shift: NDArray
    epsilon: float
    learned = True

    def run(self, w: Any, x: Tensor) -> Tensor:
        return F.layer_norm(x, x.shape[-1:], w.scale, w.shift, self.epsilon)

    def emit(self, g: Any, x: str) -> str:
        return g.node("LayerNormalization", x, self.scale, self.shift, epsilon=self.epsilon)

    def bound(self, w: Any, x: Box) -> Box:
        size = x[0].shape[-1]
        centre, radius = centre_and_radius(x)
        centre = centre - centre.mean(-1, True)
        radius = radius * (1 - 2 / size) + radius.mean(-1, True)
        sizes = (centre.abs() + radius, (centre.abs() - radius).relu())
        gain = [(end.square().mean(-1, True) + self.epsilon).rsqrt() for end in sizes]
        low, high = _product_bound((centre - radius, centre + radius), (gain[0], gain[1]))
        limit = math.sqrt(size - 1)  # no standardised value lies further out
        ends = [end.clamp(-limit, limit) * w.scale + w.shift for end in (low, high)]
        return torch.minimum(*ends), torch.maximum(*ends)
