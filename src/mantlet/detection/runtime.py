"""Detection beside inference, from a job queue on a pool of threads (Joo, Kim and Kim, 2022)."""

import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mantlet.detection.jobs import Engine, Piece, Values, on_onnxruntime, on_pytorch, stages
from mantlet.errors import InputError
from mantlet.network import INPUT, read_guarded
from mantlet.network.runner import as_batch


@dataclass(frozen=True)
class Verdict:
    logits: NDArray[np.float32]
    score: NDArray[np.float32]
    """NaN where a detector failed."""
    flag: NDArray[np.bool_]
    errors: tuple[BaseException, ...]
    """Of the detectors that failed. Any one raises the flag for the whole batch."""
    lag: float
    """Seconds from the logits to the last detector's answer: the paper's t_diff."""


class Monitor:
    """Runs a guarded model in the caller's thread and its detectors on `workers` others.

        with Monitor("guarded.onnx") as monitor:
            verdict = monitor(x)

    Any number of threads may call it. When `queue` jobs are waiting, inference waits too.
    `device` names a PyTorch device, such as "cuda"; without it onnxruntime does the work.
    """

    def __init__(
        self, model: Any, *, workers: int | None = None, queue: int = 64, device: str | None = None
    ) -> None:
        workers = max((os.cpu_count() or 1) - 1, 1) if workers is None else workers
        if min(workers, queue) < 1:
            raise InputError(f"workers and queue must be 1 or more, and are {workers} and {queue}")
        if (guarded := read_guarded(model)) is None:
            raise InputError("the model has no detector: run guard on it first")
        engine, self._logits, self._alarms = _engine(device), guarded.logits, guarded.alarms
        self._shape = guarded.joint.input_shape
        self._stages = [
            (engine(stage.layers), [_Job(job, engine) for job in stage.jobs])
            for stage in stages(guarded)
        ]
        self._pool = ThreadPoolExecutor(workers, "mantlet-guard")
        self._places = threading.BoundedSemaphore(workers + queue)
        self._state, self._callers, self._is_closed = threading.Condition(), 0, False

    def __call__(self, x: ArrayLike) -> Verdict:
        batch = np.array(as_batch(np.asarray(x), self._shape), np.float32, order="C")
        with self._state:
            if self._is_closed:
                raise RuntimeError("the monitor is closed")
            self._callers += 1
        try:
            return self._check(batch)
        finally:
            with self._state:
                self._callers -= 1
                self._state.notify_all()

    def close(self) -> None:
        """Lets the calls that have begun finish, and then ends the threads."""
        with self._state:
            self._is_closed = True
            self._state.wait_for(lambda: not self._callers)
        self._pool.shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _check(self, batch: NDArray) -> Verdict:
        values: dict[str, Any] = {INPUT: batch}
        promised: dict[str, Future[Values]] = {}
        for infer, jobs in self._stages:
            values |= infer(values)
            inferred = time.perf_counter()
            for job in jobs:
                given = {name: promised.get(name) or values[name] for name in job.inputs}
                promised |= dict.fromkeys(job.outputs, self._submit(partial(job, given)))
        errors = dict.fromkeys(e for a in self._alarms if (e := promised[a].exception()))
        lag = time.perf_counter() - inferred
        logits, score = _array(values[self._logits]), np.full(len(batch), np.nan, np.float32)
        if not errors:
            score = np.max([_array(promised[a].result()[a])[:, 0] for a in self._alarms], axis=0)
        # A ReLU or a pool can swallow a NaN before any detector sees it.
        score[~np.isfinite(batch).all(tuple(range(1, batch.ndim)))] = np.nan
        return Verdict(logits, score, ~(score <= 0), tuple(errors), lag)

    def _submit(self, work: Callable[[], Values]) -> Future[Values]:
        self._places.acquire()
        try:
            future = self._pool.submit(work)
        except BaseException:
            self._places.release()
            raise
        future.add_done_callback(lambda _: self._places.release())
        return future


class _Job:
    def __init__(self, piece: Piece, engine: Engine) -> None:
        self.inputs, self.outputs, self._run = piece.inputs, piece.outputs, engine(piece)

    def __call__(self, given: Values) -> Values:
        """The queue is first in, first out, so a job that this one waits for has begun."""
        return self._run(
            {n: v.result()[n] if isinstance(v, Future) else v for n, v in given.items()}
        )


def _engine(device: str | None) -> Engine:
    if device is None:
        return on_onnxruntime
    import torch

    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"PyTorch cannot use the device {device!r}: {error}") from error
    return partial(on_pytorch, torch.device(device))


def _array(value: Any) -> NDArray:
    return value if isinstance(value, np.ndarray) else value.cpu().numpy()
