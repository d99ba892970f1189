"""What a reader hands over: samples as they are stored, with the values still unread."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from mantlet.errors import InputError, blaming

MAX_VALUES = 2**31
"""In one array or split, which is 8 GiB as float32."""
MAX_BYTES = 4 * MAX_VALUES
MAX_SAMPLES = 50_000_000
MAX_PIXELS = 4096 * 4096

Part = Literal["train", "validation", "test", "all"]

_PART_WORDS: dict[str, Part] = {
    **dict.fromkeys(("train", "training", "trainset"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "testset", "t10k"), "test"),
}
SAMPLE_NAMES = ("x", "images", "image", "imgs", "img", "data", "features", "inputs", "samples")
LABEL_NAMES = (
    *("label", "labels", "fine_label", "fine_labels", "target", "targets"),
    *("class", "classes", "category", "y"),
)
"""In order of preference: beside `label`, a column `y` is a coordinate."""


class Decoder(Protocol):
    """Values that cost enough to be decoded row by row."""

    def __getitem__(self, rows: NDArray[np.int64], /) -> NDArray: ...


@dataclass(frozen=True)
class Samples:
    origin: str
    """Names the source in messages."""
    shape: tuple[int, ...]
    """Of all the values: the first axis counts the samples."""
    values: Callable[[], NDArray | Decoder]
    labels: NDArray
    """Numbers, names or one-hot rows."""
    class_names: tuple[str, ...] | None = None
    channels_first: bool = False
    """Whether the format settles the layout."""

    def __post_init__(self) -> None:
        if min(self.shape, default=0) < 1:
            raise InputError(f"{self.origin} holds no samples (its shape is {self.shape})")
        if math.prod(self.shape[1:]) > 3 * MAX_PIXELS:
            raise InputError(
                f"{self.origin} has samples of shape {self.shape[1:]}, over the limit of "
                f"{3 * MAX_PIXELS:,} values each"
            )
        count = self.shape[0]
        if self.labels.shape == (1, count):
            object.__setattr__(self, "labels", self.labels[0])
        if self.labels.shape[:1] != (count,):
            labels = len(self.labels) if self.labels.ndim else 1
            raise InputError(f"{self.origin} has {count} samples but {labels} labels")


Source = dict[Part, Samples]


def words(name: str) -> list[str]:
    """`X_train`, `trainX` and `train-x` all give the words train and x."""
    return [
        word.lower() for word in re.findall(r"[tT]10[kK]|[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", name)
    ]


def part_named(name: str, whole: bool = False) -> Part:
    """The part that a word of the name gives, or with `whole`, that the name itself is."""
    if whole:
        return _PART_WORDS.get(name.lower(), "all")
    parts = {_PART_WORDS[word] for word in words(name) if word in _PART_WORDS}
    return parts.pop() if len(parts) == 1 else "all"


def without_part(name: str) -> str:
    return "_".join(word for word in words(name) if word not in _PART_WORDS)


def preferred(names: Iterable[str], usual: Sequence[str]) -> str | None:
    """The one of `names` that comes first in `usual`, however it is capitalised."""
    spelled = {"_".join(words(name)): name for name in names}
    return next((spelled[name] for name in usual if name in spelled), None)


def listed(names: Iterable[object]) -> str:
    shown = [repr(str(name)[:60]) for name in names]
    return ", ".join(shown[:8]) + (", ..." if len(shown) > 8 else "") or "nothing"


def check_size(origin: object, shape: Sequence[int], item_bytes: int = 1) -> None:
    values = math.prod(shape)
    if values > MAX_VALUES or values * item_bytes > MAX_BYTES:
        raise InputError(
            f"{origin} unpacks to shape {tuple(shape)}, over the limit of {MAX_VALUES:,} values "
            f"or {MAX_BYTES >> 30} GiB; use a part of the data"
        )
    if shape and shape[0] > MAX_SAMPLES:
        raise InputError(f"{origin} has {shape[0]:,} samples, over the limit of {MAX_SAMPLES:,}")


def reading(origin: object, kind: str) -> AbstractContextManager[None]:
    return blaming(f"cannot read {origin} as {kind}")


def joined(shards: Sequence[Samples]) -> Samples:
    first = shards[0]
    if len(shards) == 1:
        return first
    for shard in shards:
        if (shard.shape[1:], shard.labels.shape[1:]) != (first.shape[1:], first.labels.shape[1:]):
            raise InputError(
                f"{first.origin} and {shard.origin} do not belong together: their samples have "
                f"shapes {first.shape} and {shard.shape}, and their labels "
                f"{first.labels.shape} and {shard.labels.shape}"
            )
    origin = f"{first.origin} and {len(shards) - 1} more"
    shape = (sum(shard.shape[0] for shard in shards), *first.shape[1:])
    check_size(origin, shape)
    return replace(
        first,
        origin=origin,
        shape=shape,
        values=lambda: np.concatenate([np.asarray(shard.values()) for shard in shards]),
        labels=np.concatenate([shard.labels for shard in shards]),
    )
