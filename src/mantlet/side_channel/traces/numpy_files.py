"""Traces in `.npy` and `.npz` files."""

import math
import zipfile
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from mantlet.data.formats.arrays import npy_header
from mantlet.errors import InputError
from mantlet.side_channel.traces.recording import Recording, check_loadable, choose_traces, mapped


def open_npy(path: Path) -> Recording:
    with path.open("rb") as file:
        shape, is_fortran, dtype = npy_header(file)
        offset = file.tell()

    def read(start: int, stop: int) -> NDArray:
        if is_fortran:
            return np.array(np.load(path, mmap_mode="r")[start:stop], order="C")
        return mapped(path, offset, shape[1] * dtype.itemsize, start, stop).view(dtype)

    recording = Recording(str(path), shape, dtype, read)
    _check_length(recording, path.stat().st_size - offset)
    return recording


def open_npz(path: Path, wanted: str | None, files: ExitStack) -> Recording:
    archive = files.enter_context(zipfile.ZipFile(path))
    headers = {}
    for member in archive.namelist():
        if member.endswith(".npy"):
            with archive.open(member) as file:
                headers[member[:-4]] = npy_header(file)

    @cache
    def whole(name: str) -> NDArray:
        shape, _, dtype = headers[name]
        check_loadable(f"{path}:{name}", math.prod(shape) * dtype.itemsize)
        with archive.open(name + ".npy") as file:
            return np.lib.format.read_array(file, allow_pickle=False)

    chosen = choose_traces({name: header[0] for name, header in headers.items()}, path, wanted)
    stream = files.enter_context(archive.open(chosen + ".npy"))
    shape, is_fortran, dtype = npy_header(stream)
    offset = stream.tell()

    def read(start: int, stop: int) -> NDArray:
        if is_fortran:
            return whole(chosen)[start:stop]
        row_bytes = shape[1] * dtype.itemsize
        stream.seek(offset + start * row_bytes)
        content = stream.read((stop - start) * row_bytes)
        return np.frombuffer(content, dtype).reshape(stop - start, shape[1])

    metadata = {
        name: partial(whole, name)
        for name, header in headers.items()
        if name != chosen and header[0][:1] == shape[:1]
    }
    recording = Recording(f"{path}:{chosen}", shape, dtype, read, metadata)
    _check_length(recording, archive.getinfo(chosen + ".npy").file_size - offset)
    return recording


def _check_length(recording: Recording, found: int) -> None:
    needed = math.prod(recording.shape) * recording.dtype.itemsize
    if found != needed:
        fault = "is cut short" if found < needed else "holds more than it declares"
        raise InputError(
            f"{recording.origin} {fault}: shape {recording.shape} takes {needed:,} bytes, and it "
            f"has {found:,}"
        )
