"""Lines above and below each activation function, over an interval of its input."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from mantlet.evaluation.intervals import FEW_ROUNDINGS, magnitude
from mantlet.network import ops

_CURVATURE = {ops.Silu: 0.5, ops.Gelu: 0.8}  # the greatest |f''|


class Line(NamedTuple):
    """The output strays from its clean value by `slope * (the input's change)`, and by at most
    `gap` more: upwards for an upper line, downwards for a lower."""

    slope: Tensor
    gap: Tensor


def relax(op: ops.Op, clean: Tensor, box: ops.Box, noise: Tensor | None) -> tuple[Line, Line]:
    """The lower and the upper line. Any slope is sound, since the gap is computed for it."""
    low, high = box

    def f(x: Tensor) -> Tensor:
        return op.run(None, x)

    at_clean, width = f(clean), high - low
    chord = ((f(high) - f(low)) / width).nan_to_num_(0, 0, 0)
    extra = width.square() * (_CURVATURE[type(op)] / 8) if type(op) in _CURVATURE else 0.0
    if isinstance(op, ops.Quantize):
        extra, op = op.scale, ops.Clip(op.low * op.scale, op.high * op.scale)
        at_clean = f(clean)
    rounding, extra = FEW_ROUNDINGS * magnitude(box), extra + (0 if noise is None else 2 * noise)

    def lines(slope: Tensor) -> tuple[Line, Line]:
        extremes = [low, high, *(x.clamp(low, high) for x in _turning_points(op, slope))]
        strays = torch.stack([f(x) - at_clean - slope * (x - clean) for x in extremes])
        slack = rounding * (1 + slope.abs()) + extra
        return Line(slope, slack - strays.amin(0)), Line(slope, slack + strays.amax(0))

    lower, upper = lines(chord)
    if type(op) not in _CURVATURE:  # their gap holds for the chord alone
        middle = (low + high) / 2
        below, above = lines(_derivative(f, middle))
        # Of two lines, the one nearer the function at the middle leaves the smaller area.
        lower, upper = _nearer(lower, below, clean - middle), _nearer(upper, above, middle - clean)
    return lower, upper


def can_relax(op: ops.Op) -> bool:
    kinked = ops.Relu | ops.LeakyRelu | ops.Clip | ops.Quantize
    return isinstance(op, kinked | ops.Sigmoid | ops.Tanh | ops.Elu) or type(op) in _CURVATURE


def _turning_points(op: ops.Op, slope: Tensor) -> list[Tensor]:
    """Where f(x) - slope * x may have an extreme, the interval's ends apart."""
    zero = torch.zeros_like(slope)
    match op:
        case ops.Relu() | ops.LeakyRelu():
            return [zero]
        case ops.Clip():
            return [zero + op.low, zero + op.high]
        case ops.Sigmoid() | ops.Tanh():
            # tanh'(x) = 1 / cosh(x)^2, and the sigmoid is tanh at half the scale on both axes.
            scale = 2 if isinstance(op, ops.Sigmoid) else 1
            x = scale * (slope * scale**2).clamp(0, 1).rsqrt().acosh()
            return [-x, x]
        case ops.Elu():
            return [zero, (slope.clamp(min=0) / op.alpha).log().nan_to_num(0).clamp(max=0)]
    return []


def _derivative(f: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        return torch.autograd.grad(f(x).sum(), x)[0]


def _nearer(first: Line, second: Line, change: Tensor) -> Line:
    wins = first.gap + first.slope * change <= second.gap + second.slope * change
    return Line(first.slope.where(wins, second.slope), first.gap.where(wins, second.gap))
