"""IDX, as MNIST and its relatives use it: a type, the dimensions, then big-endian values."""

import gzip
import math
import re
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from io import BufferedIOBase
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from mantlet.data.samples import Samples, Source, check_size, listed, part_named, reading
from mantlet.errors import InputError

NAME = re.compile(r"(idx\d?[-._](ubyte|byte|short|int|float|double)|[-._]ubyte|\.idx\d?)(\.gz)?$")

_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def read_idx(paths: Sequence[Path]) -> Source:
    source: Source = {}
    for part in dict.fromkeys(part_named(path.name) for path in paths):
        # Downloaders leave each file both packed and unpacked.
        files = {
            _family(path): path for path in sorted(paths)[::-1] if part_named(path.name) == part
        }
        shapes = {path: _shape(path) for path in files.values()}
        images = [path for path, shape in shapes.items() if len(shape) > 1]
        labels = [path for path, shape in shapes.items() if len(shape) == 1]
        if len(images) != 1 or len(labels) != 1:
            raise InputError(
                f"{paths[0].parent} needs one IDX file of images and one of labels for each split, "
                f"and has images in {listed(path.name for path in images)} and labels in "
                f"{listed(path.name for path in labels)}"
            )
        x = images[0]
        source[part] = Samples(str(x), shapes[x], partial(_values, x), _values(labels[0]))
    return source


def idx_partners(path: Path, beside: Sequence[Path]) -> list[Path]:
    def prefix(file: Path) -> str:
        return re.split("images|labels", file.name.lower())[0]

    return [file for file in beside if prefix(file) == prefix(path)]


def _family(path: Path) -> str:
    return NAME.sub("", path.name.lower()).rstrip("-._")


@contextmanager
def _opened(path: Path) -> Iterator[tuple[BufferedIOBase, tuple[int, ...], np.dtype]]:
    with reading(path, "IDX"), path.open("rb") as raw:
        # Browsers unpack a download and keep its name, so the name does not tell.
        file = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
        start = file.read(4)
        if len(start) < 4 or start[:2] != b"\0\0" or start[2] not in _TYPES or not start[3]:
            raise InputError(f"{path} is not an IDX file: it starts with {start!r}")
        dimensions = file.read(4 * start[3])
        if len(dimensions) < 4 * start[3]:
            raise InputError(f"{path} is cut short, inside its header")
        shape, dtype = struct.unpack(f">{start[3]}I", dimensions), np.dtype(_TYPES[start[2]])
        check_size(path, shape, dtype.itemsize)
        yield file, shape, dtype


def _shape(path: Path) -> tuple[int, ...]:
    with _opened(path) as (_, shape, _):
        return shape


def _values(path: Path) -> NDArray:
    with _opened(path) as (file, shape, dtype):
        size = math.prod(shape) * dtype.itemsize
        content = file.read(size + 1)
        if len(content) != size:
            fault = f"is cut short at {len(content):,}" if len(content) < size else "holds more"
            raise InputError(f"{path} declares {size:,} bytes, of shape {shape}, and {fault}")
        return np.frombuffer(content, dtype).reshape(shape)
