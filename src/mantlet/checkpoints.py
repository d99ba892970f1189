"""The files from which a killed job resumes: arrays and JSON in a zip, with no pickle."""

import hashlib
import json
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from mantlet import __version__, workers
from mantlet.errors import CheckError, InputError
from mantlet.output import MARK, new_file
from mantlet.progress import log
from mantlet.results import check_format

T = TypeVar("T")

STATE_FORMAT = 1

_SHARE_FOR_SAVING = 0.05  # of a job's time, at most


def digest_of(settings: object, arrays: Iterable[NDArray], digits: int = 12) -> str:
    digest = hashlib.sha256(repr(settings).encode())
    for array in arrays:
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()[:digits]


def state_path(beside: Path, digest: str) -> Path:
    """Named after the job, so that no other job resumes from it or overwrites it."""
    return beside.with_name(f"{beside.name}.{digest}.checkpoint")


def save_state(path: Path, state: Any) -> None:
    """`state` is what JSON holds, with arrays or tensors anywhere in it."""
    arrays: dict[str, Any] = {MARK: STATE_FORMAT}

    def set_aside(array: Any) -> dict[str, str]:
        name = f"tensor{len(arrays)}"
        arrays[name] = array if isinstance(array, np.ndarray) else array.numpy(force=True)
        return {"tensor": name}

    arrays["state"] = json.dumps(state, default=set_aside)
    with new_file(path) as scratch, scratch.open("wb") as file:
        np.savez(file, **arrays)


def load_state(path: Path, convert: Callable[[NDArray], Any] = np.asarray) -> Any:
    """None if there is no such file. Each array goes through `convert`."""

    def restore(found: dict[str, Any]) -> Any:
        return convert(arrays[found["tensor"]]) if list(found) == ["tensor"] else found

    if not path.exists():
        return None
    log.info("Resuming from %s.", path)
    try:
        with path.open("rb") as file, np.load(file) as arrays:
            check_format(path, int(arrays[MARK]), STATE_FORMAT)
            return json.loads(str(arrays["state"]), object_hook=restore)
    except InputError:
        raise
    except Exception as error:  # NumPy and zipfile raise a dozen kinds
        raise InputError(f"{path} is damaged: delete it to start the job again") from error


class Journal:
    """The results of a job's steps. A job that is started again reads back those that it finished.

    Which step comes next may depend on the earlier results, but not on the number of workers.
    """

    def __init__(self, path: Path | None = None, finished: Iterable[Any] = ()) -> None:
        self._path, self.results = path, list(finished)
        self._next, self._save_after = 0, 0.0

    def step(self, work: Callable[[], T]) -> T:
        """`work` gives every worker the same result, which `save_state` can hold."""
        if self._next < len(self.results):
            result = self.results[self._next]
        else:
            result = work()
            if not self._path:
                return result
            self.results.append(result)
            self.save()
        self._next += 1
        return result

    def save(self) -> None:
        if self._path and (started := time.monotonic()) >= self._save_after:
            save_state(self._path, self.results)
            took = (time.monotonic() - started) * bool(self.results)
            self._save_after = started + took / _SHARE_FOR_SAVING


@contextmanager
def journal_of(task: str, digest: Callable[[], str]) -> Iterator[Journal]:
    """Kept in the first worker's current folder, until the job is done.

    Outside torchrun a job starts no journal, but goes on with one that it finds.
    """
    team, stem, path = workers.current(), Path(f"mantlet-{task}"), None
    if team.is_first and (team.is_launched or any(Path().glob(f"{stem}.*.checkpoint"))):
        path = state_path(stem, digest_of((__version__, digest()), ())).absolute()
    finished = team.first(lambda: path and load_state(path))
    if path and finished is None:
        path = _started(path) if team.is_launched else None
    journal = Journal(path, finished or ())
    try:
        yield journal
    except (InputError, CheckError) as error:
        if path and not journal.results and not isinstance(error, workers.LostWorker):
            path.unlink(missing_ok=True)
        raise
    if path:
        path.unlink(missing_ok=True)


def _started(path: Path) -> Path | None:
    try:
        Journal(path).save()
    except (InputError, OSError) as error:
        log.warning("This job cannot be resumed if it fails: %s", error)
        return None
    log.info("Finished work is kept in %s until the job is done.", path)
    return path
