"""One threshold, from the scores of benign samples that nothing was fitted to."""

import math
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray
from scipy.stats import betabinom

from mantlet.detection.benign import AS_CLEAN
from mantlet.errors import InputError
from mantlet.training.holdout import held_out_count

_LENIENCY = 1.6  # for one kind of copy, as a multiple of the rate


def check_false_alarms(rate: float, training_samples: int | None = None) -> None:
    """Fails before any work if no threshold could keep to `rate`."""
    if not 0 < rate < 1:
        raise InputError(f"--false-alarms is a share between 0 and 1, such as 0.05, and is {rate}")
    if training_samples is not None and not _allowed(
        rate, held := held_out_count(training_samples)
    ):
        raise InputError(
            f"--false-alarms {rate:g} takes {math.ceil(1 / rate) - 1:,} held-out samples to "
            f"calibrate, and {training_samples:,} training samples spare only {held:,}: "
            "allow more false alarms, or give more data"
        )


def threshold(scores: NDArray, rate: float) -> float:
    """A new clean sample scores above this with a chance of at most `rate`.

    Among n + 1 samples of one distribution, the new one is as likely to take any rank as another.
    """
    return float(np.sort(scores)[-_allowed(rate, len(scores))])


def joint_threshold(scores: Mapping[str, NDArray], rate: float) -> float:
    """Keeps the rate on clean samples and on all benign ones, and near it on each noisy kind."""
    lenient = min(_LENIENCY * rate, (1 + rate) / 2)
    each = (threshold(s, rate if kind in AS_CLEAN else lenient) for kind, s in scores.items())
    return max(threshold(np.concatenate(list(scores.values())), rate), *each)


def has_drifted(rate: float, held_out: int, alarms: int, samples: int) -> bool:
    """Whether so many alarms among the test samples are more than chance explains."""
    rank = _allowed(rate, held_out)
    return betabinom(samples, rank, held_out + 1 - rank).sf(alarms - 1) < 0.001


def _allowed(rate: float, samples: int) -> int:
    return math.floor(rate * (samples + 1) + 1e-9)
