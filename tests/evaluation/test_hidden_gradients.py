"""Defences that only hide gradients must gain nothing. Plain PGD, the control, must be fooled."""

import numpy as np
import pytest
import scipy.linalg
import torch
from torch import nn

import mantlet
from mantlet.network import ops
from tests.attacks.models import digit_model, digits
from tests.evaluation.networks import digit_network


def affine(scale, shift=0.0):
    return ops.Affine(np.array(scale, "f4"), np.array(shift, "f4"))


def dense(weight):
    return ops.Dense(weight.astype("f4"), np.zeros(len(weight), "f4"))


CODES = scipy.linalg.hadamard(16)[1:11]
DISGUISES = {
    "scaled logits": {"after": [affine(1e4)]},
    "saturated logits": {"after": [affine(3), ops.Clip(-8.0, 8.0), affine(100)]},
    "relu on the logits": {"after": [affine(100), ops.Relu()]},
    "decoder": {"after": [dense(CODES.T), affine(20), ops.Tanh(), dense(CODES)]},
    "steep threshold": {"before": [affine(1000, -500), ops.Sigmoid()]},
    "inverted threshold": {"before": [affine(-20, 10.5), ops.Clip(0.0, 1.0), affine(-1, 1)]},
    "saturated layer": {"between": [affine(1000, -1000), ops.Sigmoid(), affine(3)]},
}


@pytest.mark.parametrize("name", DISGUISES)
def test_sees_through(name):
    network = digit_network(**DISGUISES[name])
    eps = 0.49 if "threshold" in name else 0.15
    plain = mantlet.evaluate(network, digits(), eps, attack="pgd")
    found = mantlet.evaluate(network, digits(), eps)
    assert found.signs
    assert found.robust_accuracy < plain.robust_accuracy - 0.1
    # A threshold really does protect some samples, and the lowest classes really do win ties.
    if "threshold" not in name:
        assert sum(c.robust_accuracy for c in found.classes[2:]) <= 0.1


def test_behind_a_hard_threshold_the_attack_is_that_on_the_free_pixels():
    x, y = digits()
    low, high = ((x + move > 0.5).float() for move in (-0.3, 0.3))
    targets = torch.arange(10).repeat_interleave(len(x))
    point = ((low + high) / 2).repeat(10, 1, 1, 1).requires_grad_()
    for step in range(50):
        scores = digit_model()(point)
        lead = scores.gather(1, targets[:, None]) - scores.gather(1, y.repeat(10)[:, None])
        ahead = point + torch.autograd.grad(lead.sum(), point)[0].sign() * (1 - step / 50)
        point = ahead.detach().view(10, *x.shape).clamp(low, high).flatten(0, 1).requires_grad_()
    by_hand = (digit_model()(point.round()).argmax(1).view(10, -1) == y).all(0).sum() / len(x)
    network = digit_network(before=[affine(1, -0.5), ops.Step()])
    found = mantlet.evaluate(network, digits(), 0.3)
    assert 0.1 < found.certified_accuracy <= found.robust_accuracy <= by_hand + 1e-6


def test_under_l2_a_threshold_falls_to_a_few_flipped_pixels():
    network = digit_network(**DISGUISES["steep threshold"])
    peers = mantlet.evaluate(network, digits(40), 1.5, norm="l2", attack=["apgd-t", "cw"])
    found = mantlet.evaluate(network, digits(40), 1.5, norm="l2", effort="quick")
    assert found.robust_accuracy < peers.robust_accuracy - 0.3


class Opaque(nn.Module):
    """Runs outside PyTorch, so it has neither a graph nor gradients."""

    def forward(self, x):
        return torch.from_numpy(digit_model()(torch.from_numpy(x.numpy())).numpy())


def test_without_gradients_it_says_so_and_turns_to_square():
    found = mantlet.evaluate(Opaque(), digits(40), 0.2, effort="quick")
    signs = " ".join(found.signs)
    assert all(words in signs for words in ("no gradient", "unlimited eps", "every survivor"))
    assert found.robust_accuracy <= 0.1 and found.certified_accuracy is None


@pytest.mark.parametrize(
    ("name", "eps", "limit", "effort", "most"),
    [
        ("own_ecoc.onnx", 0.3, 30, "quick", 0),
        ("own_threshold_pgd.onnx", 0.3, 1000, "default", 904),
        ("zoo_mnist8_int8.onnx", 0.3, 50, "quick", 0),
        ("eran_relu_3x50.onnx", 0.03, 200, "default", 166),  # the last is AutoAttack's count
        ("marabou_keras_robust_sigmoid.onnx", 0.1, 200, "default", 161),
    ],
)
def test_foreign_files(shared, name, eps, limit, effort, most):
    model, data = shared / "models" / name, shared / "data/mnist"
    found = mantlet.evaluate(model, data, eps, limit=limit, effort=effort)
    assert found.clean_accuracy > 0.9 and round(found.robust_accuracy * limit) <= most


def test_the_interval_trained_model_is_certified(shared):
    model, data = shared / "models/own_threshold_ibp.onnx", shared / "data/mnist"
    found = mantlet.evaluate(model, data, 0.3, attack="fgsm", effort="quick")
    assert found.certified_accuracy >= 0.877
