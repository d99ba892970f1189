"""The streaming accumulator for measured traces."""

import itertools
from collections.abc import Callable
from concurrent.futures import Executor

import numpy as np
from numpy.typing import NDArray

from mantlet.side_channel.statistics import Moments

_ORIGIN_ROWS = 3
_TILE_VALUES = 2**16
_TILE_COLUMNS = 2048
_NARROWEST_STRIP = 1024
_KERNEL_TYPES = tuple(map(np.dtype, ("i1", "u1", "i2", "u2", "i4", "u4", "f4", "f8")))


class PowerSums:
    """Two groups' sums of (x - origin)^k, for k to 4, in float64: 80 bytes a sample in all.

    Each group's origin is one of its first values at that sample. So an offset of any size
    cancels before anything is squared, and a constant sample has a variance of exactly zero.
    """

    def __init__(self, samples: int, threads: Executor, cores: int, compiled: bool) -> None:
        self.counts = [0, 0]
        self._sums = np.zeros((2, 4, samples))
        self._origins = [np.zeros(samples), np.zeros(samples)]
        self._threads = threads
        self._compiled = compiled
        strips = max(1, min(cores, samples // _NARROWEST_STRIP))
        self._strips = list(itertools.pairwise(samples * n // strips for n in range(strips + 1)))

    def add(self, block: NDArray, in_second: NDArray[np.bool_]) -> None:
        # float64 would round 64-bit integers and long doubles before the origin was taken off.
        is_wide = block.itemsize >= 8 and block.dtype.newbyteorder("=") != np.float64
        block = block if is_wide else _native(block)
        jobs = []
        for group, rows in enumerate((np.flatnonzero(~in_second), np.flatnonzero(in_second))):
            if not len(rows):
                continue
            if not self.counts[group]:
                middle = _middle(block[rows[:_ORIGIN_ROWS]])
                self._origins[group] = middle.astype(np.longdouble if is_wide else np.float64)
            self.counts[group] += len(rows)
            origin, sums = self._origins[group], self._sums[group]
            add_powers: Callable[..., None] = _add_powers
            if self._compiled and not is_wide and origin.dtype == np.float64:
                from mantlet.side_channel.traces.kernel import compiled

                add_powers = compiled(block.dtype)
            jobs += [
                self._threads.submit(add_powers, block, rows, origin, sums, *strip)
                for strip in self._strips
            ]
        for job in jobs:
            job.result()

    def is_finite(self) -> bool:
        return bool(np.isfinite(self._sums[:, 3].max()))

    def moments(self, order: int, columns: slice) -> tuple[Moments, Moments]:
        """Means are relative to the first group's origin: only their difference is exact."""
        apart = (self._origins[1][columns] - self._origins[0][columns]).astype(np.float64)
        return (
            Moments.from_sums(self.counts[0], list(self._sums[0, :, columns]), order=order),
            Moments.from_sums(
                self.counts[1], list(self._sums[1, :, columns]), order=order, origin=apart
            ),
        )


def _native(block: NDArray) -> NDArray:
    """Contiguous, and in a type that the kernel takes and that holds every value."""
    dtype = block.dtype.newbyteorder("=")
    return np.require(block, dtype if dtype in _KERNEL_TYPES else "f4", ["C", "E"])


def _middle(rows: NDArray) -> NDArray:
    """The median of three, which one glitched trace cannot pull away."""
    if len(rows) < 3:
        return rows[0]
    low, high = np.minimum(rows[0], rows[1]), np.maximum(rows[0], rows[1])
    return np.maximum(low, np.minimum(high, rows[2]))


def _add_powers(
    block: NDArray, rows: NDArray, origin: NDArray, sums: NDArray, begin: int, end: int
) -> None:
    """What the kernel does, in NumPy, on tiles that stay in cache."""
    width = min(end - begin, _TILE_COLUMNS)
    height = min(len(rows), _TILE_VALUES // width)
    scratch, ones = np.empty((2, height, width)), np.ones(height)
    for top, left in itertools.product(range(0, len(rows), height), range(begin, end, width)):
        columns = slice(left, min(left + width, end))
        tile, total = block[rows[top : top + height], columns], sums[:, columns]
        x, square = pair = scratch[:, : tile.shape[0], : tile.shape[1]]
        with np.errstate(over="ignore", invalid="ignore"):  # the caller checks the sums
            if origin.dtype == np.float64:
                x[...] = tile
                x -= origin[columns]
            else:
                x[...] = tile - origin[columns]
            np.square(x, out=square)
            total[:2] += ones[: len(tile)] @ pair
            x *= square
            square *= square
            total[2:] += ones[: len(tile)] @ pair
