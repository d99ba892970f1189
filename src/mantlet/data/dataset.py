"""Labelled samples, as every stage sees them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from mantlet.data.labels import first_rows
from mantlet.errors import InputError
from mantlet.progress import log


@dataclass(frozen=True)
class Split:
    x: NDArray[np.float32]
    """Images are NCHW in [0, 1]. Other data keeps its own shape and units."""
    y: NDArray[np.int64]
    rows: NDArray[np.int64] | None = None
    """Where each sample lies in its source, from 0. None means in order."""

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, index: slice | NDArray) -> "Split":
        return Split(self.x[index], self.y[index], self.source_rows[index])

    @property
    def source_rows(self) -> NDArray[np.int64]:
        return np.arange(len(self)) if self.rows is None else self.rows

    def shuffled(self, seed: int = 0) -> "Split":
        return self[np.random.default_rng(seed).permutation(len(self))]


@dataclass(frozen=True)
class Domain:
    """Where inputs may lie. The arrays have one sample's shape.

    Under `--bounds data` a test sample may lie outside, and a constant feature has no range.
    """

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
    has_train: bool = True
    class_count: int | None = None
    """Known without decoding; see `classes`."""
    read_first: Callable[[int], Split] | None = None
    """Reads the first test samples alone; see `limited`."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.domain.low.shape

    @cached_property
    def train(self) -> Split:
        return self.read_train()

    @cached_property
    def test(self) -> Split:
        return self.read_test()

    @cached_property
    def classes(self) -> int:
        """The number of class names, or else one more than the highest label."""
        if self.class_count or self.class_names:
            return self.class_count or len(self.class_names or ())
        splits = (self.train, self.test) if self.has_train else (self.test,)
        return 1 + max(int(split.y.max()) for split in splits)

    def limited(self, limit: int) -> "Dataset":
        """With the first `limit` test samples; data sorted by class is interleaved first."""
        if isinstance(limit, bool) or not isinstance(limit, int | np.integer) or limit < 1:
            raise InputError(f"--limit must be a whole number, 1 or more, and is {limit!r}")
        read = self.read_first or (lambda count: self.test[first_rows(self.test.y, count)])
        return replace(
            self,
            read_train=lambda: self.train,
            read_test=lambda: read(limit),
            read_first=lambda count: read(min(count, limit)),
        )

    def numbered_as(self, names: Sequence[str] | None) -> "Dataset":
        """With labels that follow a model's class names, where both sides have names."""
        if not names or not self.class_names or tuple(names) == self.class_names:
            return self
        place = {name.casefold(): number for number, name in enumerate(names)}
        if len(place) < len(names):
            place = {name: number for number, name in enumerate(names)}
        found = [place.get(name, place.get(name.casefold(), -1)) for name in self.class_names]
        if max(found) < 0:
            return self  # another vocabulary, such as "0".."9": only the order can be meant
        if min(found) < 0:
            raise InputError(
                f"the data has the class {self.class_names[found.index(-1)]!r}, and the model "
                f"knows only {', '.join(map(repr, names[:20]))}"
            )
        log.info("Classes are matched to the model's by name.")
        numbers = np.array(found)

        def renumbered(split: Split) -> Split:
            return replace(split, y=numbers[split.y])

        return replace(
            self,
            read_train=lambda: renumbered(self.train),
            read_test=lambda: renumbered(self.test),
            read_first=lambda count: renumbered(self.limited(count).test),
            class_names=tuple(names),
            class_count=len(names),
        )
