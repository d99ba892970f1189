"""Runs a test's cohorts through the simulator, on all workers and cores, into the windows' sums."""

import math
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from numbers import Integral
from typing import NamedTuple, TypeVar

import numba
import numpy as np

from mantlet import workers
from mantlet.errors import InputError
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


def check_traces(traces: int | None, most: int = 10**9) -> None:
    if traces is not None and not (isinstance(traces, Integral) and 2 * COHORTS <= traces <= most):
        raise InputError(f"traces must be from {2 * COHORTS} to {most:,}, not {traces}")


def split(total: int, parts: int) -> list[int]:
    return [(total + part) // parts for part in range(parts)]


class Job(NamedTuple):
    """Batches of one cohort's traces, which one thread runs one after another."""

    worker: int
    cohort: int
    batches: list[int]
    rng: np.random.Generator


class _Stopped(Exception):
    pass


class Crew:
    """As many threads, with as many lanes each, as the cores and the memory allow.

    The workers of a machine divide both, and so draw the traces that one process there would.
    """

    def __init__(self, device: Device) -> None:
        self.device, self.team = device, workers.current()
        cores = numba.config.NUMBA_NUM_THREADS  # type: ignore[attr-defined]
        if "NUMBA_NUM_THREADS" not in os.environ:
            cores //= self.team.on_this_machine
        blocks = max(STATE_BYTES // (device.lane_bytes * BLOCK * self.team.on_this_machine), 1)
        self.threads = max(min(cores, blocks), 1)
        offers = self.team.gather((self.threads, min(blocks // self.threads * BLOCK, MAX_LANES)))
        self.seats = [rank for rank, (threads, _) in enumerate(offers) for _ in range(threads)]
        """For each thread of the whole team, its worker."""
        self.batch = min(lanes for _, lanes in offers) - 1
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
        with ThreadPoolExecutor(self.threads) as pool:
            try:
                return list(pool.map(guarded, items))  # type: ignore[arg-type]
            finally:
                self._stop.set()

    def batches(self, traces: int) -> list[int]:
        return split(traces, math.ceil(traces / self.batch))

    def jobs(self, counts: Sequence[int], rng: np.random.Generator) -> list[Job]:
        """The whole team's. A worker gets neighbours, so that it has few cohorts' sums to send."""
        seats, shares = len(self.seats), []
        for cohort, count in enumerate(counts):
            batches = self.batches(count)
            parts = min(seats // math.gcd(seats, COHORTS), len(batches))
            shares += [(cohort, batches[part::parts], rng.spawn(1)[0]) for part in range(parts)]
        return [Job(self.seats[n * seats // len(shares)], *job) for n, job in enumerate(shares)]

    def fill(
        self,
        windows: Sequence[Window],
        jobs: Sequence[Job],
        experiment: Experiment,
        instructions: int,
        progress: Progress,
    ) -> None:
        """With this worker's traces."""
        own = [job for job in jobs if job.worker == self.team.rank]

        def run(job: Job) -> None:
            _, cohort, batches, rng = job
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
                    steps = window.span.end - window.span.start
                    progress.advance(size * steps * len(jobs) / len(own))

        self.map(run, own)

    def merge(self, windows: Sequence[Window], jobs: Sequence[Job]) -> list[int]:
        """Adds up each window's sums on one worker. Gives the numbers of this worker's windows."""
        team, busy = self.team, sorted({job.worker for job in jobs})
        cohorts = {job.cohort for job in jobs if job.worker == team.rank}
        owners = [busy[number % len(busy)] for number in range(len(windows))]
        for window, owner in zip(windows, owners, strict=True):
            sent = window.sums_of(cohorts) if cohorts and owner != team.rank else None
            for received in filter(None, team.gather(sent, to=owner)):
                window.absorb(*received)
        return [number for number, owner in enumerate(owners) if owner == team.rank]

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
