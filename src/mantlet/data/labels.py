"""Labels as numbers, names or one-hot rows become class numbers."""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from mantlet.data.samples import Samples, listed
from mantlet.errors import InputError
from mantlet.progress import log

MAX_CLASSES = 100_000

_NUMBER = re.compile(r"[+-]?\d+(\.\d*)?([eE][+-]?\d+)?", re.ASCII)
_SHORTEST_SORTED_RUN = 8


def number_labels(parts: Sequence[Samples]) -> tuple[list[NDArray], tuple[str, ...] | None, int]:
    """Each part's class numbers, then the class names and count, which all parts share."""
    columns = [_column(part) for part in parts]
    given = {part.class_names for part in parts if part.class_names}
    if len(given) > 1:
        raise InputError(f"{parts[0].origin} and {parts[-1].origin} list different class names")
    names = given.pop() if given else None
    if any(column.dtype.kind == "U" for column in columns):
        columns, names = _from_text(columns, names, parts)
    numbers = [_whole(column, part.origin) for column, part in zip(columns, parts, strict=True)]
    count = 1 + max(int(column.max()) for column in numbers)
    if names and count > len(names):
        raise InputError(
            f"{parts[0].origin} has the label {count - 1} but only {len(names)} class names"
        )
    widths = [part.labels.shape[1] for part in parts if part.labels.ndim == 2]
    return numbers, names, len(names) if names else max([count, *widths])


def is_sorted_by_class(labels: NDArray) -> bool:
    """Whether classes come in blocks, in any order: once each, or again in every shard."""
    runs = 1 + np.count_nonzero(labels[1:] != labels[:-1])
    shares = np.bincount(labels) / len(labels)
    runs_if_shuffled = len(labels) * (1 - shares @ shares)
    in_blocks = runs == np.count_nonzero(shares) or runs * _SHORTEST_SORTED_RUN < runs_if_shuffled
    return bool(1 < runs < len(labels) and in_blocks)


def interleaved(labels: NDArray) -> NDArray[np.int64]:
    """An order in which every prefix holds the classes in their overall proportions."""
    counts = np.bincount(labels)
    by_class = np.argsort(labels, kind="stable")
    rank = np.arange(len(labels)) - np.repeat(counts.cumsum() - counts, counts)
    return by_class[np.argsort(rank / np.repeat(counts, counts), kind="stable")]


def first_rows(labels: NDArray, limit: int) -> NDArray[np.int64]:
    if limit < len(labels) and is_sorted_by_class(labels):
        log.info("The test data is sorted by class, so it was interleaved before taking %d.", limit)
        return interleaved(labels)[:limit]
    return np.arange(min(limit, len(labels)))


def _column(part: Samples) -> NDArray:
    labels = part.labels
    if labels.dtype.kind == "S":
        labels = np.char.decode(labels, errors="replace")
    if labels.dtype.kind not in "biufU":
        raise InputError(f"{part.origin} has labels of type {labels.dtype}; give numbers or names")
    if labels.size == len(labels):
        return labels.reshape(-1)
    if labels.ndim != 2 or labels.dtype.kind == "U":
        raise InputError(f"{part.origin} has labels of shape {labels.shape}; give one a sample")
    one_hot = ((labels == 1).sum(1) == 1) & ((labels == 0).sum(1) == labels.shape[1] - 1)
    if not one_hot.all():
        raise InputError(
            f"{part.origin} has labels of shape {labels.shape}, and row {one_hot.argmin()} is not "
            "one-hot; each sample needs exactly one class"
        )
    return labels.argmax(1)


def _from_text(
    columns: list[NDArray], names: tuple[str, ...] | None, parts: Sequence[Samples]
) -> tuple[list[NDArray], tuple[str, ...] | None]:
    texts = [_tidied(column.astype(str)) for column in columns]
    found = [set(np.unique(text).tolist()) for text in texts]
    for text, seen, part in zip(texts, found, parts, strict=True):
        if "" in seen:
            raise InputError(f"{part.origin} has no label for sample {np.argmax(text == '')}")
    every = sorted(set().union(*found))
    if not set(every) <= set(names or ()) and all(map(_NUMBER.fullmatch, every)):
        return [text.astype(float) for text in texts], names
    if len(found) > 1 and not set.intersection(*found):
        raise InputError(
            f"{parts[0].origin} and {parts[1].origin} share no class: one has "
            f"{listed(sorted(found[0]))}, the other {listed(sorted(found[1]))}"
        )
    if not names:
        names = tuple(every)
        _refuse_near_twins(names, parts[0].origin)
    if unknown := set(every) - set(names):
        raise InputError(
            f"{parts[0].origin} has labels that are not among its class names: "
            f"{listed(sorted(unknown))}"
        )
    order = np.argsort(names)
    return [order[np.searchsorted(names, text, sorter=order)] for text in texts], names


def _tidied(texts: NDArray[np.str_]) -> NDArray[np.str_]:
    """macOS spells accents apart from their letters."""
    distinct, places = np.unique(texts, return_inverse=True)
    return np.array([unicodedata.normalize("NFC", text.strip()) for text in distinct])[places]


def _refuse_near_twins(names: Sequence[str], origin: str) -> None:
    """A typing slip would add a class and renumber the rest. `a` and `A` may be letters."""
    seen: dict[str, str] = {}
    for name in names:
        key = unicodedata.normalize("NFKC", name).casefold().rstrip(".")
        if len(key) > 1 and seen.setdefault(key, name) != name:
            raise InputError(
                f"{origin} has the classes {seen[key]!r} and {name!r}; spell them alike if they "
                "are one class, and further apart if not"
            )


def _whole(labels: NDArray, origin: str) -> NDArray[np.int64]:
    with np.errstate(invalid="ignore"):
        wide = labels.astype(np.float64)
        good = (wide >= 0) & (wide < MAX_CLASSES) & (wide == np.floor(wide))
    if not good.all():
        row = int(good.argmin())
        raise InputError(
            f"{origin} has the label {labels[row]} at sample {row}; labels are names, or whole "
            f"numbers from 0 to {MAX_CLASSES - 1:,}"
        )
    return labels.astype(np.int64)
