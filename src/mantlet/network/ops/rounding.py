"""Step functions. Their gradients pass straight through, or attacks would see none."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from mantlet.network.ops.activations import Elementwise
from mantlet.network.ops.base import Box, F, Monotone, Op, op

if TYPE_CHECKING:
    from torch import Tensor


def _straight_through(x: Tensor, stepped: Tensor) -> Tensor:
    return stepped.detach() + (x - x.detach())


@op
class Quantize(Elementwise, Monotone):
    """scale * clip(round(x / scale), low, high); the zero point is folded into the limits."""

    scale: float
    low: int
    high: int

    def run(self, w: Any, x: Tensor) -> Tensor:
        # The slack rounds away, and keeps the gradient of a value that lies on a limit.
        steps = F.hardtanh(x / self.scale, self.low - 0.25, self.high + 0.25)
        steps.detach().round_()
        return steps * self.scale

    def emit(self, g: Any, x: str) -> str:
        # Not QuantizeLinear: onnxruntime would take that as leave to requantise the weights.
        steps = g.node("Round", g.node("Div", x, self.scale))
        return g.node("Mul", g.node("Clip", steps, self.low, self.high), self.scale)


@op
class DynamicQuantize(Op):
    """Rounds to 256 levels that span zero and the sample's own values."""

    def run(self, w: Any, x: Tensor) -> Tensor:
        low, high = self._span(x.detach(), x.detach())
        scale = ((high - low) / 255).clamp(min=1e-30)
        lowest = (low / scale).round()
        return _straight_through(x, (x / scale).round().clamp(lowest, lowest + 255) * scale)

    def emit(self, g: Any, x: str) -> str:
        axes = list(range(1, len(g.shape(x)) + 1))
        low = g.node("Min", g.node("ReduceMin", x, axes=axes), 0.0)
        high = g.node("Max", g.node("ReduceMax", x, axes=axes), 0.0)
        scale = g.node("Max", g.node("Div", g.node("Sub", high, low), 255.0), 1e-30)
        highest = g.node("Add", g.node("Round", g.node("Div", low, scale)), 255.0)
        steps = g.node("Min", g.node("Round", g.node("Div", x, scale)), highest)
        return g.node("Mul", steps, scale)

    def bound(self, w: Any, x: Box) -> Box:
        low, high = self._span(*x)
        half_step = (high - low) / 510
        return x[0] - half_step, x[1] + half_step

    @staticmethod
    def _span(low: Tensor, high: Tensor) -> Box:
        axes = tuple(range(1, low.dim()))
        return low.amin(axes, True).clamp(max=0), high.amax(axes, True).clamp(min=0)


@op
class Floor(Elementwise, Monotone):
    def run(self, w: Any, x: Tensor) -> Tensor:
        return _straight_through(x, x.floor())

    def emit(self, g: Any, x: str) -> str:
        return g.node("Floor", x)


@op
class Sign(Elementwise, Monotone):
    def run(self, w: Any, x: Tensor) -> Tensor:
        return _straight_through(x, x.sign())

    def emit(self, g: Any, x: str) -> str:
        return g.node("Sign", x)


@op
class Step(Elementwise, Monotone):
    """1 above zero, else 0: what a comparison becomes."""

    def run(self, w: Any, x: Tensor) -> Tensor:
        return _straight_through(x, (x > 0).to(x.dtype))

    def emit(self, g: Any, x: str) -> str:
        return g.node("Cast", g.node("Greater", x, 0.0), to=1)
