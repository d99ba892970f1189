"""The part of the training data that nothing is fitted to."""

import numpy as np

from mantlet.data import Split
from mantlet.data.labels import interleaved
from mantlet.errors import InputError

_ENOUGH, _PLENTY = 500, 5000


def held_out_count(samples: int) -> int:
    """A tenth; more of a small set, since a rate measured on a few samples says little."""
    return min(max(samples // 10, min(samples // 4, _ENOUGH)), _PLENTY)


def hold_out(split: Split, most: int | None = None) -> tuple[Split, Split]:
    """Up to `most` samples to fit to, and those held out, each with the classes in proportion.

    The choice ignores `--seed`, so `guard` calibrates on samples that `train` never learnt from.
    """
    count = held_out_count(len(split))
    if not count:
        raise InputError(f"{len(split)} training samples are too few to hold any out")
    # RandomState's stream is frozen, so the choice survives a NumPy upgrade.
    shuffled = np.random.RandomState(1).permutation(len(split))
    order = shuffled[interleaved(split.y[shuffled])]
    return split[order[:-count][:most]], split[order[-count:]]
