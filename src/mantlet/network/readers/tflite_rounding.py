"""How TFLite's reference kernels round a quantised layer's sums."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from mantlet.network.ops import Accumulator, DynamicQuantize
from mantlet.network.readers.value import Value

_WEIGHTED = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")
_FINE = 2.0**-14  # of a step: below any gap between averages, above float32's error


def input_rounding(kind: str, options: Any, codings: list[Any]) -> DynamicQuantize | None:
    """Under dynamic-range quantisation, a layer with int8 weights rounds its float input itself."""
    if kind not in (*_WEIGHTED, "BATCH_MATMUL") or codings[0] is not None or codings[1] is None:
        return None
    if kind == "CONV_2D":
        return DynamicQuantize(symmetric=codings[1][0].size == 1)
    return DynamicQuantize(symmetric=not getattr(options, "asymmetricQuantizeInputs", True))


def accumulator(
    kind: str, options: Any, inputs: list[Any], result: Any, codings: list[Any]
) -> Accumulator | None:
    """`codings` holds the (scale, zero point) of the first two inputs, then of the output."""
    given, output = codings[0], codings[-1]
    if given is None or output is None or not isinstance(result, Value):
        return None
    if kind in (*_WEIGHTED, "MUL") and codings[1]:
        unit = given[0] * np.maximum(codings[1][0].ravel(), 1e-20)
        if kind == "FULLY_CONNECTED":  # rounded once, with halves away from zero
            return Accumulator(unit, unit / output[0], np.array(2.0**-40))
        return _fixed_point(unit, *_multiplier(unit / output[0]))
    if kind == "MEAN":
        count = inputs[0].size // result.size
        mantissa, shift = _multiplier(given[0] / output[0])
        spare = min(count.bit_length() - 1, 31 + int(shift))
        return _fixed_point(given[0] / count, mantissa * 2.0**spare // count, shift - spare)
    if kind == "AVERAGE_POOL_2D":
        # Halves go away from the stored zero, not from the zero point.
        step = np.asarray(output[0] * _FINE)
        return Accumulator(step, np.array(_FINE), np.array(4 * _FINE), -int(output[1]))
    return None


def _multiplier(real: NDArray) -> tuple[NDArray, NDArray]:
    """real = mantissa * 2 ** (shift - 31), with a whole mantissa of 31 bits."""
    fraction, shift = np.frexp(real)
    return np.floor(fraction * 2.0**31 + 0.5), shift


def _fixed_point(unit: NDArray, mantissa: NDArray, shift: NDArray) -> Accumulator:
    """The product is rounded, then shifted right and rounded again, which moves the boundaries."""
    nudge = np.where(shift < 0, 2.0 ** (shift - 1.0), 0.0)
    return Accumulator(np.asarray(unit), np.asarray(mantissa * 2.0 ** (shift - 31.0)), nudge)
