"""Welch's t-test from moments, and the threshold that keeps its false alarms rare."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Self

import numpy as np
from numpy.typing import NDArray

TVLA_THRESHOLD = 4.5
"""The customary limit on |t|. One clean point in 150,000 passes it by chance."""

FALSE_ALARM_RATE = 1e-3
"""The chance that a verdict calls clean traces leaky, however many points they have."""

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Moments:
    """One group's mean and unbiased variance at each point, over `count` traces."""

    count: int
    mean: Floats
    variance: Floats

    @classmethod
    def from_sums(
        cls, count: int, sums: Sequence[NDArray], *, order: int = 1, origin: Floats | float = 0.0
    ) -> Self:
        """From `sums[k - 1]`, the sum of (x - origin)^k, for k from 1 to 2 * order.

        Order 1 describes x. Order 2 describes (x - mean)^2, so that Welch's test compares the
        groups' variances. Sums cancel badly far from `origin`: take it near the data.
        """
        total, squares = (np.asarray(s, np.float64) for s in sums[:2])
        mean = total / count
        scatter = np.maximum(squares - total * mean, 0)
        if order == 1:
            return cls(count, mean + origin, scatter / (count - 1))
        cubes, fourths = (np.asarray(s, np.float64) for s in sums[2:4])
        fourth_scatter = fourths - mean * (4 * cubes - mean * (6 * squares - 3 * mean * total))
        spread = np.maximum(fourth_scatter - scatter**2 / count, 0)
        return cls(count, scatter / count, spread / (count - 1))

    def with_noise(self, sigma: float, rng: np.random.Generator) -> Self:
        """The moments after adding Gaussian noise to every sample, exact in distribution.

        Of the noise's `count` dimensions, one moves the mean, one lies along the centred
        samples, and the rest add a chi-squared term to the scatter.
        """
        n, shape = self.count, self.mean.shape
        mean = self.mean + rng.normal(0, sigma / np.sqrt(n), shape)
        along = np.sqrt(self.variance * (n - 1)) + rng.normal(0, sigma, shape)
        across = 2 * sigma**2 * rng.standard_gamma((n - 2) / 2, shape)
        return type(self)(n, mean, (along**2 + across) / (n - 1))


def welch_t(a: Moments, b: Moments, *, least_error: float = 0.0) -> Floats:
    """(mean a - mean b) / sqrt(variance a / count a + variance b / count b), at each point.

    Where neither group varies, t is 0 if the means agree and infinite if they do not. A
    positive `least_error` bounds the denominator from below, and so keeps t finite.
    """
    difference = a.mean - b.mean
    error = np.sqrt(a.variance / a.count + b.variance / b.count)
    if least_error:
        return difference / np.maximum(error, least_error)
    with np.errstate(divide="ignore"):
        return np.divide(difference, error, out=np.zeros_like(error), where=difference != 0)


def confirmed_t(first: NDArray, second: NDArray) -> NDArray:
    """What two independent tests agree on: the smaller |t|, or 0 where their signs differ."""
    return np.maximum(np.maximum(np.minimum(first, second), -np.maximum(first, second)), 0)


def threshold(points: int, smaller_group: int, *, confirmed: bool = False) -> float:
    """The |t| that `points` clean points all stay under, but for `FALSE_ALARM_RATE`.

    Bonferroni's bound, which holds however the points are correlated, on Student's distribution
    with the fewest degrees of freedom that Welch's test can have. With `confirmed`, it is the
    limit for `confirmed_t`. It is never below the customary 4.5.
    """
    tail = FALSE_ALARM_RATE / (2 * max(points, 1))
    return max(TVLA_THRESHOLD, _student_limit(tail**0.5 if confirmed else tail, smaller_group - 1))


def _student_limit(tail: float, freedom: int) -> float:
    """The t that is passed with the chance `tail`."""
    if freedom < 200:
        from scipy.special import stdtrit

        return -float(stdtrit(freedom, tail))
    # Fisher's series (Abramowitz and Stegun, 26.7.5) is right to six digits here, and spares the
    # import of SciPy, which takes longer than a small test.
    z = -NormalDist().inv_cdf(tail)
    terms = (
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
    )
    return z + sum(term / freedom**power for power, term in enumerate(terms, 1))
