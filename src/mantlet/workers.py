"""Shares one job among the processes that torchrun starts. Outside it, torch is never imported."""

import logging
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from mantlet import __version__
from mantlet.errors import CheckError, InputError
from mantlet.progress import log

T = TypeVar("T")

SILENT_SECONDS = 60.0
"""A worker from which nothing is heard for this long is lost."""

_PULSE_SECONDS = 1.0
_GRACE_SECONDS = 10.0
_NEVER = timedelta(days=20)  # a worker may compute for hours: the pulse tells if it is alive
_RUNNING, _FINISHED, _ABANDONED = range(3)


class LostWorker(CheckError):
    def __str__(self) -> str:
        return (
            "a worker was lost, so the job has stopped. Repeat the command, with any number of "
            "workers, to go on from its last checkpoint"
        )


class Team:
    """The workers of a job; here, one process. All must make the same calls in the same order."""

    rank, size = 0, 1
    on_this_machine = 1
    is_launched = False
    """Whether torchrun started the job, so that it can fail with no fault of its own."""

    @property
    def is_first(self) -> bool:
        """The first worker alone prints, writes outputs and keeps checkpoints."""
        return self.rank == 0

    def first(self, work: Callable[[], T]) -> T:
        """The first worker does `work`, and all get its result."""
        return work()

    def gather(self, value: T, to: int | None = None) -> list[T]:
        """Every worker's value, by rank. With `to`, that worker gets them and the others none."""
        return [value]

    def combine(
        self, copied: Sequence[Any], averaged: Sequence[Any] = (), share: float = 1
    ) -> None:
        """In place and in one exchange, tensors get the first worker's values, or their mean.

        `share` is this worker's weight in the mean.
        """

    def require_same(self, **digests: object) -> None:
        for what, digest in digests.items():
            found = self.gather(digest)
            for rank in (rank for rank, each in enumerate(found) if each != found[0]):
                raise InputError(
                    f"workers 0 and {rank} differ in their {what}. Give every worker the whole "
                    "job, which mantlet shares out; for a job each, use `with mantlet.alone():`"
                )


_team: ContextVar[Team | None] = ContextVar("team", default=None)


def current() -> Team:
    return _team.get() or Team()


def is_under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


@contextmanager
def alone() -> Iterator[Team]:
    """Inside, this process does each job by itself, even under torchrun. Also a decorator."""
    with _joining(Team()) as team:
        yield team


@contextmanager
def together() -> Iterator[Team]:
    """Inside, `current()` is all the workers, and an error on one is raised on each.

    Within another `together` or an `alone`, it changes nothing. Also a decorator.
    """
    loaded = sys.modules.get("torch.distributed")
    if team := _team.get():
        yield team
    elif (
        loaded.get_world_size() > 1
        if loaded and loaded.is_available() and loaded.is_initialized()
        else is_under_torchrun() and int(os.environ.get("WORLD_SIZE", 1)) > 1
    ):
        with _Group().connected() as team, _joining(team):
            yield team
    else:
        team = Team()
        team.is_launched = is_under_torchrun()
        with _joining(team):
            yield team


@contextmanager
def in_turn(folder: Path) -> Iterator[None]:
    """For workers that each write there by themselves. It waits for none that never comes."""
    with ExitStack() as stack:
        if is_under_torchrun():
            with suppress(ImportError, OSError):  # not every system locks a folder
                import fcntl

                stack.callback(os.close, handle := os.open(folder, os.O_RDONLY))
                fcntl.flock(handle, fcntl.LOCK_EX)
        yield


@contextmanager
def _joining(team: Team) -> Iterator[Team]:
    token = _team.set(team)
    try:
        yield team
    finally:
        _team.reset(token)


class _Group(Team):
    """Has process groups of its own, so that it never disturbs those of the caller's script."""

    is_launched = True

    def __init__(self) -> None:
        import torch
        from torch import distributed

        self._torch, self._dist = torch, distributed
        self.on_this_machine = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        self._state, self._has_ended, self._is_lost = _RUNNING, threading.Event(), False
        self._error_is_known = False

    def first(self, work: Callable[[], T]) -> T:
        box: list[Any] = [work() if self.is_first else None]
        with self._exchange():
            self._dist.broadcast_object_list(box, 0, self._objects)
        return box[0]

    def gather(self, value: T, to: int | None = None) -> list[T]:
        values: list[Any] = [None] * self.size * (to in (None, self.rank))
        with self._exchange():
            if to is None:
                self._dist.all_gather_object(values, value, self._objects)
            else:
                self._dist.gather_object(value, values or None, to, self._objects)
        return values

    def combine(
        self, copied: Sequence[Any], averaged: Sequence[Any] = (), share: float = 1
    ) -> None:
        tensors = [tensor.detach() for tensor in (*averaged, *copied)]
        sizes = [tensor.numel() for tensor in tensors]
        flat, end = self._torch.cat([t.flatten() for t in tensors]), sum(sizes[: len(averaged)])
        flat[:end] *= share
        if not self.is_first:
            flat[end:] = 0
        with self._exchange():
            self._dist.all_reduce(flat, group=self._tensors)
        for tensor, values in zip(tensors, flat.split(sizes), strict=True):
            tensor.copy_(values.view(tensor.shape))

    @contextmanager
    def connected(self) -> Iterator[Team]:
        with ExitStack() as stack:
            self._connect(stack)
            log.addFilter(self._is_shown)
            stack.callback(log.removeFilter, self._is_shown)
            (pulse := threading.Thread(target=self._watch, daemon=True)).start()
            try:
                try:
                    self.require_same(releases=__version__)
                    yield self
                except Exception as error:
                    if not (self._error_is_known or self._is_lost):
                        self._check_in(error)
                    raise
                self._check_in()
            except KeyboardInterrupt:
                self._state = _ABANDONED
                if self._is_lost:
                    raise LostWorker from None
                raise
            finally:
                self._state = self._state or _FINISHED
                self._has_ended.set()
                pulse.join()

    def _connect(self, stack: ExitStack) -> None:
        dist, cuda = self._dist, self._torch.cuda

        def new_group(backend: str) -> Any:
            group = dist.new_group(backend=backend, timeout=_NEVER)
            stack.callback(dist.destroy_process_group, group)
            return group

        waiting = "Waiting for the other workers. Each must make this call, unless it is in %s."
        notice = threading.Timer(3 * _GRACE_SECONDS, log.warning, [waiting, "mantlet.alone()"])
        notice.start()
        try:
            if not dist.is_initialized():
                store, rank, size = _rendezvous()
                # torchrun's store outlives a job, and a restart: each needs keys of its own.
                number = (store.add(f"mantlet/{size}", 1) - 1) // size
                store = dist.PrefixStore(f"mantlet/{size}/{number}", store)
                stack.callback(setattr, sys, "excepthook", sys.excepthook)
                dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
                stack.callback(dist.destroy_process_group)
                if cuda.is_available():
                    cuda.set_device(int(os.environ["LOCAL_RANK"]) % cuda.device_count())
            self._pulse = dist.new_group(backend="gloo")  # with PyTorch's limit on the wait
            stack.callback(dist.destroy_process_group, self._pulse)
            self._objects = self._tensors = new_group("gloo")
        except RuntimeError as error:
            raise CheckError(f"the workers could not meet: {error}") from error
        finally:
            notice.cancel()
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        # NCCL wants a GPU for each worker. Gloo takes any tensors.
        has_gpu = dist.is_nccl_available() and cuda.device_count() >= self.on_this_machine
        if all(self.gather(has_gpu)):
            self._tensors = new_group("nccl")

    def _is_shown(self, record: logging.LogRecord) -> bool:
        return self.is_first or self._is_lost

    @contextmanager
    def _exchange(self) -> Iterator[None]:
        self._check_in()
        with self._noticing_loss():
            yield

    def _check_in(self, error: Exception | None = None) -> None:
        """Opens every exchange, so that a worker which has failed can answer with its error."""
        failures = self._torch.tensor(int(error is not None))
        reports: list[Any] = [None] * self.size
        with self._noticing_loss():
            self._dist.all_reduce(failures, group=self._objects)
            if not failures:
                return
            is_ours = isinstance(error, InputError | CheckError)
            kind = InputError if isinstance(error, InputError | OSError) else CheckError
            report = error and (kind, f"worker {self.rank}: {error if is_ours else repr(error)}")
            self._dist.all_gather_object(reports, report, self._objects)
        self._error_is_known = True
        if error is None:
            kind, message = next(filter(None, reports))
            raise kind(message)

    @contextmanager
    def _noticing_loss(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            self._is_lost, self._state = True, _ABANDONED
            raise LostWorker from error

    def _watch(self) -> None:
        """Hears from all workers every second, and stops this one if another has gone."""
        state = self._torch.tensor(_RUNNING)
        try:
            while state == _RUNNING:
                self._has_ended.wait(_PULSE_SECONDS)
                state.fill_(self._state)
                beat = self._dist.all_reduce(state, self._dist.ReduceOp.MAX, self._pulse, True)
                beat.wait(timedelta(seconds=SILENT_SECONDS))
            if state == _FINISHED:
                return
        except RuntimeError:
            pass
        self._is_lost = True
        if not self._has_ended.wait(_PULSE_SECONDS):
            os.kill(os.getpid(), signal.SIGINT)  # it is computing, and should unwind
        if not (self._has_ended.wait(_GRACE_SECONDS) and beat.is_completed()):
            # Nothing can end a wait for a machine that has fallen silent.
            log.error("%s", LostWorker())
            os._exit(1)


@cache
def _rendezvous() -> tuple[Any, int, int]:
    from torch import distributed

    return next(distributed.rendezvous("env://"))
