"""Step functions. Their gradients pass straight through, or attacks would see none."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from mantlet.network.ops.activations import Elementwise
from mantlet.network.ops.base import Box, F, Monotone, Op, op, torch

if TYPE_CHECKING:
    from torch import Tensor

_FLOAT, _DOUBLE = 1, 11  # ONNX's type codes
_TIES_UP = 2.0**-44
_TINY = 1e-18  # a step for a sample of zeros; its square is still a float32


def _straight_through(x: Tensor, stepped: Tensor) -> Tensor:
    return stepped.detach() + (x - x.detach())


@dataclass(frozen=True, eq=False)
class Accumulator:
    """How an integer runtime turns a layer's whole-number sums into steps, to the last bit.

    One step that differs changes every later layer, and with them about 3% of an int8 ResNet's
    labels. So the sum is recovered as round(x / unit), and the steps are round(sum * gain).
    The arrays are float64, and broadcast to a sample.
    """

    unit: NDArray
    gain: NDArray
    nudge: NDArray | None = None
    """Fixed-point rounding (TFLite's) is float64 rounding with this added away from `pivot`.
    Without it, the product is taken in float32 (as in onnxruntime)."""
    pivot: int = 0

    def steps(self, x: Tensor) -> Tensor:
        def tensor(array: NDArray, dtype: Any) -> Tensor:
            return torch.tensor(array, dtype=dtype, device=x.device)

        sums = (x / tensor(self.unit, x.dtype)).round_()
        if self.nudge is None:
            return sums.float().mul_(tensor(self.gain, torch.float32)).round_()
        steps = sums.double().mul_(tensor(self.gain, torch.float64))
        side = (steps - self.pivot if self.pivot else steps).sign()
        return steps.addcmul_(side, tensor(self.nudge, torch.float64)).add_(_TIES_UP).round_()

    def emit(self, g: Any, x: str) -> str:
        sums = g.node("Round", g.node("Div", x, self.unit))
        if self.nudge is None:
            return g.node("Round", g.node("Mul", sums, self.gain))
        steps = g.node("Mul", g.node("Cast", sums, to=_DOUBLE), g.doubles(self.gain))
        side = g.node("Sign", g.node("Sub", steps, g.doubles(self.pivot)))
        push = g.node("Add", g.node("Mul", side, g.doubles(self.nudge)), g.doubles(_TIES_UP))
        return g.node("Cast", g.node("Round", g.node("Add", steps, push)), to=_FLOAT)


@op
class Quantize(Elementwise, Monotone):
    """scale * clip(round(x / scale), low, high); the zero point is folded into the limits."""

    scale: float
    low: int
    high: int
    exact: Accumulator | None = None
    """Settles the values that lie within `slack` of half a step; may differ between channels."""

    @property
    def slack(self) -> float:
        """The result is that of plain rounding for some input no further than this from x."""
        if self.exact is None:
            return 0.0
        unit, gain, nudge = self.exact.unit, self.exact.gain, self.exact.nudge
        drift = (abs(gain * self.scale / unit - 1) + 2**-22) * (max(-self.low, self.high) + 1)
        return float(np.max(unit / 2 + self.scale * (drift + (0 if nudge is None else nudge))))

    def run(self, w: Any, x: Tensor) -> Tensor:
        # The margin rounds away, and keeps the gradient of a value that lies on a limit.
        steps = F.hardtanh(x / self.scale, self.low - 0.25, self.high + 0.25)
        if self.exact is None or x.dtype.itemsize < 4:  # 16 bits cannot hold a sum
            steps.detach().round_()
        else:
            steps.detach().copy_(self.exact.steps(x.detach())).clamp_(self.low, self.high)
        return steps * self.scale

    def emit(self, g: Any, x: str) -> str:
        # Not QuantizeLinear: onnxruntime would take that as leave to requantise the weights.
        if self.exact is None:
            steps = g.node("Round", g.node("Div", x, self.scale))
        else:
            steps = self.exact.emit(g, x)
        return g.node("Mul", g.node("Clip", steps, self.low, self.high), self.scale)


@op
class DynamicQuantize(Op):
    """Rounds to 8-bit levels that span zero and the sample's own values."""

    symmetric: bool = False

    def run(self, w: Any, x: Tensor) -> Tensor:
        low, scale = self._levels(x.detach(), x.detach())
        lowest = (low / scale).round()
        return _straight_through(x, (x / scale).round().clamp(lowest, lowest + 255) * scale)

    def emit(self, g: Any, x: str) -> str:
        axes = list(range(1, len(g.shape(x)) + 1))
        low = g.node("Min", g.node("ReduceMin", x, axes=axes), 0.0)
        high = g.node("Max", g.node("ReduceMax", x, axes=axes), 0.0)
        if self.symmetric:
            high = g.node("Max", high, g.node("Neg", low))
            low = g.node("Neg", high)
        span = g.node("Sub", high, low)
        scale = g.node("Max", g.node("Div", span, 255.0 - self.symmetric), _TINY)
        highest = g.node("Add", g.node("Round", g.node("Div", low, scale)), 255.0)
        return g.node(
            "Mul", g.node("Min", g.node("Round", g.node("Div", x, scale)), highest), scale
        )

    def bound(self, w: Any, x: Box) -> Box:
        half_step = self._levels(*x)[1] / 2
        return x[0] - half_step, x[1] + half_step

    def _levels(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        """The lowest value to be covered, and the step."""
        axes = tuple(range(1, low.dim()))
        low, high = low.amin(axes, True).clamp(max=0), high.amax(axes, True).clamp(min=0)
        if self.symmetric:
            low, high = low.minimum(-high), high.maximum(-low)
        return low, ((high - low) / (255 - self.symmetric)).clamp(min=_TINY)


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
        return g.node("Cast", g.node("Greater", x, 0.0), to=_FLOAT)
