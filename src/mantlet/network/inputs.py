"""From a sample as mantlet holds it to the tensor that a foreign model takes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mantlet.data.dataset import Domain
from mantlet.errors import InputError
from mantlet.network import limits
from mantlet.network.ops import Affine, Shape, show_shape
from mantlet.network.readers.value import squeezed
from mantlet.network.runner import same_order
from mantlet.progress import log

Numbers = float | Sequence[float] | NDArray | None
_COLOURS = (1, 3)


@dataclass(frozen=True)
class Preprocessing:
    """(x * scale - mean) / std, with one mean and std, or one for each channel."""

    scale: tuple[float, ...] = (1.0,)
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)

    @classmethod
    def of(
        cls, scale: Numbers = None, mean: Numbers = None, std: Numbers = None
    ) -> "Preprocessing":
        return cls(_numbers("scale", scale, 1), _numbers("mean", mean, 0), _numbers("std", std, 1))

    @property
    def changes_nothing(self) -> bool:
        return set(self.scale + self.std) == {1} and set(self.mean) == {0}

    def affine(self, shape: Shape) -> Affine:
        scale, mean, std = (_spread(name, values, shape) for name, values in vars(self).items())
        return Affine(np.asarray(scale / std), np.asarray(-mean / std + 0.0))

    def __str__(self) -> str:
        listed = {name: ",".join(f"{v:.6g}" for v in values) for name, values in vars(self).items()}
        return " ".join(f"--{name} {values}" for name, values in listed.items())


def _numbers(name: str, given: Numbers, default: float) -> tuple[float, ...]:
    try:
        values = np.asarray(default if given is None else given, np.float64).ravel()
    except (TypeError, ValueError):
        raise InputError(f"{name} must be a number, or one for each channel: {given!r}") from None
    if not values.size or not np.isfinite(values).all() or (default and np.any(values <= 0)):
        kind = "positive" if default else "finite"
        raise InputError(f"{name} must be {kind}, not {values.tolist()}")
    return tuple(values.tolist())


def _spread(name: str, values: tuple[float, ...], shape: Shape) -> NDArray:
    if len(values) == 1:
        return np.array(values[0])
    if len(values) == shape[0]:
        return np.reshape(values, (-1,) + (1,) * (len(shape) - 1))
    if len(values) == shape[-1] and len(shape) == 2:
        return np.array(values)
    raise InputError(
        f"{name} has {len(values)} values, but a sample has shape {show_shape(shape)}: "
        f"give one value, or one for each of its {shape[0]} channels"
    )


@dataclass(frozen=True)
class Layout:
    ours: Shape
    """Of a sample in a Dataset: channels first, for images."""
    theirs: Shape
    channels_last: bool = False
    grey_as_colour: bool = False

    @property
    def seen(self) -> Shape:
        """What preprocessing applies to."""
        return (3, *self.ours[1:]) if self.grey_as_colour else self.ours

    def feed(self, x: Any) -> Any:
        """A batch (an array or a traced value), rearranged for the model."""
        if self.grey_as_colour and x.shape[1] == 1:
            x = x.take([0, 0, 0], 1)
        x = x.transpose((0, 2, 3, 1)) if self.channels_last else x
        return x.reshape((x.shape[0], *self.theirs))


def find_layout(
    theirs: tuple[int | None, ...], prefers_last: bool, domain: Domain | None
) -> Layout:
    """`prefers_last` is the graph's hint, which counts only where shapes leave the matter open."""
    if domain is None:
        return _own_layout(theirs, prefers_last)
    ours = domain.low.shape
    orders = [False]
    if len(ours) == 3 and (domain.is_image or ours[0] == 1):
        orders = [True, False] if prefers_last else [False, True]
    for last in orders:
        given = (*ours[1:], ours[0]) if last else ours
        if filled := _filled(theirs, given):
            if domain.is_image and ours[0] > 1 and len(squeezed(filled)) == 1 < len(squeezed(ours)):
                order = "height, width, channel" if last else "channel, height, width"
                log.info("The model takes flat rows: images are flattened in %s order.", order)
            return Layout(ours, filled, last)
    if domain.is_image and len(ours) == len(theirs) == 3 and ours[0] == 1:
        for last in orders:
            if filled := _filled(theirs, (*ours[1:], 3) if last else (3, *ours[1:])):
                log.info("The model takes colour: each grey image goes to all three channels.")
                return Layout(ours, filled, last, grey_as_colour=True)
    raise misfit(theirs, ours)


def misfit(theirs: tuple[int | None, ...], ours: Shape) -> InputError:
    return InputError(
        f"the model takes samples of shape {show_shape(theirs)}, "
        f"but the data's have shape {show_shape(ours)}"
    )


def _filled(theirs: tuple[int | None, ...], given: Shape) -> Shape | None:
    """The model's shape with its free sizes filled in, if `given` fits it."""
    known = math.prod(size for size in theirs if size)
    if theirs.count(None) == 1:
        theirs = tuple(size or max(math.prod(given) // known, 1) for size in theirs)
    elif None in theirs:
        padded = ((1,) * len(theirs) + (given if len(given) <= len(theirs) else squeezed(given)))[
            -len(theirs) :
        ]
        theirs = tuple(size or other for size, other in zip(theirs, padded, strict=True))
    filled = tuple(size or 0 for size in theirs)
    return filled if same_order(given, filled) else None


def _own_layout(theirs: tuple[int | None, ...], prefers_last: bool) -> Layout:
    shape = tuple(size for size in theirs if size)
    if len(shape) < len(theirs):
        raise FreeShapeError(
            f"the model takes samples of any size ({show_shape(theirs)}): give data, to fix it"
        )
    limits.check_values(shape)
    if len(shape) == 3:
        first, last = shape[0] in _COLOURS, shape[2] in _COLOURS
        if prefers_last if first == last else last:
            return Layout((shape[2], *shape[:2]), shape, channels_last=True)
    return Layout(shape, shape)


class FreeShapeError(InputError):
    """The model leaves the size of its input open, and no data was given."""
