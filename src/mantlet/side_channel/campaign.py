"""Runs a test's cohorts through the simulator, on all cores, into the windows' sums."""

import math
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

import numba
import numpy as np

from mantlet.progress import Progress
from mantlet.side_channel.simulator.machine import Machine, Recording
from mantlet.side_channel.simulator.micro import BLOCK, MAX_LANES
from mantlet.side_channel.simulator.program import Span
from mantlet.side_channel.subject import STATE_BYTES, Device, Secrets
from mantlet.side_channel.windows import COHORTS, Window

_LEAD_IN = 256  # steps that run with the buses on, so that they hold their values as a window opens
_LONGEST_SKIP = 1 << 22  # steps between two looks at whether to stop
T = TypeVar("T")
R = TypeVar("R")


@dataclass(frozen=True)
class Experiment:
    """Random secrets against several fixed ones."""

    random: Secrets
    fixed: dict[str, Secrets]
    carries_state: bool = False
    """Whether each device runs an unrecorded inference first, and then one after another. Its
    weights then leave their common stored sharing only if the firmware refreshes them."""

    def secrets(self, cohort: int) -> Secrets:
        return [self.random, *self.fixed.values()][cohort % (COHORTS // 2)]


def on_inputs(device: Device, rng: np.random.Generator) -> Experiment:
    size, levels = device.subject.inputs, device.subject.input_levels
    values = {
        "zeros": np.zeros(size, np.uint32),
        "highest": np.full(size, levels - 1, np.uint32),
        "drawn": device.random_inputs(rng, 1)[:, 0],
    }
    fixed = {name: Secrets(inputs, device.shipped) for name, inputs in values.items()}
    return Experiment(Secrets(None, device.shipped), fixed)


def on_weights(device: Device, rng: np.random.Generator) -> Experiment:
    drawn = rng.integers(0, 2**32, len(device.shipped), np.uint32)
    values = {
        "shipped": device.shipped,
        "zeros": device.sharing(np.zeros_like(drawn), rng),
        "drawn": device.sharing(drawn, rng),
    }
    fixed = {name: Secrets(device.usual_input, weights) for name, weights in values.items()}
    return Experiment(Secrets(device.usual_input, None), fixed, device.subject.refreshes)


def split(total: int, parts: int) -> list[int]:
    return [(total + part) // parts for part in range(parts)]


class _Stopped(Exception):
    pass


class Crew:
    """As many threads, with as many lanes each, as the cores and the memory allow."""

    def __init__(self, device: Device) -> None:
        self.device = device
        blocks = STATE_BYTES // (device.lane_bytes * BLOCK)
        self.workers = min(numba.config.NUMBA_NUM_THREADS, blocks)  # type: ignore[attr-defined]
        self.batch = min(blocks // self.workers * BLOCK, MAX_LANES) - 1
        """Traces a machine. One more lane, the pilot, holds every batch to the same path."""
        self._stop = threading.Event()

    def map(self, work: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """An error or an interrupt ends all the work soon."""

        def guarded(item: T) -> R | None:
            try:
                return None if self._stop.is_set() else work(item)
            except _Stopped:
                return None
            except BaseException:
                self._stop.set()
                raise

        self._stop.clear()
        with ThreadPoolExecutor(self.workers) as pool:
            try:
                return list(pool.map(guarded, items))  # type: ignore[arg-type]
            finally:
                self._stop.set()

    def fill(
        self,
        windows: Sequence[Window],
        experiment: Experiment,
        instructions: int,
        progress: Progress,
        rng: np.random.Generator,
    ) -> None:
        jobs: list[tuple[int, list[int], np.random.Generator]] = []
        for cohort, count in enumerate(windows[0].counts):
            batches = split(count, math.ceil(count / self.batch))
            parts = min(self.workers // math.gcd(self.workers, COHORTS), len(batches))
            jobs += [(cohort, batches[part::parts], rng.spawn(1)[0]) for part in range(parts)]

        def run(job: tuple[int, list[int], np.random.Generator]) -> None:
            cohort, batches, rng = job
            secrets, machine = experiment.secrets(cohort), self.device.machine(max(batches) + 1)
            if experiment.carries_state:
                self.device.switch_on(machine, secrets, rng)
                self.device.start(machine, secrets, rng)
            for size in batches:
                if experiment.carries_state:
                    self._skip_to(machine, instructions)
                else:
                    self.device.switch_on(machine, secrets, rng)
                self.device.start(machine, secrets, rng)
                lanes = slice(1, 1 + size)
                machine.count(lanes)
                for window in windows:
                    recording = self.record(machine, window.span, window.needs_samples)
                    window.add(cohort, recording, lanes, rng)
                    progress.advance(size * (window.span.end - window.span.start))

        self.map(run, jobs)

    def record(self, machine: Machine, span: Span, samples: bool = False) -> Recording:
        self._skip_to(machine, span.start - _LEAD_IN)
        if machine.step < span.start:
            machine.record(span.start - machine.step)
        return machine.record(span.end - span.start, samples=samples)

    def _skip_to(self, machine: Machine, step: int) -> None:
        while not self._stop.is_set():
            if machine.step >= step or machine.returned:
                return
            machine.skip(min(step - machine.step, _LONGEST_SKIP))
        raise _Stopped
