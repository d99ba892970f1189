"""What a float tensor is while it is being turned into integers."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mantlet.masking.program import Grid

Shape = tuple[int, ...]
Span = tuple[float, float]
EVERYTHING: Span = (-math.inf, math.inf)


def storage_order(shape: Shape) -> NDArray[np.intp]:
    """Where each element lies in its flat tensor. Maps are stored with channels last."""
    flat = np.arange(math.prod(shape))
    if len(shape) != 3:
        return flat.reshape(shape)
    channels, height, width = shape
    return flat.reshape(height, width, channels).transpose(2, 0, 1)


def is_uniform(array: NDArray) -> bool:
    return bool((array == array.flat[0]).all())


@dataclass(frozen=True)
class Stored:
    """scale * tensor[index] + offset. Moving and scaling values costs no step."""

    tensor: int
    index: NDArray[np.intp]
    scale: NDArray[np.float64]
    offset: NDArray[np.float64]

    @classmethod
    def whole(cls, tensor: int, shape: Shape, scale: ArrayLike, offset: ArrayLike = 0) -> Stored:
        scale, offset = (np.broadcast_to(np.asarray(a, float), shape) for a in (scale, offset))
        return cls(tensor, storage_order(shape), scale, offset)

    @property
    def shape(self) -> Shape:
        return self.index.shape

    @property
    def uniform(self) -> bool:
        return is_uniform(self.scale) and is_uniform(self.offset)

    @property
    def per_channel(self) -> bool:
        """Whether a map's scale and offset are the same at every pixel."""
        arrays = (self.scale, self.offset)
        return len(self.shape) == 3 and all((a == a[:, :1, :1]).all() for a in arrays)

    def moved(self, move: Callable[[NDArray], NDArray]) -> Stored:
        return Stored(self.tensor, move(self.index), move(self.scale), move(self.offset))

    def affine(self, scale: NDArray | float, shift: NDArray | float) -> Stored:
        return replace(self, scale=self.scale * scale, offset=self.offset * scale + shift)


@dataclass(frozen=True)
class Filter:
    """A convolution of an integer tensor, with weights that are still real numbers."""

    layer: str
    tensor: int
    grid: Grid
    weights: NDArray[np.float64]
    bias: NDArray[np.float64]
    padding: tuple[int, ...] = ()

    def affine(self, scale: float, shift: float) -> Filter:
        return replace(self, weights=self.weights * scale, bias=self.bias * scale + shift)


@dataclass(frozen=True)
class Scaled:
    """factor * tensor + constant."""

    tensor: int
    factor: float
    constant: float

    def affine(self, scale: float, shift: float) -> Scaled:
        return Scaled(self.tensor, self.factor * scale, self.constant * scale + shift)


@dataclass(frozen=True)
class Pending:
    """A sum of terms, then max pools and a clip, that no step computes yet.

    Its weights are rounded only once the output's scale is known, so that one shift and one
    saturation, the costly part on shares, can serve as rescaling, ReLU and clip together.
    """

    shape: Shape
    terms: tuple[Filter | Scaled, ...]
    pools: tuple[Grid, ...] = ()
    clip: Span = EVERYTHING
    rounding: float | None = None
    """The step that an int8 model rounds this value to."""
    seen: Span = EVERYTHING
    """The float model's extremes on the calibration data."""

    @property
    def is_plain_sum(self) -> bool:
        return not self.pools and self.clip == EVERYTHING

    def clipped(self, low: float, high: float) -> Pending:
        low, high = (min(max(end, low), high) for end in self.clip)
        return replace(self, clip=(low, high))

    def affine(self, scale: float, shift: float) -> Pending:
        """Of a plain sum."""
        first, *rest = self.terms
        terms = (first.affine(scale, shift), *(term.affine(scale, 0) for term in rest))
        return Pending(self.shape, terms)


Value = Stored | Pending
