"""Polynomials that stand in for smooth activations, which shares cannot compute directly.

The input is clamped to an interval first: outside it a polynomial diverges.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Literal

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial
from numpy.typing import NDArray

from mantlet.errors import InputError

METHODS = ("chebyshev", "taylor")
DEGREES = (1, 3, 5, 7, 9, 13)


@dataclass(frozen=True)
class Curve:
    """A smooth activation: flat far to the left, and a line of slope `slope` far to the right."""

    function: Callable[[NDArray], NDArray]
    parity: Literal["odd", "even", "none"]
    """Of what is left after the constant and linear terms. With "none", `function` holds only
    below zero, and the line starts there."""
    slope: float = 0.0

    def __call__(self, x: NDArray) -> NDArray:
        if self.parity == "none":
            return self.function(np.minimum(x, 0)) + self.slope * np.maximum(x, 0)
        return self.function(x)


def _gelu(x: NDArray) -> NDArray:
    from scipy.special import ndtr

    return x * ndtr(x)


SIGMOID = Curve(lambda x: 0.5 + 0.5 * np.tanh(x / 2), "odd")
TANH = Curve(np.tanh, "odd")
SILU = Curve(lambda x: x * SIGMOID.function(x), "even", slope=1.0)
GELU = Curve(_gelu, "even", slope=1.0)
GELU_TANH = Curve(
    lambda x: 0.5 * x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))), "even", slope=1.0
)


@cache
def elu(alpha: float) -> Curve:
    return Curve(lambda x: alpha * np.expm1(x), "none", slope=1.0)


@dataclass(frozen=True)
class Fit:
    """polynomial(clamp(x, low, high)) + slope * relu(x - high)."""

    polynomial: Polynomial
    low: float
    high: float
    slope: float

    def __call__(self, x: NDArray) -> NDArray:
        tail = self.slope * np.maximum(x - self.high, 0)
        return self.polynomial(np.clip(x, self.low, self.high)) + tail


@dataclass(frozen=True)
class Approximation:
    method: str
    degree: int

    @classmethod
    def parse(cls, text: str) -> "Approximation":
        known = {str(one): one for one in (cls(m, d) for m in METHODS for d in DEGREES)}
        if text not in known:
            raise InputError(f"unknown approximation {text!r}; choose from {', '.join(known)}")
        return known[text]

    def __str__(self) -> str:
        return f"{self.method}-{self.degree}"

    def fit(self, curve: Curve, clamp: float | None = None) -> Fit:
        """With the clamp at ±`clamp`, or else where the largest error anywhere is least."""
        return _best_fit(self, curve) if clamp is None else self._fit_within(curve, clamp)

    def _fit_within(self, curve: Curve, clamp: float) -> Fit:
        low, high = -clamp, 0.0 if curve.parity == "none" else clamp
        # An even curve has no use for the odd degree; the next one up costs the same on shares.
        degree = self.degree + (curve.parity == "even")
        if self.method == "taylor":
            polynomial = _taylor(curve, degree)
        else:
            series = Chebyshev.interpolate(curve.function, 64, (low, high))
            polynomial = series.cutdeg(degree).convert(kind=Polynomial)
        return Fit(polynomial, low, high, curve.slope)


LADDER = tuple(Approximation("chebyshev", degree) for degree in DEGREES)
"""What the compiler tries, cheapest first."""


@cache
def _best_fit(approximation: Approximation, curve: Curve) -> Fit:
    x = np.linspace(-16, 16, 2049)
    fits = (approximation._fit_within(curve, clamp) for clamp in np.arange(0.5, 10, 0.125).tolist())
    return min(fits, key=lambda fit: np.abs(fit(x) - curve(x)).max())


@cache
def _taylor(curve: Curve, degree: int) -> Polynomial:
    """At zero, by Cauchy's integral over the unit circle, inside which each curve is analytic."""
    circle = np.exp(2j * np.pi * np.arange(256) / 256)
    return Polynomial(np.fft.fft(curve.function(circle)).real[: degree + 1] / len(circle))
