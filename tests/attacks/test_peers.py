"""Each attack beside pyautoattack's or foolbox's, with the same budget."""

import foolbox
import pytest
import torch
from pyautoattack import AutoAttack

from mantlet import attacks
from mantlet.attacks import Threat
from tests.attacks.models import digit_model, digits, survivors

THREATS = [Threat(0.04), Threat(0.9, "l2")]
each_norm = pytest.mark.parametrize("threat", THREATS, ids=lambda threat: threat.norm)


def autoattack(name, threat):
    norm = threat.norm.capitalize()
    peer = AutoAttack(
        digit_model(), attacks=[name], eps=threat.eps, norm=norm, version="custom", seed=0
    )
    peer.apgd.n_restarts = peer.fab.n_restarts = 1
    peer.apgd.n_iter = peer.apgd_targeted.n_iter = peer.fab.n_iter = 20
    peer.apgd_targeted.n_target_classes = peer.fab.n_target_classes = 3
    peer.square.n_queries, peer.square.rescale_schedule = 500, True
    return peer.run_standard_evaluation(*digits())[0]


def with_foolbox(attack, eps):
    torch.manual_seed(0)
    return attack(foolbox.PyTorchModel(digit_model(), (0, 1)), *digits(), epsilons=eps)[1]


def assert_as_strong(ours, theirs, slack):
    x, y = digits()
    clean, left, peer = (survivors(digit_model(), points, y) for points in (x, ours, theirs))
    assert 5 < peer < clean - 10, "the comparison needs an eps that breaks only some samples"
    assert left <= peer + slack


@each_norm
@pytest.mark.parametrize(
    ("name", "attack", "options", "slack"),
    [
        ("apgd-ce", attacks.apgd, {"steps": 20}, 1),
        ("apgd-dlr", attacks.apgd, {"steps": 20, "loss": attacks.dlr}, 1),
        ("apgd-t", attacks.apgd_targeted, {"steps": 20, "targets": 3}, 1),
        ("fab-t", attacks.fab, {"steps": 20, "targets": 3}, 1),
        ("square", attacks.square, {"queries": 500}, 4),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_as_strong_as_pyautoattack(name, attack, options, slack, threat):
    ours = attack(digit_model(), *digits(), threat, **options)
    assert_as_strong(ours, autoattack(name, threat), slack)


def test_fgsm_gives_foolboxs_points():
    ours = attacks.fgsm(digit_model(), *digits(), THREATS[0])
    assert torch.allclose(ours, with_foolbox(foolbox.attacks.FGSM(), THREATS[0].eps), atol=1e-6)


def test_training_pgd_gives_foolboxs_points():
    x, y = digits()
    ours = attacks.perturb(digit_model(), x, y, THREATS[0], steps=5, step_size=0.3, start=x)
    peer = foolbox.attacks.LinfPGD(rel_stepsize=0.3, steps=5, random_start=False)
    assert ((ours - with_foolbox(peer, THREATS[0].eps)).abs() < 1e-6).float().mean() > 0.999


@each_norm
def test_pgd_is_as_strong_as_foolboxs(threat):
    peer = foolbox.attacks.LinfPGD if threat.norm == "linf" else foolbox.attacks.L2PGD
    theirs = with_foolbox(peer(rel_stepsize=2.5 / 40, steps=40), threat.eps)
    assert_as_strong(attacks.pgd(digit_model(), *digits(), threat), theirs, slack=1)


def test_cw_linf_is_as_strong_as_apgd_on_a_margin():
    ours = attacks.cw(digit_model(), *digits(), THREATS[0])
    assert_as_strong(ours, autoattack("apgd-dlr", THREATS[0]), slack=1)


def test_cw_l2_comes_as_close_as_foolboxs():
    x, y = digits()
    peer = foolbox.attacks.L2CarliniWagnerAttack(5, steps=60, stepsize=0.1, initial_const=0.3)
    ours, theirs = attacks.cw(digit_model(), x, y, Threat(5, "l2"), steps=60), with_foolbox(peer, 5)
    assert survivors(digit_model(), ours, y) == survivors(digit_model(), theirs, y) == 0
    lengths = [(points - x).flatten(1).norm(dim=1).median() for points in (ours, theirs)]
    assert lengths[0] <= 1.02 * lengths[1]


@each_norm
def test_transfer_from_a_copy_needs_no_gradient_of_the_victim(threat):
    def victim(points):
        return torch.from_numpy(digit_model()(points).numpy())

    ours = attacks.transfer(victim, *digits(), threat, source=digit_model())
    assert_as_strong(ours, autoattack("apgd-dlr", threat), slack=2)
