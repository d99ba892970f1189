"""How long training runs, and how eps grows on the way."""

import math
from dataclasses import dataclass

from mantlet.network import Network
from mantlet.training.recipe import Recipe

# With no budget given, the first of these limits that is reached ends training.
_MOST_EPOCHS = 200
_MOST_SAMPLES = 600_000
_MOST_MULTIPLICATIONS = 4e12

_MULTIPLICATIONS_A_MINUTE = 6e11  # forward, in a typical run on two cores: it sizes batches only
_STEPS_WANTED = 2000
_BATCH_SIZES = 32, 256
_SMALLEST_SHARE = 8  # of a batch, for each worker
_SLOWEST_EPS_WARM_UP = 0.7


def planned_samples(recipe: Recipe, network: Network, samples: int) -> int:
    """What the main phase learns from. Under a time budget this is a guess."""
    each = max(network.multiplications, 1)
    if recipe.minutes:
        return math.ceil(recipe.minutes * min(_MULTIPLICATIONS_A_MINUTE / each, _MOST_SAMPLES))
    affordable = min(_MOST_SAMPLES, _MOST_MULTIPLICATIONS / each)
    return math.ceil(samples * (recipe.epochs or min(max(affordable / samples, 1), _MOST_EPOCHS)))


def batch_size(recipe: Recipe, planned: int, samples: int, workers: int = 1) -> int:
    """Of all workers together."""
    size = 2 ** round(math.log2(planned / _STEPS_WANTED))
    usual = max(min(size, _BATCH_SIZES[1]), _BATCH_SIZES[0], _SMALLEST_SHARE * workers)
    return int(min(recipe.batch_size or usual, samples))


@dataclass
class Schedule:
    """One phase. Everything follows `done`, the share of its steps, or of its seconds, spent."""

    length: float
    is_timed: bool
    eps_warm_up: float
    steps: int = 0
    spent: float = 0.0
    eps: float = 0.0
    """As a share of the full eps."""

    def __post_init__(self) -> None:
        if not self.eps_warm_up:
            self.eps = 1.0

    @property
    def done(self) -> float:
        return min(self.spent / self.length, 1.0)

    def advance(self, is_coping: bool, seconds: float = 0.0) -> float:
        """Counts one step, and returns the share of the phase that it took.

        Eps grows slowly unless the model copes: an attack that always wins leaves a constant model.
        """
        before = self.done
        self.steps += 1
        self.spent += seconds if self.is_timed else 1
        if self.eps < 1:
            faster = self.eps + is_coping * (self.done - before) / self.eps_warm_up
            self.eps = min(max(faster, (self.done / _SLOWEST_EPS_WARM_UP) ** 2), 1)
        return self.done - before
