"""How long training runs, and its rates along the way."""

import math
import time
from dataclasses import dataclass

from mantlet.errors import InputError
from mantlet.network import Network

# With no budget given, the first of these limits that is reached ends training.
_MOST_EPOCHS = 200
_MOST_SAMPLES = 2_500_000
_MOST_MULTIPLICATIONS = 4e11

_LONGEST = 1_000_000
_STEPS_WANTED = 4000
_BATCH_SIZES = 32, 512
_RATE_WARM_UP = 0.05
_FASTEST_EPS_WARM_UP, _SLOWEST_EPS_WARM_UP = 0.2, 0.7


@dataclass(frozen=True)
class Budget:
    epochs: float | None = None
    minutes: float | None = None

    def __post_init__(self) -> None:
        if self.epochs is not None and self.minutes is not None:
            raise InputError("give --epochs or --minutes, not both")
        for name, value in vars(self).items():
            if value is not None and not 0 < value <= _LONGEST:
                raise InputError(f"--{name} must be above 0 and at most {_LONGEST:,}, not {value}")


class Schedule:
    """Everything follows `done`, the share of the budget spent, in steps or in time."""

    def __init__(self, budget: Budget, network: Network, samples: int) -> None:
        affordable = min(_MOST_SAMPLES, _MOST_MULTIPLICATIONS / max(network.multiplications, 1))
        epochs = budget.epochs or min(max(affordable / samples, 1), _MOST_EPOCHS)
        self.planned_samples = math.ceil(epochs * samples)
        size = 2 ** round(math.log2(self.planned_samples / _STEPS_WANTED))
        self.batch_size = int(min(max(size, _BATCH_SIZES[0]), _BATCH_SIZES[1], samples))
        self.steps = 0
        self.done = 0.0
        self.eps = 0.0
        """As a share of the full eps."""
        self._seconds = budget.minutes and 60 * budget.minutes
        self._started = time.monotonic()

    def advance(self, is_coping: bool) -> float:
        """Counts one step, and returns the share of the budget that it took.

        Eps grows slowly unless the model copes: an attack that always wins leaves a constant model.
        """
        self.steps += 1
        before = self.done
        if self._seconds:
            self.done = (time.monotonic() - self._started) / self._seconds
        else:
            self.done = self.steps * self.batch_size / self.planned_samples
        faster = self.eps + is_coping * (self.done - before) / _FASTEST_EPS_WARM_UP
        self.eps = min(max(faster, (self.done / _SLOWEST_EPS_WARM_UP) ** 2), 1)
        return self.done - before

    @property
    def rate(self) -> float:
        """As a share of the peak: up quickly, then straight down to zero."""
        return min(0.05 + self.done / _RATE_WARM_UP, (1 - self.done) / (1 - _RATE_WARM_UP))
