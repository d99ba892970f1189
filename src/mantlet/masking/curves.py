"""Writes the steps of a smooth activation: a clamp, Horner's rule and a straight tail."""

import math

from numpy.polynomial import Polynomial
from numpy.typing import NDArray

from mantlet.masking.approximations import Approximation, Curve
from mantlet.masking.fixed_point import ACTIVATION_BITS, HEADROOM, FixedPoint
from mantlet.masking.values import Pending, Span, Stored, Value

# Signed widths. Their product stays under 2^30.
_VARIABLE_BITS = 14
_HORNER_BITS = 17


def approximate(
    fixed: FixedPoint, x: Value, seen: Span, curve: Curve, approximation: Approximation
) -> Value:
    """`seen` holds the extremes of x on the calibration data."""
    fit = approximation.fit(curve)
    middle, half = (fit.high + fit.low) / 2, (fit.high - fit.low) / 2
    coefficients = fit.polynomial(Polynomial([middle, half])).coef
    bits = ACTIVATION_BITS if len(coefficients) == 2 else _VARIABLE_BITS
    levels = 2 ** (bits - 1)
    step = half / levels
    total = fixed.accumulate(fixed.plain_sum(x).affine(1, -middle), step, levels)
    t = Stored.whole(fixed.cut(total, step, -levels, bits), x.shape, 1 / levels)
    parts = _polynomial(fixed, t, coefficients, curve.parity)
    if curve.slope:
        longest = min(max(HEADROOM * seen[1] - fit.high, half), 2**30 * total.unit)
        tail_step = total.unit * 2 ** math.ceil(math.log2(longest / 2**bits / total.unit))
        tail = fixed.cut(total, tail_step, 0, bits, origin=half)
        parts.append(Stored.whole(tail, x.shape, curve.slope * tail_step))
    if len(parts) == 1:
        return parts[0]
    return Pending(x.shape, tuple(term for part in parts for term in fixed.pending(part).terms))


def _polynomial(fixed: FixedPoint, t: Stored, coefficients: NDArray, parity: str) -> list[Stored]:
    """Parts that add up to the polynomial of t, which lies in [-1, 1]."""
    if parity == "none" or len(coefficients) == 2:
        return [_horner(fixed, t, coefficients)]
    # Half the products: a polynomial of 2t² - 1, which fills [-1, 1] and keeps coefficients small.
    square = fixed.product(t, t, (_VARIABLE_BITS, _VARIABLE_BITS)).affine(2, -1)
    of_square = Polynomial(coefficients[parity == "odd" :: 2])(Polynomial([0.5, 0.5]))
    rest = _horner(fixed, fixed.without_offset(square, _VARIABLE_BITS), of_square.coef)
    if parity == "even":
        return [rest, t.affine(coefficients[1], 0)]
    return [fixed.product(rest, t, (_HORNER_BITS, _VARIABLE_BITS)).affine(1, coefficients[0])]


def _horner(fixed: FixedPoint, x: Stored, coefficients: NDArray) -> Stored:
    result = x.affine(coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        result = fixed.product(result, x, (_HORNER_BITS, _VARIABLE_BITS)).affine(1, coefficient)
    return result
