"""Images in any usual layout and scale become NCHW in [0, 1]."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mantlet.data.samples import Samples
from mantlet.errors import InputError
from mantlet.progress import log

_NOT_IMAGES = "For sensor or feature data, give --bounds LOW,HIGH or --bounds data."
_ROUNDING = 1e-5
_UNDOING = 1e-3
_DARKEST_WHITE = 32
_SMALLEST_SIDE = 8


def image_shape(samples: Samples) -> tuple[int, ...]:
    """One sample's channels, height and width."""
    shape = samples.shape[1:]
    if len(shape) > 3:
        raise InputError(
            f"{samples.origin} has samples of shape {shape}, which are not images. {_NOT_IMAGES}"
        )
    if len(shape) == 3:
        return (shape[2], *shape[:2]) if _channels_last(samples) else shape
    if len(shape) == 2:
        return (1, *shape)
    size = math.prod(shape)
    for channels in (1, 3):
        side = math.isqrt(size // channels)
        if channels * side * side == size and side >= _SMALLEST_SIDE:
            return (channels, side, side)
    return (1, 1, size)


def as_channels_first(values: NDArray, samples: Samples) -> NDArray:
    """A view of all the stored values."""
    channels, height, width = image_shape(samples)
    if values.ndim == 4:
        last = _channels_last(samples)
    elif last := channels == 3 and _colours_alternate(values, width):
        log.info("%s: each row is read as red, green and blue, pixel by pixel.", samples.origin)
    if last:
        return values.reshape(-1, height, width, channels).transpose(0, 3, 1, 2)
    return values.reshape(-1, channels, height, width)


def white_level(values: NDArray, origin: str) -> int:
    """1 or 255, judged on all the values, so that `--limit` cannot change it."""
    low, high = float(values.min()), float(values.max())
    if low >= -_ROUNDING and high <= 1 + _ROUNDING:
        return 1
    if low < 0 or high > 255:
        raise InputError(
            f"{origin} has values from {low:g} to {high:g}, which cannot be pixels (0 to 1, or "
            f"bytes). {_NOT_IMAGES} For normalised images, give the --mean and --std that they "
            "were normalised with."
        )
    if values.dtype.kind == "f" and any((block != np.rint(block)).any() for block in _cut(values)):
        raise InputError(
            f"{origin} has fractional values from {low:g} to {high:g}, which cannot be pixels "
            f"(0 to 1, or whole numbers to 255). {_NOT_IMAGES} Divide images by their white level."
        )
    if high < _DARKEST_WHITE:
        if values.dtype != np.uint8:
            raise InputError(
                f"{origin} has values from {low:g} to {high:g}, which as pixels of 0 to 255 would "
                f"all be black. Give their range, as in --bounds 0,{high:g}, or --bounds data."
            )
        log.warning("%s: the brightest pixel is %g of 255. %s", origin, high, _NOT_IMAGES)
    return 255


def unnormalised(images: NDArray, scale: Any, mean: Any, std: Any) -> NDArray[np.float32] | None:
    """The pixels that give `images` as `(pixel * scale - mean) / std`, if there are such."""
    try:
        scale, mean, std = (np.reshape(np.float32(v), (-1, 1, 1)) for v in (scale, mean, std))
        with np.errstate(all="ignore"):
            x = np.multiply(images, std, out=np.empty(images.shape, np.float32))
            x += mean
            x /= scale
    except (TypeError, ValueError):
        return None
    if not (x.min() >= -_UNDOING and x.max() <= 1 + _UNDOING):
        return None
    if all(np.abs(part - np.rint(part * 255) / 255).max() < _ROUNDING for part in _cut(x)):
        np.divide(np.rint(np.multiply(x, 255, out=x), out=x), 255, out=x)  # the very bytes
    return x


def to_unit_range(values: NDArray, white: int) -> NDArray[np.float32]:
    x = values.astype(np.float32, order="C")
    return np.clip(x, 0, 1, out=x) if white == 1 else np.divide(x, white, out=x)


def _channels_last(samples: Samples) -> bool:
    if samples.channels_first:
        return False
    first, _, last = shape = samples.shape[1:]
    if first in (1, 3) and last in (1, 3) and (first, last) != (1, 1):
        raise InputError(
            f"{samples.origin} has samples of shape {shape}, whose channels could come first or "
            f"last. {_NOT_IMAGES}"
        )
    if first in (1, 3) or last in (1, 3):
        return first not in (1, 3)
    return last < first


def _colours_alternate(flat: NDArray, width: int) -> bool:
    """A pixel resembles the one below it, which lies three times as far on if colours alternate."""
    rows = flat[:256].astype(np.float32)
    near, far = (np.abs(rows[:, lag:] - rows[:, :-lag]).mean() for lag in (width, 3 * width))
    return bool(far < 0.9 * near)


def _cut(values: NDArray) -> Iterator[NDArray]:
    step = max(1, 2**18 // values[0].size)
    return (values[start : start + step] for start in range(0, len(values), step))
