"""`--bounds` and `--eps`: where inputs lie, and how far an attacker may move them."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from mantlet.data.dataset import Domain
from mantlet.errors import InputError

Bounds = str | Sequence[float] | None

_LARGEST = float(np.finfo(np.float32).max) / 2


def parse_bounds(bounds: Bounds) -> tuple[float, float] | Literal["data"] | None:
    if bounds is None:
        return None
    if isinstance(bounds, str) and bounds.strip().lower() == "data":
        return "data"
    try:
        low, high = map(float, bounds.split(",") if isinstance(bounds, str) else bounds)
    except (TypeError, ValueError):
        raise InputError(f"--bounds must be LOW,HIGH or data, and is {bounds!r}") from None
    if not -_LARGEST < low < high < _LARGEST or np.float32(low) == np.float32(high):
        raise InputError(f"--bounds needs finite numbers with LOW below HIGH, and is {bounds!r}")
    return low, high


def fixed_domain(shape: tuple[int, ...], low: float, high: float) -> Domain:
    lows, highs, ones = (np.full(shape, value, np.float32) for value in (low, high, 1))
    return Domain(lows, highs, ones, is_image=False)


def measured_domain(x: NDArray[np.float32]) -> Domain:
    low, high = x.min(0), x.max(0)
    if not (high > low).any():
        raise InputError("--bounds data found no range: all the training samples are equal")
    return Domain(low, high, high - low, is_image=False)


def parse_eps(eps: float | str, domain: Domain, norm: str = "linf") -> float:
    """Reads `0.3` or `"8/255"`, and refuses a radius within which any input becomes any other."""
    if norm not in ("linf", "l2"):
        raise InputError(f"--norm must be linf or l2, and is {norm!r}")
    try:
        above, slash, below = str(eps).partition("/")
        value = float(above) / (float(below) if slash else 1)
    except (ValueError, ZeroDivisionError):
        raise InputError(
            f"--eps must be a number such as 0.3 or a fraction such as 8/255, and is {eps!r}"
        ) from None
    if not math.isfinite(value) or value < 0:
        raise InputError(f"--eps must be finite and not negative, and is {eps}")
    moves = domain.eps_unit > 0
    spans = (domain.high - domain.low)[moves].astype(np.float64) / domain.eps_unit[moves]
    widest = float(spans.max() if norm == "linf" else np.linalg.norm(spans))
    if value < widest:
        return value
    if domain.is_image:
        hint = f"; did you mean {value:g}/255?" if value / 255 < widest else ""
        raise InputError(f"--eps {eps} can turn any image into any other: pixels are 0 to 1{hint}")
    relative = (domain.eps_unit != 1).any()
    units = "a fraction of each feature's range" if relative else "in the data's units"
    raise InputError(
        f"--eps {eps} can turn any input into any other: it is {units}, and must be under "
        f"{widest:g}"
    )
