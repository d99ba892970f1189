"""Which windows to test, in how many passes and with how many traces."""

import math
import time
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mantlet.side_channel.campaign import Crew, split
from mantlet.side_channel.simulator.program import Span
from mantlet.side_channel.survey import WINDOW_STEPS, Survey
from mantlet.side_channel.windows import COHORTS, PairWindow, Window

MOMENT_BYTES = 2_000_000_000
USUAL_TRACES = 10_000
ENOUGH_TRACES = 2_000
"""A time budget gives up coverage before it goes below this many."""
FEWEST_TRACES = 32 * COHORTS
"""What a control starts with, and the least that a time budget leaves."""

_FIRST_CONTROL_PASS = 32  # windows
_WINDOWS_TIMED = 4

Choice = tuple[int, NDArray]
"""The traces, and the numbers of the windows to test."""


@dataclass(frozen=True)
class Plan:
    traces: int
    passes: list[list[Span]]
    """The windows of one pass have their sums in memory together."""
    comparisons: int
    """The points, or pairs of points, in all windows."""
    window: type[Window] = Window

    @property
    def spans(self) -> list[Span]:
        return [span for spans in self.passes for span in spans]

    @property
    def steps(self) -> int:
        return sum(end - start for start, end in self.spans)


def whole(survey: Survey, traces: int) -> Plan:
    return in_passes(survey, traces, np.arange(len(survey.points)))


def in_pairs(survey: Survey, traces: int) -> Plan:
    """For second order: the short windows in which each routine first runs."""
    numbers = np.unique(survey.first_visits // PairWindow.STEPS)
    spans = [survey.window(number, PairWindow.STEPS) for number in numbers]
    room = MOMENT_BYTES // (COHORTS * 2 * 8 * 2 * PairWindow.MOST_PAIRS)
    passes = [spans[start : start + room] for start in range(0, len(spans), room)]
    return Plan(traces, passes, len(spans) * PairWindow.MOST_PAIRS, PairWindow)


def for_control(survey: Survey, tested: Plan, traces: int) -> Plan:
    """The tests' windows, in passes that start short, since a control stops once it is flagged."""
    numbers = np.unique([span.start // WINDOW_STEPS for span in tested.spans])
    return in_passes(survey, traces, numbers, _FIRST_CONTROL_PASS)


def within(seconds: float, survey: Survey, crew: Crew, rng: np.random.Generator) -> Choice:
    """The widest coverage that the time allows, and then the most traces.

    Every worker times itself, and the first chooses for all.
    """
    clock = _Clock(survey, crew, rng)
    return crew.team.first(lambda: _affordable(seconds, survey, clock))


def _affordable(seconds: float, survey: Survey, clock: "_Clock") -> Choice:
    count = len(survey.points)
    needed = np.unique(survey.first_visits // WINDOW_STEPS)
    others = np.setdiff1d(np.arange(count), needed)

    def choice(extra: int, traces: int) -> Choice:
        spread = others[np.linspace(0, len(others), extra, endpoint=False).astype(int)]
        return traces, np.union1d(needed, spread)

    def needs(extra: int, traces: int = ENOUGH_TRACES) -> float:
        return clock.seconds(in_passes(survey, *choice(extra, traces)))

    extra = bisect_right(range(1, len(others) + 1), seconds, key=needs)
    for traces in range(USUAL_TRACES, 0, -ENOUGH_TRACES):
        if needs(extra, traces) <= seconds:
            return choice(extra, traces)
    return choice(extra, max(int(ENOUGH_TRACES * seconds / needs(extra)), FEWEST_TRACES))


def in_passes(survey: Survey, traces: int, numbers: NDArray, first: float = math.inf) -> Plan:
    """`first` limits the first pass's windows, and doubles with each pass."""
    room = MOMENT_BYTES // Window.bytes_a_point(split(traces, COHORTS))
    passes: list[list[Span]] = [[]]
    used = 0
    for number, points in zip(numbers.tolist(), survey.points[numbers].tolist(), strict=True):
        if passes[-1] and (used + points > room or len(passes[-1]) >= first):
            passes.append([])
            used, first = 0, 2 * first
        passes[-1].append(survey.window(number))
        used += points
    return Plan(traces, passes, int(survey.points[numbers].sum()))


class _Clock:
    """Predicts the time of both tests from a short run with every thread busy."""

    def __init__(self, survey: Survey, crew: Crew, rng: np.random.Generator) -> None:
        self._survey, self._crew = survey, crew
        timings = crew.map(self._time, rng.spawn(crew.threads))
        slowest = np.max(crew.team.gather(np.mean(timings, 0)), 0)
        self._reset, self._skip, self._record, self._judge = slowest

    def _time(self, rng: np.random.Generator) -> Sequence[float]:
        """Seconds for a batch's start, then a step skipped, recorded and judged."""
        device, crew = self._crew.device, self._crew
        machine = device.machine(crew.batch)
        spans = map(self._survey.window, range(min(len(self._survey.points), _WINDOWS_TIMED)))
        windows = [Window(span, split(ENOUGH_TRACES, COHORTS), 0) for span in spans]
        steps = windows[-1].span.end
        times = [time.perf_counter()]
        device.start_pilots(machine, rng)
        entry = machine.pc, machine.rows[:16].copy()
        times.append(time.perf_counter())
        machine.skip(steps)
        times.append(time.perf_counter())
        machine.step, (machine.pc, machine.rows[:16]) = 0, entry
        for window in windows:
            window.add(0, crew.record(machine, window.span), slice(None), rng)
        times.append(time.perf_counter())
        for window in windows:
            window.t(rng)
        times.append(time.perf_counter())
        return (np.diff(times) / [1, steps, steps, steps]).tolist()

    def seconds(self, plan: Plan) -> float:
        batches = COHORTS * math.ceil(plan.traces / COHORTS / self._crew.batch)
        total = 2 * plan.steps * (batches * (self._record - self._skip) + self._judge)
        for spans in plan.passes:
            # The test on weights also runs one whole inference for each batch.
            run = 2 * spans[-1].end + self._survey.instructions
            total += batches * (2 * self._reset + run * self._skip)
        return total / min(len(self._crew.seats), batches)
