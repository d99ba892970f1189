"""What import needs from a model file, whatever its format."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mantlet.errors import InputError, one_line
from mantlet.network.readers.value import Value

Runtime = Callable[[NDArray], list[NDArray]]
"""Samples as the file takes them -> its output, then each tensor asked for; a row a sample."""

RANDOM = "outputs are random, so no figure would hold from one run to the next: remove the noise"
TRAINING_MODE = (
    "The model was left in training mode. mantlet uses it as after model.eval(): "
    "without dropout, and with its stored batch statistics."
)


@dataclass(frozen=True)
class Label:
    """The index of the highest score, or what a table makes of it."""

    scores: Value
    classes: tuple[Any, ...] | None = None


class Source:
    runtime_name: str
    shape: tuple[int | None, ...]
    """Of one sample, as the file has it. None stands for any size."""
    channels_last = False
    """What the graph suggests, for when the shape alone does not tell."""
    half_precision = False
    class_names: tuple[str, ...] | None = None
    provenance: Mapping[str, object] = {}

    def trace(self, x: Value) -> tuple[Value | Label, Mapping[Any, Any]]:
        """The output, and every tensor under the key that `runtime` knows it by."""
        raise NotImplementedError

    def runtime(self, *inner: Any) -> Runtime:
        """The format's own runtime, on the model as it came."""
        raise NotImplementedError


def as_type(x: NDArray, dtype: np.dtype, zero: Any = 0) -> NDArray:
    if dtype.kind != "f":
        codes = np.iinfo(dtype if dtype.itemsize < 4 else np.int32)
        x = (x.round() + zero).clip(codes.min, codes.max)
    return x.astype(dtype)


def batched(x: NDArray, size: int) -> NDArray:
    """In batches of the one size that a model takes; the last is filled up with repeats."""
    return np.resize(x, (-(-len(x) // size), size, *x.shape[1:]))


def by_sample(results: Any, size: int) -> NDArray:
    return np.reshape(results, (len(results) * size, -1))


def in_batches(run: Callable[[NDArray], list[Any]], x: NDArray, size: int) -> list[NDArray]:
    columns = zip(*map(run, batched(x, size)), strict=True)
    return [by_sample(column, size)[: len(x)] for column in columns]


def refuse_unsupported(nodes: list[tuple[str, str]]) -> None:
    """`nodes` holds the operator and the name of each node that cannot be read."""
    names: dict[str, list[str]] = {}
    for kind, name in nodes:
        names.setdefault(one_line(kind), []).append(f"'{one_line(name)}'")
    if names:
        listed = "; ".join(f"{kind} at {', '.join(found)}" for kind, found in names.items())
        raise InputError(f"unsupported operators: {listed}")
