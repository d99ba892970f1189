"""What `evaluate` returns. Accuracies are shares of all the samples."""

import math
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from mantlet.results import NOT_IN_JSON

_Z_95 = 1.959963984540054


@dataclass(frozen=True)
class AttackResult:
    name: str
    broken: int
    """Samples that this attack was the first to break."""
    accuracy: float
    """After this attack and those before it."""


@dataclass(frozen=True)
class ClassResult:
    name: str
    samples: int
    clean_accuracy: float
    robust_accuracy: float


@dataclass(frozen=True)
class CurvePoint:
    eps: float
    robust_accuracy: float
    certified_accuracy: float | None


@dataclass(frozen=True)
class Example:
    index: int
    """The sample's row in the test data."""
    original: NDArray[np.float32]
    adversarial: NDArray[np.float32]
    label: int
    predicted: int


@dataclass(frozen=True)
class GuardResult:
    """A detector under attack. None of it changes the model's own accuracies."""

    samples: int
    false_alarms: float
    """The share of the untouched samples that it flags."""
    fooled: int
    """Samples whose right answer an attack on the model alone turned wrong."""
    detection_rate: float | None
    """The share of those examples that it flags."""
    informed_detection_rate: float | None
    """The share of the same samples that an attacker who knows it could not get past it."""
    wrong_and_unflagged: float
    """The share of all the samples for which that attacker has such an input. At least this."""
    guarded_accuracy: float
    """The share that are right and unflagged untouched, and have no such input. At most this."""


@dataclass(frozen=True)
class Evaluation:
    samples: int
    eps: float
    norm: str
    clean_accuracy: float
    """Of the first model in `judged_by`."""
    robust_accuracy: float
    """No attack broke these samples, so the truth is at most this."""
    robust_interval: tuple[float, float]
    """Wilson's 95% interval. It covers the choice of samples, not the strength of the attacks."""
    certified_accuracy: float | None
    """No attack can break these, so the truth is at least this. None without a bound."""
    certified_model: str | None
    """"float": a certificate never speaks for the integer model."""
    judged_by: tuple[str, ...]
    """"integer", "float" or both. A robust sample withstood the attacks on each."""
    effort: str | None
    """None where the cascade did not run."""
    seed: int
    attacks: tuple[AttackResult, ...]
    classes: tuple[ClassResult, ...]
    signs: tuple[str, ...]
    """Of hidden gradients, and what was done about each."""
    curve: tuple[CurvePoint, ...]
    guard: GuardResult | None
    """None for a model without a detector."""
    seconds: float = field(compare=False)
    examples: tuple[Example, ...] = field(metadata=NOT_IN_JSON, compare=False, repr=False)
    """The first few samples that attacks broke."""
    outcomes: dict[str, NDArray[np.bool_]] = field(
        default_factory=dict, metadata=NOT_IN_JSON, compare=False, repr=False
    )
    """Whether each sample counts as `clean`, as `robust` and as `certified`."""


def wilson_interval(successes: float, trials: int) -> tuple[float, float]:
    """Written out because importing scipy.stats takes longer than a small evaluation."""
    centre = successes + _Z_95**2 / 2
    reach = _Z_95 * math.sqrt(successes * (trials - successes) / trials + _Z_95**2 / 4)
    low, high = ((centre + side) / (trials + _Z_95**2) for side in (-reach, reach))
    return low if successes else 0.0, high if successes < trials else 1.0
