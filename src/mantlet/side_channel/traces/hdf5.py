"""Traces in HDF5: eShard's `.ets`, ASCAD's layout, or any table with one trace a row."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mantlet.errors import InputError
from mantlet.side_channel.traces.recording import Recording, check_loadable, choose_traces

_CHUNK_CACHE_BYTES = 2**28


def open_hdf5(path: Path, wanted: str | None, files: ExitStack) -> Recording:
    import h5py

    file = files.enter_context(h5py.File(path, "r", rdcc_nbytes=_CHUNK_CACHE_BYTES))
    arrays: dict[str, Any] = {}

    def collect(name: str, item: Any) -> None:
        if isinstance(item, h5py.Dataset) and item.shape:
            arrays[name] = item

    file.visititems(collect)
    chosen = choose_traces({name: array.shape for name, array in arrays.items()}, path, wanted)
    traces = arrays.pop(chosen)
    # HDF5 reads what was never written as zeros, which would pass for clean traces.
    is_stored_here = not traces.is_virtual and not traces.external
    if is_stored_here and traces.size and not _is_written(traces):
        raise InputError(f"{path}:{chosen} is cut short: some of its traces were never written")
    home = chosen[: chosen.rfind("/") + 1]
    metadata = {}
    for name, array in arrays.items():
        if name.startswith(home) and array.shape[0] == traces.shape[0]:
            for column in array.dtype.names or [None]:
                short = column or name.removeprefix(home).removeprefix("metadata/")
                metadata[short] = partial(_field, array, column, f"{path}:{name}")
    return Recording(
        f"{path}:{chosen}",
        traces.shape,
        traces.dtype,
        lambda start, stop: traces[start:stop],
        metadata,
    )


def _is_written(array: Any) -> bool:
    if array.chunks is None:
        return bool(array.id.get_storage_size())
    counts = (-(-size // chunk) for size, chunk in zip(array.shape, array.chunks, strict=True))
    return bool(array.id.get_num_chunks() >= np.prod(list(counts), dtype=float))


def _field(array: Any, column: str | None, origin: str) -> NDArray:
    check_loadable(origin, array.size * (array.dtype[column] if column else array.dtype).itemsize)
    values = array[column] if column else array[()]
    return np.array(values.tolist()) if values.dtype == object else values
