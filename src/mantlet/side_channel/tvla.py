"""Test vector leakage assessment of measured traces."""

import math
import os
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mantlet.errors import InputError
from mantlet.progress import Progress
from mantlet.side_channel.statistics import FALSE_ALARM_RATE, Moments, threshold, welch_t
from mantlet.side_channel.traces.groups import find_groups
from mantlet.side_channel.traces.opening import open_traces
from mantlet.side_channel.traces.recording import Recording
from mantlet.side_channel.traces.sums import PowerSums

CERTAIN = 1e9
"""Stands for an infinite t, which JSON cannot hold."""

# Values from which the kernel repays compiling. Whoever holds an array is likely to call again.
_COMPILE_FOR_FILE, _COMPILE_FOR_ARRAY = 2**25, 2**22
_KERNEL = "mantlet.side_channel.traces.kernel"
_BLOCK_BYTES = 2**26
_STEPS = 10
_CACHED_COLUMNS = 8192

_Stream = tuple[Recording, NDArray[np.bool_]]
"""Traces, and whether each is in the second group."""


@dataclass(frozen=True)
class Verdict:
    leaks: bool
    max_abs_t: float
    peak_sample: int
    leaking_samples: int
    t: NDArray[np.float64]
    """Welch's t at each sample: the first group less the second."""


@dataclass(frozen=True)
class Step:
    """The largest |t| over the first `traces` traces."""

    traces: int
    max_abs_t: float
    second_order_max_abs_t: float


@dataclass(frozen=True)
class Tvla(Verdict):
    """The inherited fields are the first-order test, over all traces."""

    traces: int
    samples: int
    group_sizes: tuple[int, int]
    threshold: float
    growth: tuple[Step, ...]
    second_order: Verdict
    """Compares the groups' variances. Two shares are expected to fail it."""


def tvla(traces: Any, random: Any = None, *, groups: Any = None) -> Tvla:
    """Welch's t-test between two groups of traces, at first and second order, in one pass.

    `traces` is a file or an array, with one trace a row. `groups` is a file, an array or the name
    of a field of the traces' metadata. Or `traces` is the fixed group and `random` the other.
    """
    with ExitStack() as files:
        streams = _open(traces, random, groups, files)
        count = sum(len(in_second) for _, in_second in streams)
        second = sum(int(np.count_nonzero(in_second)) for _, in_second in streams)
        if min(count - second, second) < 2:
            raise InputError(
                f"each group needs at least two traces, and they have {count - second} and {second}"
            )
        samples = streams[0][0].shape[1]
        limit = threshold(samples, min(count - second, second))
        growth = []
        with np.errstate(over="ignore", invalid="ignore"):
            for sums in _accumulate(streams, count, files):
                if min(sums.counts) >= 2 and sum(sums.counts) < count:
                    growth.append(
                        Step(sum(sums.counts), *(_peak(sums, samples, n) for n in (1, 2)))
                    )
        first_order, second_order = (_verdict(sums, samples, order, limit) for order in (1, 2))
    if not first_order.t.any() and not any(m.variance.any() for m in sums.moments(1, slice(None))):
        raise InputError("all the traces are identical, so nothing was measured; check the capture")
    return Tvla(
        **vars(first_order),
        traces=count,
        samples=samples,
        group_sizes=(count - second, second),
        threshold=limit,
        growth=(*growth, Step(count, first_order.max_abs_t, second_order.max_abs_t)),
        second_order=second_order,
    )


def _open(traces: Any, random: Any, groups: Any, files: ExitStack) -> list[_Stream]:
    first = open_traces(traces, files)
    if random is None:
        return [(first, find_groups(groups, first))]
    if groups is not None:
        raise InputError("give either --groups or a second file of traces, not both")
    second = open_traces(random, files)
    if first.shape[1] != second.shape[1]:
        raise InputError(
            f"traces have {first.shape[1]} samples in {first.origin}, but {second.shape[1]} in "
            f"{second.origin}"
        )
    return [(first, np.zeros(first.shape[0], bool)), (second, np.ones(second.shape[0], bool))]


def _accumulate(streams: list[_Stream], count: int, files: ExitStack) -> Iterator[PowerSums]:
    """Yields the sums each time the number of traces has doubled, and last for all of them."""
    recording = streams[0][0]
    samples = recording.shape[1]
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    compiled = count * samples >= (_COMPILE_FOR_ARRAY if recording.in_memory else _COMPILE_FOR_FILE)
    sums = PowerSums(
        samples,
        files.enter_context(ThreadPoolExecutor(cores)),
        cores,
        compiled or _KERNEL in sys.modules,
    )
    values = _BLOCK_BYTES // recording.dtype.itemsize
    progress = Progress("Testing traces", count)
    steps = min(_STEPS, max(1, count.bit_length() - 4))
    for halvings in reversed(range(steps)):
        for recording, in_second in streams:
            stop = len(in_second) >> halvings
            start = stop >> 1 if halvings < steps - 1 else 0
            for first, block in recording.blocks(start, stop, values):
                sums.add(block, in_second[first : first + len(block)])
                progress.advance(len(block))
                if not sums.is_finite():
                    raise InputError(_describe_fault(recording, first, block))
        yield sums


def _describe_fault(recording: Recording, first: int, block: NDArray) -> str:
    faults = ~np.isfinite(block)
    if not faults.any():
        return f"{recording.origin} has values as large as {np.abs(block).max():g}; rescale them"
    trace, sample = np.unravel_index(faults.argmax(), block.shape)
    value = "NaN" if np.isnan(block[trace, sample]) else "an infinity"
    return f"{recording.origin} has {value} in trace {first + trace}, at sample {sample}"


def _pieces(
    sums: PowerSums, samples: int, order: int
) -> Iterator[tuple[NDArray, Moments, Moments]]:
    """Welch's t and the moments behind it, a cacheful of samples at a time."""
    # Two constant groups differ by chance if traces are few: in 2 of the ways to deal them out.
    deals = math.lgamma(sum(sums.counts) + 1) - sum(math.lgamma(n + 1) for n in sums.counts)
    infinity = CERTAIN if deals > math.log(2 * samples / FALSE_ALARM_RATE) else 0.0
    for start in range(0, samples, _CACHED_COLUMNS):
        a, b = sums.moments(order, slice(start, start + _CACHED_COLUMNS))
        t = welch_t(a, b)
        if (infinite := np.isinf(t)).any():
            t[infinite] = np.sign(t[infinite]) * infinity
        yield t, a, b


def _peak(sums: PowerSums, samples: int, order: int) -> float:
    return max(float(np.abs(t).max()) for t, _, _ in _pieces(sums, samples, order))


def _verdict(sums: PowerSums, samples: int, order: int, limit: float) -> Verdict:
    """A sample leaks where Student's t passes its own limit as well as Welch's.

    For groups of one size that follows. Otherwise a small group that happens to miss a rare value,
    as at a clipped sample, has too low a variance, and Welch's t alone is far too large.
    """
    pooled_limit = threshold(samples, sum(sums.counts) - 1)
    curve, leaking = [], 0
    for t, a, b in _pieces(sums, samples, order):
        curve.append(t)
        over = np.flatnonzero(np.abs(t) > limit)
        scatter = (a.count - 1) * a.variance[over] + (b.count - 1) * b.variance[over]
        error = np.sqrt(scatter / (a.count + b.count - 2) * (1 / a.count + 1 / b.count))
        leaking += int((np.abs(a.mean[over] - b.mean[over]) > pooled_limit * error).sum())
    t = np.concatenate(curve)
    peak = int(np.abs(t).argmax())
    return Verdict(leaking > 0, abs(float(t[peak])), peak, leaking, t)
