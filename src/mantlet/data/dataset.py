"""Labelled samples, as every stage sees them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Split:
    x: NDArray[np.float32]
    """Images are NCHW in [0, 1]. Other data keeps its own shape and units."""
    y: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, index: slice | NDArray) -> "Split":
        return Split(self.x[index], self.y[index])

    def shuffled(self, seed: int = 0) -> "Split":
        return self[np.random.default_rng(seed).permutation(len(self))]


@dataclass(frozen=True)
class Domain:
    """Where inputs may lie. The arrays have one sample's shape."""

    low: NDArray[np.float32]
    high: NDArray[np.float32]
    eps_unit: NDArray[np.float32]
    """What an eps of 1 means for each feature: 1, or its range under `--bounds data`."""
    is_image: bool

    @classmethod
    def pixels(cls, shape: tuple[int, ...]) -> "Domain":
        ones = np.ones(shape, np.float32)
        return cls(np.zeros(shape, np.float32), ones, ones, is_image=True)


@dataclass(frozen=True)
class Dataset:
    """Each split is decoded on first use, so a stage pays only for what it reads."""

    domain: Domain
    read_train: Callable[[], Split]
    """Raises InputError where the source holds test data only."""
    read_test: Callable[[], Split]
    class_names: tuple[str, ...] | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.domain.low.shape

    @cached_property
    def train(self) -> Split:
        return self.read_train()

    @cached_property
    def test(self) -> Split:
        return self.read_test()
