"""The integer model: a list of steps over flat tensors, and its NumPy run.

Generated code equals this run bit for bit. Feature maps lie in height, width, channel order.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from mantlet.masking.gadgets import Bounds, Gadget

Integers = NDArray[np.int32]
_CACHED_WORDS = 1 << 15
_BATCH_WORDS = 1 << 19


@dataclass(frozen=True)
class Axis:
    """How a window slides along one axis."""

    size: int = 1
    outputs: int = 1
    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    pad: int = 0
    """Before the first element; what is needed after the last follows from `outputs`."""

    def positions(self) -> NDArray[np.intp]:
        """(outputs, kernel): where each tap reads, perhaps outside the input."""
        starts = np.arange(self.outputs)[:, None] * self.stride - self.pad
        return starts + np.arange(self.kernel) * self.dilation

    def inside(self) -> NDArray[np.bool_]:
        return (self.positions() >= 0) & (self.positions() < self.size)


@dataclass(frozen=True)
class Grid:
    rows: Axis
    columns: Axis
    channels: int
    """Of the input."""

    @property
    def pixels(self) -> int:
        return self.rows.outputs * self.columns.outputs

    @cached_property
    def taps(self) -> NDArray[np.intp]:
        """(output pixels, taps): the input pixel that each tap reads; -1 in the padding."""
        rows, columns = self.rows, self.columns
        pixel = rows.positions()[:, None, :, None] * columns.size + columns.positions()[:, None]
        inside = rows.inside()[:, None, :, None] & columns.inside()[:, None]
        return np.where(inside, pixel, -1).reshape(self.pixels, -1)


@dataclass(frozen=True, eq=False)
class Step:
    """Step n writes tensor n + 1; tensor 0 is the input."""

    layer: str
    sources: tuple[int, ...]

    @property
    def size(self) -> int:
        raise NotImplementedError

    def run(self, *inputs: Integers) -> Integers:
        raise NotImplementedError

    def bounds(self, *inputs: Bounds) -> Bounds:
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Convolution(Step):
    """The one step with secret weights. A dense layer is a convolution of a single pixel."""

    grid: Grid
    weights: NDArray[np.int64]
    """(outputs, taps, inputs of a group)."""
    bias: NDArray[np.int64]
    padding: tuple[int, ...] = ()
    """What the padding holds in each channel, where that is not zero. Public."""

    @property
    def size(self) -> int:
        return self.grid.pixels * len(self.bias)

    @property
    def groups(self) -> int:
        return self.grid.channels // self.weights.shape[2]

    @property
    def depthwise(self) -> bool:
        return self.groups == self.grid.channels == len(self.bias) > 1

    @property
    def joined(self) -> bool:
        """Whether the inputs of a row of taps lie evenly spaced, and can be read as one run."""
        return self.depthwise or self.groups == self.grid.columns.dilation == 1

    def run(self, *inputs: Integers) -> Integers:
        count, channels = len(inputs[0]), self.grid.channels
        # Doubles reach BLAS, and are exact: `bounds` keeps every partial sum far below 2^53.
        x = np.empty((count, inputs[0].shape[1] // channels + 1, channels))
        x[:, :-1], x[:, -1] = inputs[0].reshape(count, -1, channels), self.padding or 0
        patches = x.take(self.grid.taps, axis=1)
        if self.depthwise:
            sums = np.einsum("nptc,tc->npc", patches, self._matrices[..., 0].T.copy())
        else:
            patches = patches.reshape(
                count * self.grid.pixels, -1, self.groups, channels // self.groups
            )
            rows = np.moveaxis(patches, 2, 0).reshape(self.groups, len(patches), -1)
            sums = np.moveaxis(rows @ self._matrices, 0, 1).reshape(len(patches), -1)
        return (sums.astype(np.int32) + self.bias.astype(np.int32)).reshape(count, -1)

    def bounds(self, *inputs: Bounds) -> Bounds:
        low, high = sum_bounds(self.weights, self.bias, reach(self.grid, inputs[0], self.padding))
        return int(low), int(high)

    @cached_property
    def _matrices(self) -> NDArray[np.float64]:
        by_group = self.weights.reshape(self.groups, len(self.bias) // self.groups, -1)
        return np.ascontiguousarray(by_group.transpose(0, 2, 1), np.float64)


def reach(grid: Grid, x: Bounds, padding: Sequence[int]) -> Bounds:
    """The bounds of what a tap can read: the input, or the padding."""
    ends = [*x, *(padding or [0])] if (grid.taps < 0).any() else x
    return min(ends), max(ends)


def sum_bounds(weights: NDArray, bias: NDArray, x: Bounds) -> tuple[float, float]:
    """The extremes of any output, over all inputs within `x`."""
    rows = weights.reshape(len(bias), -1)
    positive, negative = np.maximum(rows, 0).sum(1), np.minimum(rows, 0).sum(1)
    low, high = positive * x[0] + negative * x[1] + bias, positive * x[1] + negative * x[0] + bias
    return low.min(), high.max()


@dataclass(frozen=True, eq=False)
class Elementwise(Step):
    gadget: Gadget
    count: int
    starts: tuple[int, ...]
    """Where each operand begins in its source."""

    @property
    def size(self) -> int:
        return self.count

    def run(self, *inputs: Integers) -> Integers:
        parts = zip(inputs, self.starts, strict=True)
        return _in_cache(self.gadget, [x[:, start : start + self.count] for x, start in parts])

    def bounds(self, *inputs: Bounds) -> Bounds:
        return self.gadget.bounds(*inputs)


@dataclass(frozen=True, eq=False)
class Pool(Step):
    """Folds an associative gadget over each window, skipping the padding."""

    gadget: Gadget
    grid: Grid

    @property
    def size(self) -> int:
        return self.grid.pixels * self.grid.channels

    def run(self, *inputs: Integers) -> Integers:
        x = inputs[0].reshape(len(inputs[0]), -1, self.grid.channels)
        taps = -np.sort(-self.grid.taps, axis=1)  # the padding goes last
        totals, count = x.take(taps.T, axis=1), taps.shape[1]
        while count > 1:  # by halves: a global pool has thousands of taps
            half = (count + 1) // 2
            first, second = totals[:, : count - half], totals[:, half:count]
            inside = taps.T[half:count, :, None] >= 0
            folded = _in_cache(self.gadget, [first, second])
            np.copyto(first, folded, where=bool(inside.all()) or inside)
            count = half
        return totals[:, 0].reshape(len(x), -1)

    def bounds(self, *inputs: Bounds) -> Bounds:
        totals = [inputs[0]]
        for _ in range(self.grid.taps.shape[1] - 1):
            totals.append(self.gadget.bounds(totals[-1], inputs[0]))
        return min(low for low, _ in totals), max(high for _, high in totals)


@dataclass(frozen=True, eq=False)
class Gather(Step):
    """Copies runs of elements, each under a new mask, since one may be copied twice."""

    runs: NDArray[np.int64]
    """Rows of (which of the sources, start, length), in the output's order."""

    @property
    def size(self) -> int:
        return int(self.runs[:, 2].sum())

    def run(self, *inputs: Integers) -> Integers:
        firsts = np.cumsum([0, *(x.shape[1] for x in inputs)])
        source, start, length = self.runs.T
        jumps = firsts[source] + start - (np.cumsum(length) - length)
        return np.hstack(inputs).take(np.repeat(jumps, length) + np.arange(self.size), axis=1)

    def bounds(self, *inputs: Bounds) -> Bounds:
        return min(low for low, _ in inputs), max(high for _, high in inputs)


STEP_KINDS = {kind.__name__: kind for kind in (Convolution, Elementwise, Pool, Gather)}


def _in_cache(gadget: Gadget, operands: Sequence[Integers]) -> Integers:
    """A gadget makes many passes, so run it on pieces that stay in the cache."""
    flat = [np.ascontiguousarray(x).reshape(-1) for x in operands]
    result = np.empty_like(flat[0])
    for start in range(0, len(result), _CACHED_WORDS):
        piece = slice(start, start + _CACHED_WORDS)
        result[piece] = gadget(*(x[piece] for x in flat))
    return result.reshape(operands[0].shape)


class Program:
    """Steps can only be appended, and each is proven free of overflow as it is."""

    def __init__(
        self, inputs: int, levels: int, steps: Sequence[Step] = (), scores: int = 0, flag: int = 0
    ) -> None:
        self.levels = levels
        self.steps: list[Step] = []
        self.sizes = [inputs]
        self.bounds: list[Bounds] = [(0, levels - 1)]
        self.scores = scores
        """The tensor that the label is the argmax of."""
        self.flag = flag
        """The tensor that holds a guard's one bit, and that no step reads; 0 without a guard."""
        for step in steps:
            self.append(step)

    def append(self, step: Step) -> int:
        low, high = step.bounds(*(self.bounds[source] for source in step.sources))
        if low < -(1 << 31) or high >= 1 << 31:
            raise OverflowError(f"{step.layer} could reach {low} or {high}, past 32 bits")
        self.steps.append(step)
        self.sizes.append(step.size)
        self.bounds.append((low, high))
        return len(self.steps)

    @property
    def convolutions(self) -> list[Convolution]:
        return [step for step in self.steps if isinstance(step, Convolution)]

    def last_readers(self) -> dict[int, int]:
        """For each tensor, the last tensor that is computed from it."""
        return {source: n for n, step in enumerate(self.steps, 1) for source in step.sources}

    def run(self, codes: NDArray, tensor: int | None = None) -> Integers:
        """A tensor's values, by default the label's, for input codes of shape (samples, inputs)."""
        return self.run_all(codes, [len(self.steps) if tensor is None else tensor])[0]

    def run_all(self, codes: NDArray, tensors: Sequence[int]) -> list[Integers]:
        """Several tensors in one pass, which skips the steps that they do not need."""
        last_readers = dict.fromkeys(tensors, len(self.sizes))
        for n, step in reversed(list(enumerate(self.steps, 1))):
            for source in step.sources if n in last_readers else ():
                last_readers.setdefault(source, n)
        parts = [self._run_batch(batch, last_readers) for batch in self._batches(codes)]
        return [
            np.concatenate([np.empty((0, self.sizes[n]), np.int32), *(part[n] for part in parts)])
            for n in tensors
        ]

    def _batches(self, codes: NDArray) -> Iterator[Integers]:
        grids = [step.grid for step in self.steps if isinstance(step, Convolution | Pool)]
        patches = [grid.taps.size * grid.channels for grid in grids]
        count = max(1, _BATCH_WORDS // max(self.sizes + [size // 4 for size in patches]))
        for start in range(0, len(codes), count):
            yield codes[start : start + count].astype(np.int32)

    def _run_batch(self, codes: Integers, last_readers: dict[int, int]) -> dict[int, Integers]:
        values = {0: codes}
        for n in sorted(last_readers.keys() - {0}):
            step = self.steps[n - 1]
            values[n] = step.run(*(values[source] for source in step.sources))
            for source in {source for source in step.sources if last_readers[source] == n}:
                del values[source]
        return values
