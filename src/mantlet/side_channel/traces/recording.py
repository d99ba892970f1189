"""What every trace format offers: rows on demand, and what was recorded beside them."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from mantlet.data.samples import listed, preferred, reading
from mantlet.errors import InputError

MAX_SAMPLES = 50_000_000
"""In one trace. Sums and results take about 200 bytes a sample."""
MAX_TRACES = 1_000_000_000
MAX_LOADED_BYTES = 2**31
"""For what cannot be streamed: one field of metadata, or a Fortran-order array in an archive."""

_USUAL_NAMES = ("traces", "trace", "waves", "samples", "power", "leakages", "data", "x", "arr_0")

Metadata = Mapping[str, Callable[[], NDArray]]


@dataclass(frozen=True)
class Recording:
    origin: str
    shape: tuple[int, ...]
    """Traces, then samples."""
    dtype: np.dtype
    read: Callable[[int, int], NDArray]
    """The traces from a start to a stop. Calls come in ascending order."""
    metadata: Metadata = field(default_factory=dict)
    in_memory: bool = False

    def __post_init__(self) -> None:
        if len(self.shape) != 2 or min(self.shape) < 1:
            raise InputError(
                f"{self.origin} has shape {self.shape}; traces are a table with one trace a row"
            )
        if self.dtype.kind not in "iuf":
            raise InputError(f"{self.origin} holds {self.dtype}; traces are integers or floats")
        if self.shape[0] > MAX_TRACES or self.shape[1] > MAX_SAMPLES:
            raise InputError(
                f"{self.origin} has shape {self.shape}, over the limit of {MAX_TRACES:,} traces "
                f"of {MAX_SAMPLES:,} samples"
            )

    def blocks(self, start: int, stop: int, values: int) -> Iterator[tuple[int, NDArray]]:
        """Runs of traces of about `values` samples in all, each with its first trace's number."""
        step = max(1, values // self.shape[1])
        for first in range(start, stop, step):
            with reading(self.origin, "traces"):
                block = self.read(first, min(first + step, stop))
            yield first, block


def mapped(path: Path, offset: int, row_bytes: int, start: int, stop: int) -> NDArray[np.uint8]:
    """Maps these rows alone, so that memory does not grow with the file."""
    shape = (stop - start, row_bytes)
    return np.asarray(np.memmap(path, np.uint8, "r", offset + start * row_bytes, shape))


def check_loadable(origin: str, size: int) -> None:
    if size > MAX_LOADED_BYTES:
        raise InputError(
            f"{origin} cannot be streamed, and its {size:,} bytes are over the limit of "
            f"{MAX_LOADED_BYTES >> 30} GiB"
        )


def choose_traces(shapes: Mapping[str, tuple[int, ...]], origin: Path, wanted: str | None) -> str:
    """Which of a container's arrays holds the traces."""
    if wanted is not None:
        if wanted.strip("/") not in shapes:
            raise InputError(f"{origin} has no array {wanted!r}, only {listed(shapes)}")
        return wanted.strip("/")
    tables = [name for name, shape in shapes.items() if len(shape) == 2]
    usual = preferred([name.rpartition("/")[2] for name in tables], _USUAL_NAMES)
    found = [name for name in tables if name.rpartition("/")[2] == usual] or tables
    if not found:
        raise InputError(f"{origin} holds no table with one trace a row, only {listed(shapes)}")
    if len(found) > 1:
        raise InputError(f"{origin} holds {listed(found)}; name the traces as {origin}:NAME")
    return found[0]
