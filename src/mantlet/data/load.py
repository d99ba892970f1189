"""`load_data`: any source becomes a Dataset, split, numbered and scaled by one set of rules."""

import os
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mantlet.data import pixels
from mantlet.data.bounds import Bounds, fixed_domain, measured_domain, parse_bounds
from mantlet.data.dataset import Dataset, Domain, Split
from mantlet.data.discover import read_path
from mantlet.data.labels import first_rows, interleaved, is_sorted_by_class, number_labels
from mantlet.data.memory import read_memory
from mantlet.data.samples import Decoder, Samples, Source, check_size
from mantlet.errors import InputError
from mantlet.progress import log

TEST_SHARE = 0.2
_SPLIT_SEED = 0


def load_data(
    source: Any,
    *,
    bounds: Bounds = None,
    limit: int | None = None,
    fitting: bool = True,
    scale: Any = 1.0,
    mean: Any = 0.0,
    std: Any = 1.0,
) -> Dataset:
    """Reads labelled data. Values are decoded when a split is first used.

    `source` is a file, a folder, a name such as "mnist", `(x, y)` arrays or tensors, a DataLoader,
    a `(train, test)` pair of those, a mapping with keys such as `x_train`, or a Dataset.
    `bounds` is `(low, high)`, `"low,high"` or `"data"`; without it the data is images.
    `limit` keeps the first test samples. Images that come as `(pixel * scale - mean) / std`
    are turned back into pixels.

    A caller that fits nothing passes `fitting=False`, and unsplit arrays or loaders are then all
    test data. A file is split the same way for every caller, so that no command tests on what
    another trained on.
    """
    if isinstance(source, Dataset):
        dataset = source
    elif isinstance(source, str | os.PathLike):
        parse_bounds(bounds)  # before a long download
        dataset = assemble(read_path(source), bounds, undo=(scale, mean, std))
    else:
        parts = read_memory(source)
        if not fitting and set(parts) == {"all"}:
            parts = {"test": parts["all"]}
        dataset = assemble(parts, bounds, range_from_test=not fitting, undo=(scale, mean, std))
    return dataset if limit is None else dataset.limited(limit)


def assemble(
    source: Source, bounds: Bounds = None, *, range_from_test: bool = False, undo: tuple = (1, 0, 1)
) -> Dataset:
    limits = parse_bounds(bounds)
    parts = _chosen(source)
    labels, class_names, class_count = number_labels(parts)
    readers = [_Reader(part, y, limits, undo) for part, y in zip(parts, labels, strict=True)]
    train, test = readers[0], readers[-1]
    if train.shape != test.shape:
        raise InputError(
            f"training samples have shape {train.shape} in {parts[0].origin}, but test samples "
            f"{test.shape} in {parts[1].origin}"
        )
    has_train = "train" in source or "all" in source
    if has_train and train is test:
        train_rows, test_rows = _split(train)
    else:
        train_rows, test_rows = np.arange(len(train.y)), np.arange(len(test.y))

    @cache
    def read_train() -> Split:
        if not has_train:
            raise InputError(
                f"{test.samples.origin} holds test data only, and this step needs training data: "
                "fitting, calibration and --bounds data never use test data"
            )
        y = train.y[train_rows]
        return train.read(train_rows[interleaved(y)] if is_sorted_by_class(y) else train_rows)

    if limits is None:
        domain = Domain.pixels(test.shape)
    elif limits == "data":
        own_range = range_from_test and not has_train
        domain = measured_domain((test.read(test_rows) if own_range else read_train()).x)
    else:
        domain = fixed_domain(test.shape, *limits)
    return Dataset(
        domain,
        read_train,
        lambda: test.read(test_rows),
        class_names,
        has_train,
        class_count,
        lambda count: test.read(test_rows[first_rows(test.y[test_rows], count)]),
    )


def _chosen(source: Source) -> list[Samples]:
    """The training part, the test part, or both in that order."""
    train = source.get("train") or source.get("all")
    test = source.get("test") or source.get("validation")
    if "all" in source and "train" in source:
        log.info("%s is not named as training or test data, and is left out.", source["all"].origin)
    if "validation" in source:
        use = "is left out" if "test" in source else "serves as the test data"
        log.info("The validation split, %s, %s.", source["validation"].origin, use)
    return [part for part in (train, test) if part]


def _split(reader: "_Reader") -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The same share of each class, in random order."""
    count, origin = len(reader.y), reader.samples.origin
    # RandomState's stream is frozen, so a NumPy upgrade cannot move training samples into the test.
    shuffled = np.random.RandomState(_SPLIT_SEED).permutation(count)
    order = shuffled[interleaved(reader.y[shuffled])]
    kept = count - max(1, round(count * TEST_SHARE))
    if not kept:
        raise InputError(f"{origin} has one sample and no test split; name it as test data")
    log.info(
        "%s has no test split: %d of its %d samples are held out, with a fixed seed.",
        *(origin, count - kept, count),
    )
    held_out = order[kept:]
    return order[:kept], held_out[interleaved(reader.y[held_out])]


@dataclass
class _Reader:
    """Turns chosen rows of stored samples into a Split."""

    samples: Samples
    y: NDArray[np.int64]
    limits: tuple[float, float] | str | None
    undo: tuple
    """The scale, mean and std that images may have been normalised with."""

    @cached_property
    def shape(self) -> tuple[int, ...]:
        if self.limits is None:
            return pixels.image_shape(self.samples)
        return self.samples.shape[1:] or (1,)

    def read(self, rows: NDArray[np.int64]) -> Split:
        check_size(self.samples.origin, (len(rows), *self.shape))
        values, white = self._stored
        x = values[rows]
        if self.limits is None:
            x = pixels.to_unit_range(x, white or np.iinfo(x.dtype).max)
        else:
            if not isinstance(values, np.ndarray):
                self._check(x)
            x = np.ascontiguousarray(x, np.float32).reshape(-1, *self.shape)
        return Split(x, self.y[rows], rows)

    @cached_property
    def _stored(self) -> tuple[NDArray | Decoder, int | None]:
        """The values, and their white level unless their type gives it."""
        values = self.samples.values()
        if not isinstance(values, np.ndarray):
            return values, None
        self._check(values)
        if self.limits is not None:
            return values, None
        images = pixels.as_channels_first(values, self.samples)
        try:
            return images, pixels.white_level(values, self.samples.origin)
        except InputError:
            if (plain := pixels.unnormalised(images, *self.undo)) is None:
                raise
        log.info("%s is normalised, and was turned back into pixels.", self.samples.origin)
        return plain, 1

    def _check(self, values: NDArray) -> None:
        origin = self.samples.origin
        if values.dtype.kind not in "biuf":
            raise InputError(f"{origin} has samples of type {values.dtype}; they must be numbers")
        with np.errstate(over="ignore", invalid="ignore"):
            low, high = np.float32(values.min()), np.float32(values.max())
            if not np.isfinite([low, high]).all():
                finite = np.isfinite(values.astype(np.float32)).reshape(len(values), -1).all(1)
                raise InputError(
                    f"{origin} has NaN, a missing value or an infinity in sample {finite.argmin()}"
                )
        if isinstance(self.limits, tuple) and (low < self.limits[0] or high > self.limits[1]):
            raise InputError(
                f"{origin} has values from {low!s} to {high!s}, outside --bounds "
                f"{self.limits[0]:g},{self.limits[1]:g}"
            )
