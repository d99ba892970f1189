"""Chooses detectors by the attacks that they find together, and shares the false alarms."""

from collections.abc import Callable
from functools import cache

import numpy as np
from numpy.typing import NDArray

from mantlet.errors import InputError

_SLICES = 40
_WORTH_JOINING = 0.005  # of all attacks, beyond what the same false alarms find elsewhere

Shares = dict[int, float]
"""For each chosen candidate, by its column, its share of the false alarms."""


def select(
    benign: NDArray,
    attacked: NDArray,
    worth: NDArray,
    false_alarms: float,
    objection: Callable[[tuple[int, ...]], str | None],
    reserved: Shares,
) -> Shares:
    """Hands out the rate that is not `reserved`, a slice at a time.

    The scores have a column for each candidate, and `worth` a weight for each attacked sample.
    """
    limits = np.quantile(benign, 1 - false_alarms * np.arange(_SLICES + 1) / _SLICES, axis=0)
    worth = worth / (worth.sum() or 1)
    objection = cache(objection)
    slices = {column: round(share * _SLICES) for column, share in reserved.items()}

    def merit(column: int) -> tuple[float, int]:
        """Where nothing tells two apart, the one with less gets the slice."""
        trial = slices | {column: slices.get(column, 0) + 1}
        columns = list(trial)
        found = (attacked[:, columns] > limits[list(trial.values()), columns]).any(1)
        return round(worth @ found - _WORTH_JOINING * len(trial), 6), -trial[column]

    for _ in range(_SLICES - sum(slices.values())):
        ranked = sorted(range(benign.shape[1]), key=merit, reverse=True)
        allowed = (c for c in ranked if not objection(tuple(sorted({*slices, c}))))
        if (best := next(allowed, None)) is None:
            team = tuple(reserved) or (ranked[0],)
            raise InputError(f"no detector fits the budget: {objection(team)}")
        slices[best] = slices.get(best, 0) + 1
    return {column: slices[column] / _SLICES for column in sorted(slices)}
