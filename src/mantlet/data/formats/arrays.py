"""Named arrays: an `.npz` file, a folder of `.npy` files, or a mapping."""

import zipfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray

from mantlet.data.samples import (
    LABEL_NAMES,
    SAMPLE_NAMES,
    Part,
    Samples,
    Source,
    check_size,
    listed,
    part_named,
    preferred,
    reading,
    without_part,
    words,
)
from mantlet.errors import InputError
from mantlet.output import MARK
from mantlet.results import check_format

EXAMPLES_FORMAT = 1
"""Of the adversarial examples that `evaluate` saves."""

_CLASS_NAMES = ("class_names", "label_names", "target_names", "classes", "names")


@dataclass(frozen=True)
class Stored:
    shape: tuple[int, ...]
    read: Callable[[], NDArray]


def read_named(arrays: Mapping[str, Stored], origin: str, unnamed: Part = "all") -> Source:
    """Pairs samples with labels by their names. `unnamed` is the part of plain `x` and `y`."""
    roles: dict[Part, dict[str, str]] = {}
    for name in arrays:
        roles.setdefault(part_named(name), {})[_role(name)] = name
    pairs: dict[Part, tuple[str, str]] = {}
    for part, names in roles.items():
        x = preferred(names, (*SAMPLE_NAMES, "arr_0", ""))
        y = preferred(names, (*sorted(LABEL_NAMES, key="classes".__eq__), "arr_1"))
        if x is not None and y is not None:
            pairs[part] = names[x], names[y]
        elif part != "all" and (x, y) != (None, None):
            lacking = "labels" if y is None else "samples"
            raise InputError(f"{origin} has {listed(names.values())} but no {part} {lacking}")
    if not pairs or "arr_2" in arrays:
        raise InputError(
            f"{origin} holds {listed(arrays)}; name the arrays x and y, or x_train, y_train, "
            "x_test and y_test"
        )
    key = preferred(set(arrays).difference(*pairs.values()), _CLASS_NAMES)
    class_names = _class_names(arrays[key].read()) if key else None
    return {
        unnamed if set(pairs) == {"all"} else part: Samples(
            f"{origin} ({x})", arrays[x].shape, arrays[x].read, arrays[y].read(), class_names
        )
        for part, (x, y) in pairs.items()
    }


def read_npz(path: Path) -> Source:
    def read(member: str) -> NDArray:
        with reading(path, ".npz"), zipfile.ZipFile(path) as archive, archive.open(member) as file:
            _check_header(file, f"{path} ({member})")
            file.seek(0)
            return np.lib.format.read_array(file, allow_pickle=False)

    arrays = {}
    with reading(path, ".npz"), zipfile.ZipFile(path) as archive:
        for member in archive.namelist():
            if member.endswith(".npy"):
                with archive.open(member) as file:
                    arrays[member[:-4]] = Stored(npy_header(file)[0], partial(read, member))
    if MARK in arrays:
        check_format(path, arrays[MARK].read().tolist(), EXAMPLES_FORMAT)
    return read_named(arrays, str(path), part_named(path.stem))


def read_npy(paths: Sequence[Path]) -> Source:
    def read(path: Path) -> NDArray:
        with reading(path, ".npy"), path.open("rb") as file:
            _check_header(file, str(path))
            return np.asarray(np.load(path, mmap_mode="r"))

    arrays = {}
    for path in paths:
        with reading(path, ".npy"), path.open("rb") as file:
            arrays[path.stem] = Stored(npy_header(file)[0], partial(read, path))
    return read_named(arrays, str(paths[0].parent), part_named(paths[0].parent.name, whole=True))


def npy_partners(path: Path, beside: Sequence[Path]) -> list[Path]:
    """The files that belong with `path`: `a_x_test.npy` goes with `a_y_test.npy`."""

    def family(file: Path) -> list[str]:
        return [word for word in words(file.stem) if word not in (*SAMPLE_NAMES, *LABEL_NAMES)]

    found = [file for file in beside if family(file) == family(path)]
    if len(found) < 2:
        raise InputError(
            f"{path} is one array, and no partner lies beside it: name the samples and labels "
            "x.npy and y.npy, or x_test.npy and y_test.npy"
        )
    return found + [file for file in beside if preferred([file.stem], _CLASS_NAMES)]


def _role(name: str) -> str:
    """The name without its part, or a data set's name in front: `mnist_x_train` gives x."""
    role = without_part(name)
    last = role.rpartition("_")[2]
    is_plain = role in LABEL_NAMES or role.startswith(("coarse", "num_", "n_"))
    return last if not is_plain and last in (*SAMPLE_NAMES, *LABEL_NAMES) else role


def _class_names(names: NDArray) -> tuple[str, ...] | None:
    if names.dtype.kind == "S":
        names = np.char.decode(names, errors="replace")
    return tuple(names.ravel().tolist()) if names.dtype.kind == "U" else None


def npy_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    """The shape, whether it is in Fortran order, and the type."""
    formats = np.lib.format
    is_first = formats.read_magic(file) == (1, 0)
    read = formats.read_array_header_1_0 if is_first else formats.read_array_header_2_0
    return read(file)


def _check_header(file: IO[bytes], origin: str) -> None:
    shape, _, dtype = npy_header(file)
    if dtype.hasobject:
        raise InputError(
            f"{origin} holds pickled Python objects, which are never loaded; save it with "
            ".astype(float) or .astype(str)"
        )
    check_size(origin, shape, dtype.itemsize)
