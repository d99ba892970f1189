"""Where a result came from: the command, the versions and the files' hashes."""

import inspect
import os
import shlex
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

from mantlet.output import file_hash
from mantlet.report import Run

_PACKAGES = ("mantlet", "torch", "onnxruntime", "numpy", "scikit-learn", "ziglang")


@dataclass(frozen=True)
class Origin:
    command: str | None
    model: str | None
    data: str
    seed: int
    started: float = field(default_factory=time.monotonic)

    def finished(self, folder: Path, files: Iterable[str]) -> Run:
        return Run(
            self.command,
            self.model,
            self.data,
            self.seed,
            finished=f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
            seconds=time.monotonic() - self.started,
            versions={package: version(package) for package in _PACKAGES},
            sha256={name: file_hash(folder / name) for name in files},
        )


def name_of(source: Any) -> str:
    return _text(source) if _is_path(source) else f"a {type(source).__name__} in memory"


def command_line(function: Callable, arguments: Mapping[str, Any]) -> str | None:
    """The command that does what this call does, unless the model or data has no path."""
    words = ["mantlet", function.__name__]
    for name, parameter in inspect.signature(function).parameters.items():
        value = arguments[name]
        if name in ("model", "data") and not (value is None or _is_path(value)):
            return None
        if (text := _text(value)) != _text(parameter.default):
            words += [f"--{name.replace('_', '-')}"] * (name != "model")
            words += [text] * (value is not True)
    return shlex.join(words)


def _is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


def _text(value: Any) -> str:
    if isinstance(value, Iterable) and not isinstance(value, str):
        return ",".join(map(_text, value))
    # A file name need not be valid UTF-8, and the page must be.
    return str(value).encode(errors="backslashreplace").decode()
