"""SVHN's MATLAB files. They are parsed here because SciPy's reader segfaults on damaged ones."""

import math
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from mantlet.data.samples import Samples, check_size, listed, reading
from mantlet.errors import InputError

_HEADER_BYTES = 128
_MATRIX, _COMPRESSED = 14, 15
_TYPES = {
    1: "i1",
    2: "u1",
    3: "i2",
    4: "u2",
    5: "i4",
    6: "u4",
    7: "f4",
    9: "f8",
    12: "i8",
    13: "u8",
}
_NUMERIC_CLASSES = range(6, 16)
_COMPLEX_FLAG = 0x800
_LONGEST_DESCRIPTION = 512


def read_svhn(path: Path) -> Samples:
    """`X` is height, width, channel, sample, and `y` calls the digit zero 10."""
    with reading(path, "a MATLAB file"):
        variables = {variable.name: variable for variable in _variables(path)}
    if not {"X", "y"} <= set(variables) or len(variables["X"].shape) != 4:
        raise InputError(
            f"{path} is not in SVHN's layout, with X as height, width, channel, sample and the "
            f"labels in y: it holds {listed(f'{v.name} {v.shape}' for v in variables.values())}"
        )
    x, labels = variables["X"], variables["y"].read()
    if labels.size and labels.min() >= 1 and labels.max() == 10:
        labels = labels % 10
    shape = (x.shape[3], x.shape[2], *x.shape[:2])
    return Samples(
        str(path), shape, lambda: x.read().transpose(3, 2, 0, 1), labels, channels_first=True
    )


def _variables(path: Path) -> Iterator["_Variable"]:
    content = np.memmap(path, np.uint8, "r").data
    if content[_HEADER_BYTES - 4 : _HEADER_BYTES] != b"\0\1IM":
        raise InputError(f"{path} is not a little-endian MATLAB file of version 5 to 7; use -v7")
    at = _HEADER_BYTES
    while at < len(content):
        kind, size = struct.unpack_from("<II", content, at)
        if at + 8 + size > len(content):
            raise InputError(f"{path} is cut short")
        if kind in (_MATRIX, _COMPRESSED):
            packed = kind == _COMPRESSED
            yield _Variable(path, content[at + 8 * packed : at + 8 + size], packed)
        at += 8 + size


class _Variable:
    """A tag, then elements for the flags, the dimensions, the name and the values."""

    def __init__(self, path: Path, stored: memoryview, packed: bool) -> None:
        self._path, self._stored, self._packed = path, stored, packed
        self._start = start = bytes(self._first(_LONGEST_DESCRIPTION))
        fields, at = [], 8
        for _ in range(3):
            _, begin, size = _element(start, at)
            fields.append(start[begin : begin + size])
            at = (begin + size + 7) // 8 * 8
        (self._flags,) = struct.unpack_from("<I", fields[0])
        self.shape = tuple(np.frombuffer(fields[1], "<u4").tolist())
        self.name = fields[2].decode(errors="replace")
        self._values_at = at

    def read(self) -> NDArray:
        with reading(self._path, "a MATLAB file"):
            kind, begin, size = _element(self._start, self._values_at)
            is_real = self._flags & 0xFF in _NUMERIC_CLASSES and not self._flags & _COMPLEX_FLAG
            if not is_real or kind not in _TYPES:
                raise InputError(f"{self._path}: {self.name} is not an array of real numbers")
            dtype = np.dtype("<" + _TYPES[kind])
            check_size(self._path, self.shape, dtype.itemsize)
            if size != math.prod(self.shape) * dtype.itemsize:
                raise InputError(f"{self._path}: {self.name} does not fill its shape {self.shape}")
            # Reading past the padding reaches the stream's end, where zlib checks its sum.
            content = self._first(begin + size + 16)
            values = np.frombuffer(content, dtype, math.prod(self.shape), begin)
            return values.reshape(self.shape, order="F")

    def _first(self, size: int) -> bytes | memoryview:
        if not self._packed:
            return self._stored[:size]
        return zlib.decompressobj().decompress(self._stored[: 2 * size + 2**16], size)


def _element(content: bytes, at: int) -> tuple[int, int, int]:
    """Its type, where its data begins, and its size. Up to four bytes share the tag's space."""
    kind, size = struct.unpack_from("<II", content, at)
    return (kind & 0xFFFF, at + 4, kind >> 16) if kind >> 16 else (kind, at + 8, size)
