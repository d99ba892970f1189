"""Finds the reader for a source of traces."""

import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from mantlet.data.samples import reading
from mantlet.errors import InputError
from mantlet.side_channel.traces.chipwhisperer import open_project
from mantlet.side_channel.traces.hdf5 import open_hdf5
from mantlet.side_channel.traces.numpy_files import open_npy, open_npz
from mantlet.side_channel.traces.recording import Recording
from mantlet.side_channel.traces.riscure import open_trs

_CONTAINERS = {".npz": open_npz, **dict.fromkeys((".h5", ".hdf5", ".hdf", ".ets"), open_hdf5)}
_PLAIN = {".npy": open_npy, ".trs": open_trs, ".cwp": open_project}


def open_traces(source: Any, files: ExitStack) -> Recording:
    """`source` is an array or a path; `FILE:NAME` picks one array of several."""
    if not isinstance(source, str | os.PathLike):
        with reading("the traces", "an array"):
            array = (
                source if isinstance(getattr(source, "dtype", 0), np.dtype) else np.asarray(source)
            )
        return Recording(
            "the array", array.shape, array.dtype, lambda a, b: array[a:b], in_memory=True
        )
    with reading(source, "traces"):
        path, wanted = Path(source), None
        file, _, name = str(source).rpartition(":")
        if not path.exists() and Path(file).suffix.lower() in _CONTAINERS:
            path, wanted = Path(file), name
        if not path.exists():
            raise InputError(f"{path} does not exist")
        if path.is_dir():
            path = _project_in(path)
        suffix = path.suffix.lower()
        if suffix in _CONTAINERS:
            return _CONTAINERS[suffix](path, wanted, files)
        if suffix in _PLAIN:
            return _PLAIN[suffix](path)
    raise InputError(f"{path} is not a kind of trace file: {', '.join([*_PLAIN, *_CONTAINERS])}")


def _project_in(folder: Path) -> Path:
    projects = list(folder.glob("[!.]*.[cC][wW][pP]"))
    if len(projects) != 1:
        raise InputError(
            f"{folder} holds {len(projects)} ChipWhisperer projects; name a trace file"
        )
    return projects[0]
