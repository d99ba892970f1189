"""Where a result came from: the command, the versions, the hashes, and the warnings on the way."""

import inspect
import json
import logging
import os
import platform
import shlex
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from mantlet.checkpoints import digest_of
from mantlet.data import Dataset
from mantlet.output import file_hash
from mantlet.packing import packed
from mantlet.progress import log
from mantlet.report import Run

TEST_SAMPLES, TRAINING_SAMPLES = "The test samples, decoded", "The training samples, decoded"

_PACKAGES = ("mantlet", "torch", "onnxruntime", "numpy", "scikit-learn", "ziglang")
_SOURCES = "model", "data", "capture", "groups", "control", "control_groups"


@dataclass(frozen=True)
class Origin:
    command: str | None
    model: str | None
    data: str | None
    seed: int
    inputs: dict[str, str] = field(default_factory=dict)
    started: float = field(default_factory=time.monotonic)

    def add_file(self, source: Any) -> None:
        if is_path(source) and Path(source).is_file():
            self.inputs[_text(source)] = file_hash(Path(source))

    def add_samples(self, dataset: Dataset, title: str) -> None:
        split = dataset.test if title == TEST_SAMPLES else dataset.train
        # Baselines keep this hash, so it must not change from one release to the next.
        arrays = split.x, split.y, dataset.domain.low, dataset.domain.high, dataset.domain.eps_unit
        self.inputs[title] = digest_of(split.x.shape, arrays, 64)

    def finished(self, sha256: Mapping[str, str], reused: Iterable[str] = ()) -> Run:
        return Run(
            self.command,
            self.model,
            self.data,
            self.seed,
            finished=f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
            seconds=time.monotonic() - self.started,
            versions=versions(),
            inputs=self.inputs,
            sha256=sha256,
            reused=tuple(reused),
        )


@cache
def versions() -> dict[str, str]:
    return {name: version(name) for name in _PACKAGES} | {"python": platform.python_version()}


def digest(value: Any) -> str:
    """The SHA-256 of whatever `packed` takes."""
    arrays: dict[str, Any] = {}
    index = json.dumps(packed(value, arrays, lambda kind: kind.__name__))
    shapes = [(array.dtype.str, array.shape) for array in arrays.values()]
    return digest_of((index, shapes), arrays.values(), 64)


@contextmanager
def noting() -> Iterator[list[str]]:
    """Collects the warnings given meanwhile, since whoever reads a report has not seen them."""
    notices: list[str] = []

    def note(record: logging.LogRecord) -> bool:
        if record.levelno == logging.WARNING and record.getMessage() not in notices:
            notices.append(record.getMessage())
        return True

    log.addFilter(note)
    try:
        yield notices
    finally:
        log.removeFilter(note)


def name_of(source: Any) -> str | None:
    if source is None:
        return None
    return _text(source) if is_path(source) else f"a {type(source).__name__} in memory"


def command_line(function: Callable, arguments: Mapping[str, Any]) -> str | None:
    """The command that does what this call does, unless an input has no path."""
    words = ["mantlet", function.__name__]
    for name, parameter in inspect.signature(function).parameters.items():
        value = arguments[name]
        is_repeated = isinstance(value, list | tuple) and all(map(is_path, value))
        if name in _SOURCES and not (value is None or is_repeated or is_path(value)):
            return None
        for item in value if is_repeated else [value]:
            if (text := _text(item)) != _text(parameter.default):
                words += [f"--{name.replace('_', '-')}"] * (name != "model")
                words += [text] * (item is not True)
    return shlex.join(words)


def is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


def _text(value: Any) -> str:
    if isinstance(value, Iterable) and not isinstance(value, str):
        return ",".join(map(_text, value))
    # A file name need not be valid UTF-8, and the page must be.
    return str(value).encode(errors="backslashreplace").decode()
