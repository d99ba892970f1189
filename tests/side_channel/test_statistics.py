import numpy as np
import pytest
from scipy import stats

from mantlet.side_channel import statistics
from mantlet.side_channel.statistics import Moments, confirmed_t, threshold, welch_t


def moments(x, order=1, origin=0.0):
    sums = [((x - origin) ** k).sum(0) for k in range(1, 5)]
    return Moments.from_sums(len(x), sums, order=order, origin=origin)


@pytest.mark.parametrize("order", [1, 2])
def test_t_agrees_with_scipy_under_a_large_offset(order):
    rng = np.random.default_rng(0)
    a, b = 1e6 + rng.normal(0, 1, (300, 20)), 1e6 + rng.normal(0.2, 2, (500, 20))
    found = welch_t(moments(a, order, a[0]), moments(b, order, b[0]))
    if order == 2:
        a, b = (a - a.mean(0)) ** 2, (b - b.mean(0)) ** 2
    assert found == pytest.approx(stats.ttest_ind(a, b, equal_var=False).statistic, abs=1e-7)


def test_points_without_variance():
    a, b = moments(np.tile([3.0, 3.0, 5.0], (10, 1))), moments(np.tile([3.0, 4.0, 4.0], (10, 1)))
    assert welch_t(a, b).tolist() == [0, -np.inf, np.inf]
    assert welch_t(a, b, least_error=0.1) == pytest.approx([0, -10, 10])


def test_noise_on_moments_is_distributed_as_noise_on_samples():
    rng = np.random.default_rng(1)
    x = np.tile(rng.integers(0, 8, (6, 1)), 20_000).astype(float)
    quick, plain = moments(x).with_noise(2.0, rng), moments(x + rng.normal(0, 2.0, x.shape))
    assert stats.ks_2samp(quick.mean, plain.mean).pvalue > 0.01
    assert stats.ks_2samp(quick.variance, plain.variance).pvalue > 0.01


def test_confirmation_needs_the_same_sign_twice():
    first, second = np.array([5.0, -7.0, 9.0]), np.array([6.0, -6.0, -9.0])
    assert confirmed_t(first, second).tolist() == [5, 6, 0]


def test_threshold_meets_the_false_alarm_rate():
    points, rate = 10**8, statistics.FALSE_ALARM_RATE
    assert 2 * points * stats.t.sf(threshold(points, 50), 49) == pytest.approx(rate)
    twice = stats.t.sf(threshold(points, 50, confirmed=True), 49) ** 2
    assert 2 * points * twice == pytest.approx(rate)
    assert threshold(1, 10**6) == 4.5
    for group in 200, 201, 1_000, 10**9:
        expected = stats.t.isf(rate / 2 / points, group - 1)
        assert threshold(points, group) == pytest.approx(expected, rel=1e-6)
