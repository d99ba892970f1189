"""Elementwise functions."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from mantlet.network.ops.arithmetic import Add, Mul
from mantlet.network.ops.base import Box, F, Monotone, Op, Valley, op, torch
from mantlet.network.ops.linear import Affine

if TYPE_CHECKING:
    from torch import Tensor


class Elementwise(Op):
    """The same function of each value alone, so layout means nothing to it."""


class Standard(Elementwise, Monotone):
    """Rises, and has the same name in ONNX and, in lower case, in PyTorch. Import finds it."""

    def run(self, w: Any, x: Tensor) -> Tensor:
        return getattr(torch, type(self).__name__.lower())(x)

    def emit(self, g: Any, x: str) -> str:
        return g.node(type(self).__name__, x)


@op
class Relu(Standard):
    pass


@op
class Sigmoid(Standard):
    pass


@op
class Tanh(Standard):
    pass


@op
class Exp(Standard):
    pass


@op
class Log(Standard):
    pass


@op
class Erf(Standard):
    pass


@op
class Softplus(Standard):
    def run(self, w: Any, x: Tensor) -> Tensor:
        return F.softplus(x)


@op
class LeakyRelu(Elementwise, Valley):
    slope: float

    @property
    def bottom(self) -> float:
        return 0.0 if self.slope < 0 else -math.inf

    def run(self, w: Any, x: Tensor) -> Tensor:
        return F.leaky_relu(x, self.slope)

    def emit(self, g: Any, x: str) -> str:
        return g.node("LeakyRelu", x, alpha=float(self.slope))


@op
class PRelu(Op):
    slope: NDArray  # broadcasts to one sample's shape
    learned = True

    def run(self, w: Any, x: Tensor) -> Tensor:
        if w.slope.dim() == x.dim() - 1 and w.slope.numel() == len(w.slope):
            return F.prelu(x, w.slope.flatten())
        return torch.where(x > 0, x, x * w.slope)

    def emit(self, g: Any, x: str) -> str:
        return g.node("PRelu", x, self.slope)

    def bound(self, w: Any, x: Box) -> Box:
        ends = self.run(w, x[0]), self.run(w, x[1])
        at_kink = self.run(w, x[1].minimum(x[0].relu()))
        return torch.minimum(*ends).minimum(at_kink), torch.maximum(*ends).maximum(at_kink)

    def expand(self, builder: Any, x: str) -> str:
        zero = np.zeros((), np.float32)
        positive = builder.add(Affine(1 - self.slope, zero), builder.add(Relu(), x))
        return builder.add(Add(), positive, builder.add(Affine(self.slope, zero), x))


@op
class Clip(Elementwise, Monotone):
    low: float  # either may be infinite
    high: float

    def run(self, w: Any, x: Tensor) -> Tensor:
        # ReLU6 has a faster kernel. Other clips pass gradients at their limits, where pixels lie.
        return F.relu6(x) if (self.low, self.high) == (0, 6) else x.clamp(self.low, self.high)

    def emit(self, g: Any, x: str) -> str:
        return g.node("Clip", x, self.low, self.high)


@op
class Elu(Elementwise, Monotone):
    alpha: float = 1.0  # not negative

    def run(self, w: Any, x: Tensor) -> Tensor:
        return F.elu(x, self.alpha)

    def emit(self, g: Any, x: str) -> str:
        return g.node("Elu", x, alpha=float(self.alpha))


@op
class Silu(Elementwise, Valley):
    @property
    def bottom(self) -> float:
        return -1.2784645427610738

    def run(self, w: Any, x: Tensor) -> Tensor:
        return F.silu(x)

    def emit(self, g: Any, x: str) -> str:
        return g.node("Mul", x, g.node("Sigmoid", x))


@op
class Gelu(Elementwise, Valley):
    tanh_form: bool = False

    @property
    def bottom(self) -> float:
        return -0.7524614220710162 if self.tanh_form else -0.7517915246935645

    def run(self, w: Any, x: Tensor) -> Tensor:
        return F.gelu(x, approximate="tanh" if self.tanh_form else "none")

    def emit(self, g: Any, x: str) -> str:
        if self.tanh_form:
            cubic = g.node("Add", x, g.node("Mul", g.node("Pow", x, 3.0), 0.044715))
            gate = g.node("Tanh", g.node("Mul", cubic, math.sqrt(2 / math.pi)))
        else:
            gate = g.node("Erf", g.node("Div", x, math.sqrt(2)))
        return g.node("Mul", g.node("Mul", x, g.node("Add", gate, 1.0)), 0.5)


@op
class HardSwish(Elementwise, Valley):
    @property
    def bottom(self) -> float:
        return -1.5

    def run(self, w: Any, x: Tensor) -> Tensor:
        return F.hardswish(x)

    def emit(self, g: Any, x: str) -> str:
        return g.node("HardSwish", x)

    def expand(self, builder: Any, x: str) -> str:
        builder.add(Affine(np.array(1 / 6, np.float32), np.array(0.5, np.float32)), x)
        return builder.add(Mul(), x, builder.add(Clip(0.0, 1.0)))


@op
class Power(Elementwise):
    exponent: float

    def run(self, w: Any, x: Tensor) -> Tensor:
        return x.pow(self.exponent)

    def emit(self, g: Any, x: str) -> str:
        return g.node("Pow", x, self.exponent)

    def bound(self, w: Any, x: Box) -> Box:
        low, high = x
        if self.exponent % 1:  # defined on one side of zero only
            low, high = low.relu(), high.relu()
        ends = self.run(w, low), self.run(w, high)
        least, most = torch.minimum(*ends), torch.maximum(*ends)
        spans_zero = (low <= 0) & (high >= 0)
        if self.exponent > 0:
            return least.where(~spans_zero, least.clamp(max=0)), most
        return least.where(~spans_zero, -math.inf), most.where(~spans_zero, math.inf)

    def expand(self, builder: Any, x: str) -> str | None:
        return builder.add(Mul(), x, x) if self.exponent == 2 else None
