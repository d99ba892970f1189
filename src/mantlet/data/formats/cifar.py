"""The files that CIFAR-10 and CIFAR-100 are published in."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mantlet.data.samples import Part, Samples, Source, check_size, joined, part_named, reading
from mantlet.errors import InputError

NAME = re.compile(r"(data_batch_\d+|test_batch|train|test)\.bin$")

_SHAPE = (3, 32, 32)
_PIXELS = 3 * 32 * 32


def read_cifar(paths: Sequence[Path]) -> Source:
    parts: dict[Part, list[Samples]] = {}
    for path in paths:
        part: Part = "test" if part_named(path.name) == "test" else "train"
        parts.setdefault(part, []).append(_cifar_batch(path))
    return {part: joined(batches) for part, batches in parts.items()}


def _cifar_batch(path: Path) -> Samples:
    """A record is one label (CIFAR-10) or a coarse and a fine one (CIFAR-100), then the pixels."""
    with reading(path, "a CIFAR batch"):
        size = path.stat().st_size
        usual = (1, 2) if "batch" in path.name.lower() else (2, 1)
        label_bytes = next((n for n in usual if size and size % (n + _PIXELS) == 0), None)
        if label_bytes is None:
            raise InputError(
                f"{path} is cut short, or is not a CIFAR batch: its {size:,} bytes are not whole "
                "records of 3,073 (CIFAR-10) or 3,074 (CIFAR-100)"
            )
        records = np.asarray(np.memmap(path, np.uint8, "r")).reshape(-1, label_bytes + _PIXELS)
        check_size(path, records.shape)
        listing = path.with_name("batches.meta.txt" if label_bytes == 1 else "fine_label_names.txt")
        names = tuple(listing.read_text("utf-8-sig").split()) if listing.is_file() else None
    labels = records[:, label_bytes - 1].copy()
    if labels.max() >= 10**label_bytes:
        raise InputError(f"{path} is not a CIFAR batch: it has the label {labels.max()}")
    x = records[:, label_bytes:].reshape(-1, *_SHAPE)
    return Samples(str(path), x.shape, lambda: x, labels, names, channels_first=True)
