"""Signs that a model hides its gradients (Athalye, Carlini and Wagner, 2018)."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass
class Tally:
    """Counts one sign, which shows when it is met on `limit` of the samples tried."""

    limit: float
    sentence: str
    met: int = 0
    tried: int = 0

    def add(self, met: int, tried: int) -> None:
        self.met, self.tried = self.met + met, self.tried + tried

    def __bool__(self) -> bool:
        return self.met > 1 and self.met >= self.limit * self.tried


class Signs:
    def __init__(self) -> None:
        self.flat = Tally(0.05, "The loss had no gradient at {} of {} samples.")
        self.still_flat = Tally(0.1, "No rewriting gave a gradient at {} of {} survivors.")
        self.square_wins = Tally(0.25, "Square broke {} of {} samples that gradient attacks left.")
        self.unbreakable = Tally(0.25, "{} of {} survivors withstood gradients at unlimited eps.")

    @classmethod
    def of(cls, counts: NDArray) -> "Signs":
        signs = cls()
        for tally, (met, tried) in zip(vars(signs).values(), counts.tolist(), strict=True):
            tally.add(met, tried)
        return signs

    @property
    def counts(self) -> NDArray:
        return np.array([(tally.met, tally.tried) for tally in vars(self).values()])

    @property
    def gradients_fail(self) -> bool:
        """Even on the surrogate. A flat loss alone is what the surrogate is there to mend."""
        return any((self.still_flat, self.square_wins, self.unbreakable))

    def sentences(self) -> list[str]:
        found = [t.sentence.format(t.met, t.tried) for t in vars(self).values() if t]
        return found + ["So Square ran on every survivor."] * self.gradients_fail
