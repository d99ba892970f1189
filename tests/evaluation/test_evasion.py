"""The attack on a model and its detector, where the exact answer is a linear programme."""

import numpy as np
import pytest
from scipy.optimize import linprog

import mantlet
from mantlet.network import INPUT, Builder, Guarded, ops

EPS, SIZE = 0.1, 20


def dense(weight, bias):
    return ops.Dense(np.float32(np.atleast_2d(weight)), np.float32(np.atleast_1d(bias)))


def linear(weight, alarms, offsets):
    builder = Builder((SIZE,))
    builder.add(dense([0 * weight, weight], [0, -weight.sum() / 2]))
    classifier = builder.network()
    names = [builder.add(dense(*alarm), INPUT) for alarm in zip(alarms, offsets, strict=True)]
    return Guarded.of(classifier, list(builder.nodes.values())[1:], names)


@pytest.fixture(scope="module")
def problem():
    random = np.random.default_rng(0)
    weight, x = random.normal(size=SIZE), np.float32(random.uniform(0.3, 0.7, (200, SIZE)))
    return weight, x, np.int64((x - 0.5) @ weight > 0), random


def test_it_finds_what_a_linear_programme_finds(problem):
    weight, x, y, random = problem
    watched = weight + 0.5 * random.normal(size=SIZE)
    alarms = np.stack([watched, -weight - 0.5 * random.normal(size=SIZE)]) * [[3], [30]]
    offsets = -alarms.sum(1) / 2 + [1.2, -9]

    def can_evade(sample, label):
        sign = 1 - 2 * label
        box = np.stack([sample - EPS, sample + EPS], 1)
        best = linprog(-sign * weight, alarms, -offsets, bounds=box)
        return best.success and -best.fun - sign * weight.sum() / 2 > 0

    truth = np.mean([can_evade(*pair) for pair in zip(x, y, strict=True)])
    guarded = linear(weight, alarms, offsets)
    result = mantlet.evaluate(guarded, (x, y), EPS, bounds=(0, 1))
    blind = (1 - result.guard.detection_rate) * result.guard.fooled / len(x)
    assert blind + 0.1 < truth < 1 - result.robust_accuracy - 0.05
    assert truth - 0.02 <= result.guard.wrong_and_unflagged <= truth
    assert result.guard.false_alarms == guarded.flags(x).mean()


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize(("offset", "flags"), [(1, True), (-1, False)])
def test_flags_never_raise_the_robust_accuracy(problem, norm, offset, flags):
    weight, x, y, _ = problem
    guarded, options = linear(weight, [0 * weight], [offset]), {"bounds": (0, 1), "norm": norm}
    bare, result = (
        mantlet.evaluate(model, (x, y), EPS, effort="quick", **options)
        for model in (guarded.classifier, guarded)
    )
    assert bare.guard is None
    assert result.robust_accuracy == bare.robust_accuracy < 0.6
    assert result.guard.detection_rate == result.guard.informed_detection_rate == flags
    assert result.guard.guarded_accuracy == (0 if flags else bare.robust_accuracy)
    assert result.guard.wrong_and_unflagged == pytest.approx(
        0 if flags else 1 - bare.robust_accuracy
    )


def test_a_detector_that_cannot_be_read_is_left_out_with_a_warning(problem, caplog):
    weight, x, y, _ = problem
    model = linear(weight, [weight], [0]).to_onnx()
    next(node for node in model.graph.node if node.op_type == "Max").op_type = "Min"
    assert mantlet.evaluate(model, (x, y), EPS, bounds=(0, 1), effort="quick").guard is None
    assert "without its flag" in caplog.text
