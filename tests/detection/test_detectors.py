"""Each kind of detector against scikit-learn or SciPy, and the choice among them."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from scipy.stats import spearmanr
from sklearn.svm import OneClassSVM

from mantlet import masking
from mantlet.data import load_data
from mantlet.detection import calibration, distances, nic
from mantlet.detection.budget import Budget, parse_memory
from mantlet.detection.evidence import Evidence, layers
from mantlet.detection.examples import Attacker
from mantlet.detection.graph import attach, dense, scorer
from mantlet.detection.selection import select
from mantlet.detection.team import calibrate
from mantlet.errors import InputError
from mantlet.network import Builder, Runner, ops


def evidence_of(network, data):
    budget = Budget(network, data.domain, 32_000)
    return Evidence(data.train, Attacker(network, 0.1, data.domain, 0), budget)


@pytest.fixture
def blobs():
    """Three clusters, and a network whose two layers both pass them on."""
    random, y = np.random.default_rng(0), np.arange(900) % 3
    x = 3 + 2 * np.eye(3)[y] + 0.2 * random.standard_normal((900, 3)) @ random.random((3, 3))
    builder = Builder((3,))
    builder.add(ops.Relu())
    builder.add(dense(np.eye(3)))
    return evidence_of(builder.network(), load_data((np.float32(x), y), bounds="data"))


def strangers():
    return np.float32(3.7 + np.random.default_rng(1).standard_normal((200, 3)) / 2)


def test_a_value_invariant_is_scikit_learns_svm(blobs):
    first = next(nic.invariants(blobs))
    known = blobs.clean.x[: len(blobs.clean) // 2]
    svm = OneClassSVM(gamma=1 / known.var(0).sum(), nu=0.05).fit(known)
    scores = scorer(blobs.network, [first])(strangers())[:, 0]
    np.testing.assert_allclose(-scores, svm.score_samples(strangers()), rtol=5e-3)


@pytest.mark.parametrize("kind", [nic.invariants, distances.provenance_invariants])
def test_a_provenance_invariant_fires_where_layers_disagree(blobs, kind):
    *_, detector = kind(blobs)
    assert (detector.kind, detector.layers) == (nic.PROVENANCE, ("relu", "dense"))
    first, last = blobs.network.nodes
    swapped = replace(blobs.network, nodes=(first, replace(last, op=dense(np.eye(3)[[1, 2, 0]]))))
    agreeing, differing = (scorer(n, [detector])(blobs.clean.x) for n in (blobs.network, swapped))
    assert np.quantile(differing, 0.1) > np.quantile(agreeing, 0.95)


def test_mahalanobis_is_scipys_distance_to_the_nearest_class(blobs, monkeypatch):
    monkeypatch.setattr(distances, "_SHRINKAGE", 0)
    x, y = blobs.clean.x, blobs.clean.y
    means = np.stack([x[y == label].mean(0) for label in range(3)])
    precision = np.linalg.inv(np.cov((x - means[y]).T))
    expected = cdist(strangers(), means, "mahalanobis", VI=precision).min(1) ** 2
    scores = scorer(blobs.network, [next(distances.mahalanobis(blobs))])(strangers())
    np.testing.assert_allclose(scores[:, 0], expected, rtol=5e-3, atol=0.05)


def test_a_compressed_invariant_ranks_as_the_whole_svm_does(network, digits):
    evidence = evidence_of(network, digits)
    layer, small = evidence.summaries[1], list(distances.value_invariants(evidence))[1]
    scale, shift = distances._standardiser(layer.clean)
    known = (layer.clean * scale + shift)[:1000]
    svm = OneClassSVM(gamma=1 / known.var(0).sum(), nu=0.05).fit(known)
    x = digits.test.x * np.linspace(0.2, 3, len(digits.test), dtype="f4")[:, None, None, None]
    whole = svm.score_samples(Runner(network, [layer.name])(x)[layer.name] * scale + shift)
    assert len(svm.support_) > 40
    assert spearmanr(-whole, scorer(network, [small])(x)[:, 0]).statistic > 0.9


def test_every_small_detector_keeps_its_flags_in_fixed_point(network, digits):
    evidence = evidence_of(network, digits)
    kinds = distances.mahalanobis, distances.value_invariants, distances.provenance_invariants
    team = {next(kind(evidence)): 1 / 3 for kind in kinds}
    guarded = attach(network, calibrate(team, digits.train[-1000:], evidence.attacker, 0.1))
    flags = masking.quantise(guarded, digits).flags(digits.test.x)
    assert flags.mean() > 0.05
    assert np.mean(flags == guarded.flags(digits.test.x)) >= 0.99


def test_nic_fits_a_wide_layer_on_fewer_samples_and_leaves_out_a_huge_one(
    network, digits, monkeypatch
):
    held, svm = [], nic.one_class_svm
    monkeypatch.setattr(nic, "_WORKING_BYTES", 16_000)
    monkeypatch.setattr(nic, "one_class_svm", lambda x: held.append(x.shape) or svm(x))
    found = list(nic.invariants(evidence_of(network, digits)))
    assert held[:2] == [(125, 32), (400, 10)]
    assert [d.layers for d in found if d.kind == nic.VALUE] == [(n,) for n in layers(network)[-2:]]


def choice(objection=lambda team: None):
    """The second candidate finds most of one attack, the third is its twin, the last another."""
    random = np.random.default_rng(0)
    benign, attacked = random.normal(size=(2, 4000, 4))
    attacked[:3000, 1] += 2.5
    attacked[3000:, 3] += 9
    benign[:, 2], attacked[:, 2] = benign[:, 1], attacked[:, 1] - 0.2
    return select(benign, attacked, np.ones(4000), 0.05, objection, {})


def test_selection_takes_what_detects_and_gives_the_false_alarms_where_they_help():
    assert choice() == pytest.approx({1: 0.975, 3: 0.025})


def test_selection_keeps_to_the_budget():
    assert set(choice(lambda team: "large" if 1 in team else None)) == {2, 3}
    assert len(choice(lambda team: "slow" if len(team) > 1 else None)) == 1
    with pytest.raises(InputError, match="fits the budget: large"):
        choice(lambda team: "large")


def test_sizes_are_read_in_thousands():
    assert list(map(parse_memory, [900, "32k", "32 kB", "1.5M"])) == [900, 32e3, 32e3, 1.5e6]


@pytest.mark.parametrize("held_out", [19, 50, 500])
def test_the_threshold_keeps_the_rate_on_new_samples_even_from_few(held_out):
    random = np.random.default_rng(0)
    # For uniform scores the true rate of a threshold t is 1 - t.
    rates = [1 - calibration.threshold(random.random(held_out), 0.05) for _ in range(4000)]
    assert 0.035 < np.mean(rates) < 0.052


@pytest.mark.parametrize("rise", [-0.5, 0.02, 0.5])
def test_no_kind_of_benign_copy_is_flagged_far_above_the_rate(rise):
    clean = np.linspace(0, 1, 2000)
    limit = calibration.joint_threshold(
        {"clean": clean, "noisy": clean + rise, "jpeg": clean}, 0.05
    )
    rates = [np.mean(scores > limit) for scores in (clean, clean + rise, clean)]
    assert rates[0] <= 0.05 and np.mean(rates) <= 0.05 and 0.049 < max(rates) <= 0.08
