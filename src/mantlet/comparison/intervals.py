"""95% intervals from outcomes with a row for each run and a column for each test sample.

An interval for the choice of samples and Student's for the runs are added in quadrature. What is
peculiar to one sample in one run counts in both, so the result errs on the wide side.
"""

import math

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri, stdtrit

from mantlet.comparison.result import Estimate
from mantlet.evaluation.result import wilson_interval


def accuracy(outcomes: NDArray[np.bool_]) -> Estimate:
    """For one run this is Wilson's interval."""
    samples = outcomes.shape[1]
    return _widened(outcomes, *wilson_interval(outcomes.mean(0).sum(), samples), least=0)


def difference(outcomes: NDArray[np.bool_], baseline: NDArray[np.bool_]) -> Estimate:
    """For one run this is Agresti and Min's interval for paired proportions (2005).

    That adds half a sample to each of the four cells, so that few disagreements prove little.
    """
    gains = outcomes.astype(float) - baseline
    each, samples = gains.mean(0), gains.shape[1] + 2
    centre = each.sum() / samples
    reach = ndtri(0.975) * math.sqrt(((each @ each + 1) / samples - centre**2) / samples)
    return _widened(gains, centre - reach, centre + reach, least=-1)


def _widened(values: NDArray, low: float, high: float, least: float) -> Estimate:
    value, runs = float(values.mean()), len(values)
    reach = stdtrit(runs - 1, 0.975) * values.mean(1).std(ddof=1) / runs**0.5 if runs > 1 else 0
    low, high = value - math.hypot(value - low, reach), value + math.hypot(high - value, reach)
    return Estimate(value, max(low, least), min(high, 1))
