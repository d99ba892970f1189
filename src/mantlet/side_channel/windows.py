"""The running sums of one window of the inference, for every cohort of traces, and their t.

A test has two independent halves. Each has a random cohort, and one for each fixed value.
"""

import threading
from collections.abc import Iterable, Sequence
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from mantlet.errors import CheckError
from mantlet.side_channel.simulator.machine import Recording
from mantlet.side_channel.simulator.micro import Channel
from mantlet.side_channel.simulator.program import Span
from mantlet.side_channel.statistics import Moments, confirmed_t, welch_t

FIXED_VALUES = 3
COHORTS = 2 * (1 + FIXED_VALUES)
Sums = dict[int, tuple[NDArray, NDArray]]
"""For some cohorts, the sums of each point's samples and of their squares."""

_POINTS_A_PIECE = 1 << 14  # so that the steps of the t-test meet in the cache


class Window:
    """First order: compares the mean of each point. `counts` are the cohorts' numbers of traces."""

    needs_samples: ClassVar[bool] = False

    def __init__(self, span: Span, counts: Sequence[int], noise: float) -> None:
        self.span, self.counts, self.noise = span, counts, noise
        self.path = self.starts = self.channels = np.empty(0, np.uint32)
        self._lock = threading.Lock()

    @staticmethod
    def bytes_a_point(counts: Sequence[int]) -> int:
        """Its channel and its step's address and start take about three."""
        return COHORTS * sum(kind.itemsize for kind in _sum_types(counts)) + 3

    def add(
        self, cohort: int, recording: Recording, lanes: slice, rng: np.random.Generator
    ) -> None:
        with self._lock:
            if not len(self.path):
                self.path, self.starts = recording.path.copy(), recording.starts.copy()
                self.channels = recording.channels.copy()  # type: ignore[assignment]
                self._sums, self._squares = self._new_sums()
        self.absorb(recording.path, {cohort: self._terms(recording, lanes, rng)})

    def sums_of(self, cohorts: Iterable[int]) -> tuple[NDArray, Sums]:
        """For another worker to `absorb`."""
        return self.path, {c: (self._sums[c], self._squares[c]) for c in cohorts}

    def absorb(self, path: NDArray, more: Sums) -> None:
        if not np.array_equal(path, self.path):
            raise CheckError("the firmware takes a different path from one inference to the next")
        with self._lock:
            for cohort, (sums, squares) in more.items():
                self._sums[cohort] += sums
                self._squares[cohort] += squares

    def t(self, rng: np.random.Generator) -> NDArray[np.float32]:
        """For each fixed value and point, the |t| that both halves confirm."""
        t = np.empty((FIXED_VALUES, self._sums.shape[1]), np.float32)
        # Samples are whole numbers, so one trace in a cohort moves its mean by at least this.
        least_error = 1 / max(self.counts)
        for start in range(0, t.shape[1], _POINTS_A_PIECE):
            piece = slice(start, start + _POINTS_A_PIECE)
            cohorts = [self._moments(cohort, piece, rng) for cohort in range(COHORTS)]
            halves = [
                [welch_t(cohort, random, least_error=least_error) for cohort in fixed]
                for random, *fixed in (cohorts[: COHORTS // 2], cohorts[COHORTS // 2 :])
            ]
            for value, both in enumerate(zip(*halves, strict=True)):
                t[value, piece] = confirmed_t(*both)
        return t

    def _new_sums(self) -> list[NDArray]:
        return [np.zeros((COHORTS, len(self.channels)), kind) for kind in _sum_types(self.counts)]

    def _terms(
        self, recording: Recording, lanes: slice, rng: np.random.Generator
    ) -> tuple[NDArray, NDArray]:
        return recording.sums, recording.squares

    def _moments(self, cohort: int, piece: slice, rng: np.random.Generator) -> Moments:
        sums = self._sums[cohort, piece], self._squares[cohort, piece]
        moments = Moments.from_sums(self.counts[cohort], sums)
        return moments.with_noise(self.noise, rng) if self.noise else moments


class PairWindow(Window):
    """Second order: compares the centred product of every two values that the window leaks.

    Two shares are handled at different times, so no moment of a single point shows them. A point's
    t is the largest among its pairs with itself and with the points before it.
    """

    needs_samples = True
    STEPS = 128
    MOST_PAIRS = 1 << 15
    """About as many as a window of loads and stores has."""

    def t(self, rng: np.random.Generator) -> NDArray[np.float32]:
        count = len(self._values)
        by_pair = super().t(rng).reshape(FIXED_VALUES, count, count)
        t = np.zeros((FIXED_VALUES, len(self.channels)), np.float32)
        t[:, self._values] = np.tril(by_pair).max(2, initial=0)
        return t

    def _new_sums(self) -> list[NDArray]:
        is_value = np.isin(self.channels, (Channel.RESULT_VALUE, Channel.MEMORY_VALUE))
        self._values = np.flatnonzero(is_value)
        return list(np.zeros((2, COHORTS, len(self._values) ** 2)))

    def _terms(
        self, recording: Recording, lanes: slice, rng: np.random.Generator
    ) -> tuple[NDArray, NDArray]:
        x = recording.samples[self._values, lanes].astype(np.float32)
        if self.noise:
            x += self.noise * rng.standard_normal(x.shape, np.float32)
        # Centring on the batch's own mean costs one degree of freedom, which the scale restores.
        count = x.shape[1]
        x = (x - x.mean(1, keepdims=True)) * (count / (count - 1)) ** 0.5
        squared = x * x
        return (x @ x.T).ravel(), (squared @ squared.T).ravel()

    def _moments(self, cohort: int, piece: slice, rng: np.random.Generator) -> Moments:
        sums = self._sums[cohort, piece], self._squares[cohort, piece]
        return Moments.from_sums(self.counts[cohort], sums)


def _sum_types(counts: Sequence[int]) -> list[np.dtype]:
    """The narrowest that cannot overflow, and no narrower than one batch's."""
    largest = max(*counts, 255)
    return [np.min_scalar_type(largest * sample) for sample in (32, 32**2)]
