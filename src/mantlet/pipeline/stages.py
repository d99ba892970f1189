"""Keeps each finished stage of `harden`, so that a killed or repeated run does no work twice.

A result is named after everything that went into it, mantlet's own code included.
"""

import dataclasses
import shutil
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import mantlet
from mantlet.checkpoints import load_state, save_state, state_path
from mantlet.errors import InputError
from mantlet.output import file_hash, resumable_at
from mantlet.packing import packed, unpacked
from mantlet.pipeline.origin import digest, noting, versions
from mantlet.progress import log

KEPT_IN = ".stages"

Result = TypeVar("Result")


class Stages:
    """Results lie beside `out` while the job runs, and in it once that is written."""

    def __init__(self, out: str | Path, reuse: bool) -> None:
        self._out, self._reuse, self.beside = Path(out), reuse, resumable_at(out)
        self._files: dict[str, Path] = {}
        self.reused: list[str] = []

    def result(self, stage: str, inputs: Any, compute: Callable[[], Result]) -> Result:
        """A fresh result is read back too, so that a resumed job goes on from the same values."""
        name = f"{stage}-{digest((_code(), versions(), inputs))[:16]}"
        for file in (self._unfinished(name), self._out / KEPT_IN / name) * self._reuse:
            if file.is_file():
                result, notices = _read(file)
                self._files[name] = file
                self.reused.append(stage)
                for notice in notices:
                    log.warning("%s", notice)
                return result
        with noting() as notices:
            result = compute()
        self._files[name] = self._unfinished(name)
        return _write(self._files[name], (result, notices))[0]

    def copy_to(self, folder: Path) -> None:
        (folder / KEPT_IN).mkdir()
        for name, file in self._files.items():
            shutil.copyfile(file, folder / KEPT_IN / name)

    def forget(self) -> None:
        """For when the folder is safely written."""
        for name in self._files:
            self._unfinished(name).unlink(missing_ok=True)

    def _unfinished(self, name: str) -> Path:
        return state_path(self.beside, name)


@cache
def _code() -> str:
    files = Path(mantlet.__file__).parent.rglob("*.*")
    return digest([file_hash(file) for file in sorted(files) if "__pycache__" not in file.parts])


def _write(path: Path, value: Any) -> Any:
    arrays: dict[str, Any] = {}
    index = packed(value, arrays, lambda kind: f"{kind.__module__}:{kind.__name__}")
    save_state(path, {"index": index, "arrays": arrays})
    return unpacked(index, arrays, _kind_of)


def _read(path: Path) -> Any:
    state = load_state(path)
    try:
        return unpacked(state["index"], state["arrays"], _kind_of)
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is damaged: delete it to run its stage again") from error


def _kind_of(name: str) -> type:
    """Only mantlet's own dataclasses, so that a file cannot name a function to call."""
    module, _, attribute = name.partition(":")
    kind = getattr(sys.modules[module], attribute)
    if not (module.startswith("mantlet.") and dataclasses.is_dataclass(kind)):
        raise TypeError(name)
    return kind  # type: ignore[return-value]
