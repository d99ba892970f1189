"""What every attack promises, whatever the model and the data."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from mantlet import attacks
from mantlet.attacks import Averaged, Threat
from mantlet.data import Domain
from mantlet.errors import InputError
from tests.attacks.models import Noisy, digit_model, digits, survivors

ATTACKS = {
    "fgsm": attacks.fgsm,
    "pgd": partial(attacks.pgd, steps=20),
    "perturb": partial(attacks.perturb, steps=20),
    "cw": partial(attacks.cw, steps=30),
    "apgd": partial(attacks.apgd, steps=20),
    "apgd-dlr": partial(attacks.apgd, steps=20, loss=attacks.dlr),
    "apgd-t": partial(attacks.apgd_targeted, steps=20),
    "fab": partial(attacks.fab, steps=10),
    "square": partial(attacks.square, queries=150),
    "transfer": lambda model, *rest, **more: attacks.transfer(model, *rest, source=model, **more),
}
each_attack = pytest.mark.parametrize("name", ATTACKS)
each_norm = pytest.mark.parametrize("norm", ["linf", "l2"])


def linear_problem(shape, count):
    """Two classes, on features whose ranges differ, one of them constant."""
    random = np.random.default_rng(0)
    low = random.uniform(-30, 10, shape).astype("f4")
    unit = random.uniform(1, 20, shape).astype("f4")
    unit.flat[1] = 0
    x = torch.tensor(low + unit * random.uniform(0.3, 0.7, (count, *shape)), dtype=torch.float32)
    per_unit = torch.tensor(random.normal(size=shape) * (unit > 0), dtype=torch.float32)
    weight, middle = per_unit / torch.tensor(unit).clamp(min=1), torch.tensor(low + unit / 2)

    def model(points):
        lead = ((points - middle) * weight).flatten(1).sum(1)
        return torch.stack([-lead, lead], 1) / 2

    return model, x, Domain(low, low + unit, unit, is_image=False), per_unit


@each_attack
@each_norm
@pytest.mark.parametrize("shape", [(6,), (2, 4), (2, 2, 3), (2, 1, 2, 2)], ids=str)
def test_finds_what_theory_allows_on_a_linear_model(name, norm, shape):
    model, x, domain, weight = linear_problem(shape, 40)
    eps = 0.04 if norm == "linf" else 0.1
    y, lead = model(x).argmax(1), 2 * model(x).amax(1)
    reach = eps * weight.flatten().norm(1 if norm == "linf" else 2)
    points = ATTACKS[name](model, x, y, Threat(eps, norm, domain))

    unit = torch.tensor(domain.eps_unit)
    assert ((points - x)[:, unit == 0] == 0).all()
    lengths = ((points - x) / unit)[:, unit > 0].norm(torch.inf if norm == "linf" else 2, dim=1)
    assert lengths.max() <= eps * 1.001
    broken = model(points).argmax(1) != y
    easy = lead < (0.4 if (name, norm) == ("square", "l2") else 0.85) * reach
    assert easy.sum() >= 3 and broken[easy].all()
    assert not broken[lead > 1.001 * reach].any()


@each_attack
@each_norm
def test_a_batch_of_one_stays_within_the_bounds(name, norm):
    x, y = digits(1)
    points = ATTACKS[name](digit_model(), x, y, Threat(0.5 if norm == "linf" else 20, norm))
    assert points.shape == x.shape and points.min() >= 0 and points.max() <= 1
    assert survivors(digit_model(), points, y) == 0


@each_attack
def test_leaves_the_model_and_the_global_seed_alone_and_repeats(name):
    inner = nn.Sequential(nn.Flatten(), nn.Linear(784, 8), nn.BatchNorm1d(8), nn.Linear(8, 10))
    model = Noisy(inner, 0.05).train()
    inner[3].eval()
    inner[1].weight.grad = torch.ones(8, 784)
    before, modes = copy.deepcopy(model.state_dict()), [m.training for m in model.modules()]
    x = digits(6)[0].clone()
    y, state = copy.deepcopy(model).eval()(x).argmax(1), torch.get_rng_state()

    first = ATTACKS[name](model, x, y, Threat(0.05), seed=1)
    assert torch.equal(torch.get_rng_state(), state)
    torch.rand(3)
    again, other = (ATTACKS[name](model, x, y, Threat(0.05), seed=seed) for seed in (1, 2))

    assert torch.equal(first, again) and not torch.equal(first, other)
    assert torch.equal(x, digits(6)[0]) and not first.requires_grad
    assert [m.training for m in model.modules()] == modes
    assert all(torch.equal(value, before[key]) for key, value in model.state_dict().items())
    assert (inner[1].weight.grad == 1).all() and inner[3].weight.grad is None
    assert all(parameter.requires_grad for parameter in model.parameters())


def test_averaging_sees_through_noise():
    x, y = digits()
    noisy, threat = Noisy(digit_model(), 0.5), Threat(0.06)
    noise_free, one_draw, averaged = (
        survivors(digit_model(), attacks.fgsm(model, x, y, threat), y)
        for model in (digit_model(), noisy, Averaged(noisy, 30))
    )
    assert averaged - noise_free < (one_draw - noise_free) / 2


def test_a_sample_outside_the_bounds_is_not_moved_further_than_eps():
    x = torch.tensor([[-5.0, 0.5, 7.0]])
    region = Threat(0.1).around(x)
    assert torch.allclose(region.low, torch.tensor([[-5.0, 0.4, 6.9]]))
    assert torch.allclose(region.high, torch.tensor([[-4.9, 0.6, 7.0]]))


@pytest.mark.parametrize("arguments", [(-0.1,), (float("nan"),), (0.1, "l1")])
def test_refuses_a_senseless_threat(arguments):
    with pytest.raises(InputError):
        Threat(*arguments)


@each_attack
def test_runs_inside_inference_mode(name):
    with torch.inference_mode():
        x, y = (tensor.clone() for tensor in digits(3))
        points = ATTACKS[name](digit_model(), x, y, Threat(0.5))
    assert survivors(digit_model(), points, y) == 0
