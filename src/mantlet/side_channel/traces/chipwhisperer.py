"""ChipWhisperer projects: a `.cwp` file lists segments, each a set of `.npy` files."""

import itertools
import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from mantlet.errors import InputError
from mantlet.side_channel.traces.numpy_files import open_npy
from mantlet.side_channel.traces.recording import Recording

_FIELDS = {"textin": "textin.npy", "textout": "textout.npy", "key": "keylist.npy"}


@dataclass(frozen=True)
class _Segment:
    prefix: str
    count: int
    """From the settings: the arrays are allocated ahead, and their last rows are no traces."""
    traces: Recording


def open_project(path: Path) -> Recording:
    settings = _settings(path)
    segments = [
        _segment(path.parent / value.replace("\\", "/"))
        for key, value in settings.items()
        if re.fullmatch(r"tracefile\d+", key)
        and settings.get(key.replace("tracefile", "enabled"), "true").lower() == "true"
    ]
    if not any(segments):
        raise InputError(f"{path} lists no traces")
    return _joined(path, [segment for segment in segments if segment])


def _joined(path: Path, segments: list[_Segment]) -> Recording:
    kinds = {(segment.traces.shape[1], segment.traces.dtype) for segment in segments}
    if len(kinds) > 1:
        raise InputError(f"the segments of {path} differ in their traces' length or type")
    samples, dtype = kinds.pop()
    edges = [0, *itertools.accumulate(segment.count for segment in segments)]

    def read(start: int, stop: int) -> NDArray:
        pieces = [
            segment.traces.read(max(start, first) - first, min(stop, end) - first)
            for segment, (first, end) in zip(segments, itertools.pairwise(edges), strict=True)
            if first < stop and start < end
        ]
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    def field(name: str) -> NDArray:
        return np.concatenate(
            [np.load(s.prefix + name, mmap_mode="r")[: s.count] for s in segments]
        )

    metadata = {
        key: partial(field, name)
        for key, name in _FIELDS.items()
        if all(Path(segment.prefix + name).is_file() for segment in segments)
    }
    return Recording(str(path), (edges[-1], samples), dtype, read, metadata)


def _segment(config: Path) -> _Segment | None:
    settings = _settings(config)
    if "prefix" not in settings or not settings.get("numtraces", "").isdigit():
        raise InputError(f"{config} lacks the prefix or the number of its traces")
    prefix, count = str(config.parent / settings["prefix"]), int(settings["numtraces"])
    if not count:
        return None
    traces = open_npy(_existing(Path(prefix + "traces.npy")))
    if traces.shape[0] < count:
        raise InputError(
            f"{traces.origin} is cut short: it has {traces.shape[0]} of {count} traces"
        )
    return _Segment(prefix, count, traces)


def _settings(path: Path) -> dict[str, str]:
    lines = _existing(path).read_text("utf-8-sig", errors="replace").splitlines()
    pairs = (line.partition("=") for line in lines)
    return {key.strip().lower(): value.strip().strip('"') for key, _, value in pairs}


def _existing(path: Path) -> Path:
    if not path.is_file():
        raise InputError(f"the project's file {path} is missing")
    return path
