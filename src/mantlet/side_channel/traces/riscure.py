"""Riscure Inspector's `.trs`. trsfile reads the header; the rows are mapped in bulk."""

from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from mantlet.errors import InputError
from mantlet.side_channel.traces.recording import Recording, check_loadable, mapped

_WINDOW_BYTES = 2**26


def open_trs(path: Path) -> Recording:
    import trsfile
    from trsfile import Header

    try:
        with trsfile.open(str(path), "r", engine="TrsEngine", ignore_unknown_tags=True) as file:
            header = file.get_headers()
    except (OSError, IndexError) as error:
        raise InputError(f"{path} is cut short, or is not a .trs file: {error}") from error
    count, samples = header[Header.NUMBER_TRACES], header[Header.NUMBER_SAMPLES]
    dtype = np.dtype(header[Header.SAMPLE_CODING].format).newbyteorder("<")
    title_bytes, data_bytes = header.get(Header.TITLE_SPACE, 0), header.get(Header.LENGTH_DATA, 0)
    row_bytes = title_bytes + data_bytes + samples * dtype.itemsize
    # trsfile has checked that the rows end where the file does.
    rows = partial(mapped, path, path.stat().st_size - count * row_bytes, row_bytes)

    def field(begin: int, size: int) -> NDArray[np.uint8]:
        check_loadable(f"the metadata of {path}", count * size)
        step = max(1, _WINDOW_BYTES // row_bytes)
        windows = (rows(start, min(start + step, count)) for start in range(0, count, step))
        return np.concatenate([window[:, begin : begin + size].copy() for window in windows])

    places = {"title": (0, title_bytes), "data": (title_bytes, data_bytes)}
    for name, item in header.get(Header.TRACE_PARAMETER_DEFINITIONS, {}).items():
        places[name] = (title_bytes + item.offset, item.length * item.param_type.byte_size)
    return Recording(
        str(path),
        (count, samples),
        dtype,
        lambda start, stop: rows(start, stop)[:, title_bytes + data_bytes :].view(dtype),
        {name: partial(field, *place) for name, place in places.items() if place[1]},
    )
