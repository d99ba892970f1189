"""Each loss beside its formula, written out with plain PyTorch modules."""

import itertools
import logging
from copy import deepcopy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import mantlet
from mantlet.attacks import Threat
from mantlet.network import Builder
from mantlet.network.ops import Dense, Tanh
from mantlet.training.defences import DEFENCES, Batch, Fast, Step
from mantlet.training.heads import Softmax
from mantlet.training.trainee import Trainee
from tests.training.helper import accuracy_under_foolbox, robust_and_fragile

EPS = 0.1


def pair(seed=0):
    """The same small model for mantlet and for the formulas."""
    torch.manual_seed(seed)
    native = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3))
    native[0].weight.data *= 4
    native[2].weight.data *= 4
    builder = Builder((5,))
    for layer in native:
        arrays = [p.detach().numpy() for p in layer.parameters()]
        builder.add(Dense(*arrays) if arrays else Tanh())
    return Trainee(builder.network(), Softmax(3), torch.device("cpu")), native


def step_of(name, model, ramp=1.0):
    generator = torch.Generator().manual_seed(0)
    x, y = torch.rand(64, 5, generator=generator), torch.arange(64) % 3
    defence = DEFENCES[name](10, None)
    return defence, Step(model, Batch(x, y, Threat(EPS), generator, 1, ramp), defence)


def kl(first, second):
    return F.kl_div(second.log_softmax(1), first.softmax(1), reduction="none").sum(1)


def trades(f, x, y, adversarial):
    return F.cross_entropy(f(x), y) + 6 * kl(f(x), f(adversarial)).mean()


def mart(f, x, y, adversarial):
    p, rows = f(adversarial).softmax(1), torch.arange(len(y))
    first, second = p.topk(2).indices.T
    runner_up = p[rows, first.where(first != y, second)]
    boosted = -p[rows, y].log() - (1.0001 - runner_up).log()
    return (boosted + 5 * kl(f(x), f(adversarial)) * (1 - f(x).softmax(1)[rows, y])).mean()


def helped(f, x, y, adversarial):
    labels = pair(1)[1](adversarial).argmax(1)
    extra = F.cross_entropy(f(x + 2 * (adversarial - x)), labels)
    return trades(f, x, y, adversarial) + 0.25 * extra


def awp(f, x, y, adversarial):
    """Moves the weights in place, as the authors do; the gradient is taken where they end up."""
    trades(f, x, y, adversarial).backward()
    for weight in f[0].weight, f[2].weight:
        weight.data += 0.005 * weight.data.norm() * weight.grad / weight.grad.norm()
    f.zero_grad()
    return trades(f, x, y, adversarial)


def intervals(f, x, y, _):
    low, high = (x - EPS).clamp(0, 1), (x + EPS).clamp(0, 1)
    up, down = f[0].weight.relu().T, (-f[0].weight).relu().T
    low, high = ((a @ up - b @ down + f[0].bias).tanh() for a, b in [(low, high), (high, low)])
    rows, bias = f[2].weight - f[2].weight[y, None], f[2].bias - f[2].bias[y, None]
    worst = torch.maximum(rows * low[:, None], rows * high[:, None]).sum(2) + bias
    return 0.25 * F.cross_entropy(f(x), y) + 0.75 * F.cross_entropy(worst, y)


FORMULAS = {
    "none": lambda f, x, y, _: F.cross_entropy(f(x), y),
    "adv": lambda f, x, y, adversarial: F.cross_entropy(f(adversarial), y),
    "fast": lambda f, x, y, adversarial: F.cross_entropy(f(adversarial), y),
    "trades": trades,
    "mart": mart,
    "awp": awp,
    "help": helped,
    "ibp": intervals,
}


@pytest.mark.parametrize("name", DEFENCES)
def test_the_loss_and_its_gradient_follow_the_formula(name):
    model, native = pair()
    before = deepcopy(model.state_dict())
    defence, step = step_of(name, model)
    defence.standard = pair(1)[0]
    loss = defence(step)
    expected = FORMULAS[name](native, step.batch.x, step.batch.y, step.examples)
    torch.testing.assert_close(loss, expected)
    ours = torch.autograd.grad(loss, list(model.body.parameters()))
    torch.testing.assert_close(ours, torch.autograd.grad(expected, list(native.parameters())))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert (step.examples - step.batch.x).abs().max() <= EPS + 1e-6


@pytest.mark.parametrize(("name", "share"), [("adv", 0.99), ("fast", 0.9), ("trades", 0.7)])
def test_the_attack_climbs_its_own_objective_nearly_as_far_as_the_best_corner(name, share):
    model, native = pair()
    _, step = step_of(name, model)
    x, y = step.batch.x, step.batch.y

    def objective(points):
        scores = native(points.clamp(0, 1))
        each = F.cross_entropy(scores, y, reduction="none")
        return kl(native(x), scores) if name == "trades" else each

    corners = torch.tensor(list(itertools.product((-EPS, EPS), repeat=5)))
    best = torch.stack([objective(x + corner) for corner in corners]).amax(0)
    assert objective(step.examples).mean() > share * best.mean()


def test_fast_notices_a_model_that_beats_only_the_single_step(caplog):
    class Ridge(nn.Module):
        """Wrong only on a narrow ridge at 0.6 eps, which one long step jumps over."""

        def redraw(self):
            pass

        def forward(self, x):
            rival = 1 - 5 * ((x - 0.56) / EPS).abs().mean(1)
            return torch.stack([torch.zeros_like(rival), rival], 1)

    def overfits(model, x, y):
        defence = Fast(20, 0.1)
        batch = Batch(x, y, Threat(EPS), torch.Generator().manual_seed(0))
        with caplog.at_level(logging.WARNING):
            defence.attack(Step(model, batch, defence))
        return bool(defence.has_overfitted)

    model, native = pair()
    x = torch.rand(128, 5, generator=torch.Generator().manual_seed(0))
    assert not overfits(model, x, native(x).argmax(1))
    assert not caplog.text
    assert overfits(Ridge(), torch.full((128, 5), 0.5), torch.zeros(128, dtype=torch.long))
    assert "Catastrophic overfitting" in caplog.text


@pytest.mark.parametrize("name", sorted(set(DEFENCES) - {"none", "adv"}))
def test_each_defence_gives_up_the_fragile_features(name):
    features = robust_and_fragile()
    network = mantlet.train(features, 0.1, defence=name, widths=[16], epochs=3).network
    assert accuracy_under_foolbox(network, features, 0.1)[1] > 0.8


def test_interval_training_is_chosen_by_a_certificate_that_evaluate_confirms():
    features = robust_and_fragile()
    result = mantlet.train(features, 0.1, defence="ibp", widths=[16, 16], epochs=12)
    certified = mantlet.evaluate(result.network, features, 0.1, effort="quick").certified_accuracy
    assert certified > 0.8
    assert np.isclose(result.validation.robust_accuracy, certified, atol=0.07)
