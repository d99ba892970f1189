"""No attack may ever exceed a bound."""

import numpy as np
import pytest
import torch

from mantlet.attacks import Threat, apgd, targeted_margin
from mantlet.evaluation.certificates import Certifier
from mantlet.evaluation.intervals import unbounded
from mantlet.evaluation.relaxations import can_relax, relax
from mantlet.network import Runner, ops, to_module
from tests.evaluation.networks import ACTIVATIONS, Maker, branching_network, dense_network

CPU = torch.device("cpu")
each_norm = pytest.mark.parametrize("norm", ["linf", "l2"])


def samples(network, count, seed=0):
    x = torch.rand(count, *network.input_shape, generator=torch.Generator().manual_seed(seed))
    x = (1.4 * x - 0.2).clamp(0, 1)  # some features lie on the bounds
    return x, to_module(network)(x).argmax(1)


def attained(network, x, y, threat):
    """The highest lead of each class that an attack reaches, scored by onnxruntime."""
    rows, targets = torch.cartesian_prod(torch.arange(len(x)), torch.arange(network.classes)).T
    goal = torch.stack([y[rows], targets], 1)

    def never(points, scores, goal):
        return torch.zeros(len(goal), dtype=torch.bool)

    module = to_module(network)
    points = apgd(module, x[rows], goal, threat, steps=25, loss=targeted_margin, stop=never)
    leads = targeted_margin(torch.tensor(Runner(network)(points.numpy())), goal)
    return leads.masked_fill(targets == y[rows], -torch.inf).view(len(x), -1)


@each_norm
@pytest.mark.parametrize("make", [dense_network, branching_network])
@pytest.mark.parametrize("seed", range(len(ACTIVATIONS)), ids=lambda i: ACTIVATIONS[i].describe())
def test_no_attack_exceeds_a_bound(make, seed, norm):
    network = make(ACTIVATIONS[seed], seed)
    assert not unbounded(network)
    x, y = samples(network, 12, seed)
    certifier, certified = Certifier(network, CPU), 0
    for eps in (1e-5, 0.003, 0.04):
        threat = Threat(eps, norm)
        rough, fine = (certifier.margins(threat.around(x), y, work) for work in (0, 1e9))
        assert (attained(network, x, y, threat) <= fine).all()
        assert (fine <= rough).all()
        certified += int((fine < 0).all(1).sum())
    assert certified, "bounds that certify nothing would pass too"


@pytest.mark.parametrize("op", filter(can_relax, ACTIVATIONS), ids=lambda op: op.describe())
def test_lines_enclose_their_function(op):
    generator = torch.Generator().manual_seed(0)
    scale = 10 ** torch.linspace(-4, 2, 3000)[:, None]
    centres = torch.randn(3000, 1, generator=generator) * 2
    ordered = (centres + scale * torch.randn(3000, 3, generator=generator)).sort().values
    low, clean, high = ordered.split(1, dim=1)
    lower, upper = relax(op, clean, (low, high), None)
    x = low.double().lerp(high.double(), torch.linspace(0, 1, 301).double())
    change, stray = x - clean, op.run(None, x) - op.run(None, clean.double())
    assert (stray <= upper.slope * change + upper.gap + 1e-6).all()
    assert (stray >= lower.slope * change - lower.gap - 1e-6).all()


@each_norm
def test_a_linear_model_is_bounded_exactly_but_for_the_rounding_margin(norm):
    maker = Maker((20,), seed=0)
    maker.dense(8)
    maker.dense(2)
    network = maker.network()
    x, _ = samples(network, 10)
    x, y = 0.25 + x / 2, torch.zeros(10, dtype=torch.long)
    first, second = (node.op for node in network.nodes)
    weight = (second.weight[1] - second.weight[0]).astype("f8") @ first.weight
    scores = Runner(network)(x.numpy())
    exact = scores[:, 1] - scores[:, 0] + 0.1 * np.linalg.norm(weight, 1 if norm == "linf" else 2)
    excess = Certifier(network, CPU).margins(Threat(0.1, norm).around(x), y)[:, 1].numpy() - exact
    assert (excess > 0).all() and (excess < 1e-3).all()


def test_linear_bounds_beat_intervals():
    network = dense_network(ops.Relu(), seed=1)
    x, y = samples(network, 100)
    region = Threat(0.02).around(x)
    (low, high), *_ = (
        to_module(network).bounds(region.low, region.high, [network.nodes[-1].name]).values()
    )
    by_intervals = high.scatter(1, y[:, None], -torch.inf).amax(1) < low.gather(1, y[:, None])[:, 0]
    rough, fine = (
        (Certifier(network, CPU).margins(region, y, work) < 0).all(1) for work in (0, 1e9)
    )
    assert by_intervals.sum() < rough.sum() < fine.sum()


def test_a_lead_that_only_rounding_gives_is_not_certified():
    """In float32 the label leads by one unit in the last place; another order of sums may not."""
    maker = Maker((2,), seed=0)
    weight = np.array([[1000, -1000], [1000, -1000]], "f4")
    maker.add(ops.Dense(weight, np.array([1e-4, 0], "f4")))
    x, y = torch.tensor([[0.9, 0.3]]), torch.tensor([0])
    assert to_module(maker.network())(x).diff() < 0
    assert Certifier(maker.network(), CPU).margins(Threat(0).around(x), y)[0, 1] > 0


def test_every_one_of_many_classes_is_bounded_before_a_sample_is_certified():
    network = dense_network(ops.Relu(), seed=0, classes=25)
    x, y = samples(network, 20)
    threat = Threat(0.02)
    margins = Certifier(network, CPU).margins(threat.around(x), y, 1e9)
    assert (attained(network, x, y, threat) <= margins).all() and (margins < 0).all(1).any()
