"""Which of the two groups each trace is in: from a file, an array or the traces' metadata."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mantlet.data.samples import listed, preferred, reading
from mantlet.errors import InputError
from mantlet.progress import log
from mantlet.side_channel.traces.recording import Recording

_USUAL_NAMES = ("groups", "group", "tvla_set_index", "set", "fixed", "is_fixed")
_FIELD = re.compile(r"(.+?)(?:\[(\d+)(?::(\d+))?\])?", re.DOTALL)
_LEAST_FIXED_SHARE = 0.1


def find_groups(groups: Any, recording: Recording) -> NDArray[np.bool_]:
    """True for the second group: the higher of two values, or the random beside the fixed."""
    if groups is None:
        return _from_any_field(recording)
    if not isinstance(groups, str | os.PathLike):
        with reading("the groups", "an array"):
            return _partition(np.asarray(groups), "the groups array", recording)
    with reading(groups, "groups"):
        if Path(groups).is_file():
            return _partition(_from_file(Path(groups), recording), str(groups), recording)
    return _from_field(str(groups), recording)


def _from_file(path: Path, recording: Recording) -> NDArray:
    if path.suffix.lower() == ".npy":
        return np.load(path, mmap_mode="r")
    if path.suffix.lower() not in (".txt", ".csv"):
        raise InputError(f"{path} is not a kind of groups file: .npy, .txt or .csv")
    cells = re.findall(r'[^\s,;"]+', path.read_text("utf-8-sig"))
    has_header = len(cells) == recording.shape[0] + 1 and cells.count(cells[0]) == 1
    return np.array(cells[has_header:])


def _from_field(text: str, recording: Recording) -> NDArray[np.bool_]:
    """`NAME`, or some of its columns: `NAME[3]`, `NAME[0:16]`."""
    match = _FIELD.fullmatch(text)
    name, first, end = match.groups() if match else (text, None, None)
    spelled = {key.lower(): key for key in recording.metadata} | {k: k for k in recording.metadata}
    if (key := spelled.get(name) or spelled.get(name.lower())) is None:
        raise InputError(
            f"--groups {text} is neither a file nor a field of {recording.origin}, whose metadata "
            f"holds {listed(recording.metadata)}"
        )
    origin = f"{text} of {recording.origin}"
    with reading(origin, "groups"):
        values = recording.metadata[key]()
        if first:
            values = values.reshape(len(values), -1)
            stop = int(end or int(first) + 1)
            if not int(first) < stop <= values.shape[1]:
                raise InputError(f"{origin} is out of range: it has {values.shape[1]} columns")
            values = values[:, int(first) : stop]
        return _partition(values, origin, recording)


def _from_any_field(recording: Recording) -> NDArray[np.bool_]:
    if name := preferred(recording.metadata, _USUAL_NAMES):
        return _from_field(name, recording)
    found = {}
    for name in recording.metadata:
        with suppress(InputError):
            if (groups := _from_field(name, recording)).any():
                found[name] = groups
    if len({(groups ^ groups[0]).tobytes() for groups in found.values()}) != 1:
        fields = f" or one of {listed(recording.metadata)}" if recording.metadata else ""
        raise InputError(
            f"cannot tell the groups of {recording.origin}: give --groups with a file{fields}, or "
            "a second file of traces"
        )
    name, groups = next(iter(found.items()))
    log.info("The groups come from the field %r.", name)
    return groups


def _partition(values: NDArray, origin: str, recording: Recording) -> NDArray[np.bool_]:
    count = recording.shape[0]
    if values.size == count:
        values = values.reshape(-1)
    if values.shape[:1] != (count,) or not values.size:
        entries = len(values) if values.ndim else 1
        raise InputError(
            f"{recording.origin} has {count} traces, but {origin} has {entries} entries"
        )
    if values.dtype.kind not in "biufSU":
        raise InputError(f"{origin} holds {values.dtype}; groups are numbers or names")
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        raise InputError(f"{origin} holds NaN or an infinity")
    if values.ndim == 1 and values.dtype.kind not in "SU":
        second = values != values.min()
        if (values[second] == values.max()).all():
            return second
        raise InputError(f"{origin} must have two values, and has {listed(np.unique(values))}")
    rows = np.ascontiguousarray(values).reshape(count, -1)
    whole_rows = rows.view(f"V{rows[0].nbytes}").ravel()
    _, kinds, sizes = np.unique(whole_rows, return_inverse=True, return_counts=True)
    if len(sizes) <= 2:
        return kinds != 0
    runner_up, most = np.sort(sizes)[-2:]
    if most < _LEAST_FIXED_SHARE * count or runner_up > max(1, most // 10) or most < 2:
        raise InputError(
            f"{origin} has {len(sizes)} different values: neither two groups, nor one fixed value "
            "among random ones"
        )
    if values.ndim == 1 and len(sizes) - 1 < _LEAST_FIXED_SHARE * count:
        raise InputError(f"{origin} must have two values, and has {listed(np.unique(values))}")
    return kinds != sizes.argmax()
