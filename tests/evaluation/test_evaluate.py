"""`evaluate`'s figures, checked against onnxruntime, theory and AutoAttack."""

import copy
import json

import numpy as np
import onnxruntime
import pytest
import scipy.stats
import torch
from pyautoattack import AutoAttack
from torch import nn

import mantlet
from mantlet import InputError, attacks
from mantlet.cli import run
from mantlet.evaluation import sweep
from mantlet.evaluation.result import wilson_interval
from mantlet.network import Runner, ops, save
from mantlet.results import plain
from tests.attacks.models import Noisy, digit_model, digits, survivors
from tests.evaluation.networks import Maker, dense_network, digit_network

EPS = 0.04
NAMES = ["fgsm", "pgd", "cw", "apgd-ce", "apgd-dlr", "apgd-t", "fab", "square"]


def quick(model, eps=EPS, data=None, **options):
    return mantlet.evaluate(model, data or digits(), eps, **{"effort": "quick"} | options)


@pytest.fixture(scope="module")
def result():
    return mantlet.evaluate(digit_network(), digits(), EPS, curve=True, effort="quick")


@pytest.fixture
def files(tmp_path):
    x, y = digits()
    save(digit_network(), tmp_path / "model.onnx")
    np.savez(tmp_path / "data.npz", x_test=x.numpy(), y_test=y.numpy())
    return tmp_path


def command(files, *options):
    model, data = str(files / "model.onnx"), str(files / "data.npz")
    return run(["evaluate", model, "--data", data, "--effort", "quick", *map(str, options)])


@pytest.mark.parametrize(("norm", "eps"), [("linf", EPS), ("l2", 0.9)])
def test_leaves_no_more_than_autoattacks_gradient_attacks(norm, eps):
    peer = AutoAttack(
        digit_model(),
        attacks=["apgd-ce", "apgd-t"],
        eps=eps,
        norm=norm.title(),
        version="custom",
        seed=0,
    )
    peer.apgd.n_restarts = 1
    theirs = survivors(digit_model(), peer.run_standard_evaluation(*digits())[0], digits()[1])
    ours = mantlet.evaluate(digit_network(), digits(), eps, norm=norm)
    assert 0 < ours.certified_accuracy <= ours.robust_accuracy <= theirs / 100
    assert ours.signs == ()


@pytest.mark.parametrize(("norm", "eps"), [("linf", EPS), ("l2", 0.9)])
def test_saved_examples_reproduce_the_figure_under_onnxruntime(files, norm, eps):
    options = ["--save-adversarial", files / "adv.npz", "--json", files / "out.json"]
    for _ in range(2):  # the second run replaces the first's files
        assert command(files, "--eps", eps, "--norm", norm, *options) == 0
    saved, figures = np.load(files / "adv.npz"), json.loads((files / "out.json").read_text())
    x, y = (tensor.numpy().copy() for tensor in digits())
    moves = (saved["x"].astype("f8") - x[saved["index"]]).reshape(len(saved["x"]), -1)
    assert np.linalg.norm(moves, np.inf if norm == "linf" else 2, axis=1).max() <= eps
    assert saved["x"].dtype == np.float32 and saved["x"].min() >= 0 and saved["x"].max() <= 1
    x[saved["index"]] = saved["x"]
    scores = onnxruntime.InferenceSession(files / "model.onnx").run(None, {"input": x})[0]
    assert (scores.argmax(1) == y).mean() == figures["robust_accuracy"] < figures["clean_accuracy"]
    assert len(saved["index"]) == round(100 * (1 - figures["robust_accuracy"]))


def test_the_parts_of_a_result_add_up(result):
    assert result.clean_accuracy == survivors(digit_model(), *digits()) / 100
    accuracies = [result.clean_accuracy, *(attack.accuracy for attack in result.attacks)]
    assert -100 * np.diff(accuracies) == pytest.approx([attack.broken for attack in result.attacks])
    assert accuracies[-1] == result.robust_accuracy
    assert sum(c.samples * c.robust_accuracy for c in result.classes) == pytest.approx(
        100 * result.robust_accuracy
    )
    assert len(result.examples) == 8 and "examples" not in plain(result)
    for example in result.examples:
        scores = digit_model()(torch.tensor(np.stack([example.original, example.adversarial])))
        assert scores.argmax(1).tolist() == [example.label, example.predicted]
        assert example.label == digits()[1][example.index] != example.predicted


def test_the_curve_falls_through_the_headline_above_its_certificate(result):
    eps, robust, certified = np.array([list(vars(point).values()) for point in result.curve]).T
    assert (np.diff(robust) <= 0).all() and (certified <= robust).all() and eps[-1] == 2 * EPS
    assert robust[0] == result.clean_accuracy and robust[-1] < result.robust_accuracy
    assert robust[eps == EPS] == result.robust_accuracy == quick(digit_network()).robust_accuracy
    assert robust[2] == pytest.approx(quick(digit_network(), eps[2]).robust_accuracy, abs=0.011)


@pytest.mark.parametrize("successes", [0, 1, 37, 50])
def test_the_interval_is_scipys(successes):
    theirs = scipy.stats.binomtest(successes, 50).proportion_ci(method="wilson")
    assert wilson_interval(successes, 50) == pytest.approx(tuple(theirs))


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_both_figures_meet_the_truth_on_a_two_class_linear_model_of_features(norm):
    maker = Maker((3, 4), seed=0)
    maker.dense(2)
    dense = maker.network().nodes[-1].op
    x = maker.random.uniform(-3, 3, (60, 3, 4)).astype("f4")
    lead = np.diff(x.reshape(60, -1) @ dense.weight.T + dense.bias)[:, 0]
    reach = 0.4 * np.linalg.norm(np.diff(dense.weight, axis=0)[0], 1 if norm == "linf" else 2)
    found = quick(maker.network(), 0.4, (x, (lead > 0).astype(int)), norm=norm, bounds=(-5, 5))
    assert 0 < found.certified_accuracy == found.robust_accuracy == np.mean(abs(lead) > reach) < 1


@pytest.mark.parametrize("seed", range(3))
def test_no_attack_breaks_a_certified_sample(seed, tmp_path):
    """Chosen attacks run first and skip nothing, so a false certificate would meet an example."""
    network = dense_network([ops.Relu(), ops.Tanh(), ops.Elu()][seed], seed)
    x = np.random.default_rng(seed).random((150, 6), "f4")
    last = network.nodes[-1].op
    last.bias[:] -= Runner(network)(x).mean(0)  # so that the classes meet among the samples
    y = Runner(network)(x).argmax(1)
    certifier = sweep.Certifier(network, torch.device("cpu"))
    region = attacks.Threat(0.03).around(torch.tensor(x))
    certified = (certifier.margins(region, torch.tensor(y), 1e9) < 0).all(1).numpy()
    saved = tmp_path / "adv.npz"
    quick(network, 0.03, (x, y), bounds=(0, 1), attack=NAMES[:-1], save_adversarial=saved)
    broken = np.load(saved)["index"]
    assert certified.any() and len(broken) and not certified[broken].any()


def test_an_operator_without_a_bound_gives_no_certificate():
    maker = Maker((1, 28, 28), seed=0)
    maker.dense(8)
    maker.add(ops.Softmax())
    maker.dense(10)
    found = quick(maker.network(), data=digits(5))
    assert found.certified_accuracy is None and found.certified_model is None


def test_a_module_is_left_alone_and_a_seed_repeats(result):
    model = nn.Sequential(copy.deepcopy(digit_model()), nn.Dropout()).train().requires_grad_()
    state = torch.get_rng_state()
    found = quick(model)
    assert torch.equal(torch.get_rng_state(), state)
    assert all(part.training for part in model.modules())
    assert all(p.requires_grad and p.grad is None for p in model.parameters())
    assert (found.robust_accuracy, found.certified_model) == (result.robust_accuracy, "float")
    first, second = (quick(digit_network(), attack="pgd", seed=3) for _ in range(2))
    assert first == second
    assert np.array_equal(first.examples[0].adversarial, second.examples[0].adversarial)


def test_noise_is_no_defence(result):
    found = quick(Noisy(digit_model(), 0.1), data=digits(100))
    assert found.robust_accuracy <= result.robust_accuracy + 0.02
    assert found.certified_accuracy is None and "random" in found.signs[0]


def test_samples_are_taken_a_batch_at_a_time(monkeypatch, result):
    monkeypatch.setattr(sweep, "_MOST_SAMPLES_AT_ONCE", 34)
    found = quick(digit_network())
    assert found.classes == result.classes


@pytest.mark.parametrize("eps", [0, 0.9])
def test_one_sample_and_extreme_eps(eps):
    found = mantlet.evaluate(digit_network(), digits(1), eps)
    assert found.robust_accuracy == found.certified_accuracy == (eps == 0)


def test_an_attack_that_cheats_breaks_nothing_more(result):
    def swap_samples(model, x, y, threat):
        return x.roll(1, 0) * 3

    found = quick(digit_network(), attack=swap_samples)
    assert [attack.name for attack in found.attacks] == ["swap_samples"]
    assert found.robust_accuracy > result.robust_accuracy


@pytest.mark.parametrize("name", [*NAMES, "transfer"])
def test_each_attack_runs_alone_from_the_command_line(files, name):
    source = ["--source", files / "model.onnx"] * (name == "transfer")
    options = ["--eps", 0.2, "--limit", 6, "--attack", name, "--json", files / "out.json"]
    assert command(files, *options, *source) == 0
    (attack,) = json.loads((files / "out.json").read_text())["attacks"]
    assert attack["name"] == name and attack["broken"] > 0


def test_the_gate_passes_at_the_figure_and_fails_above_it(files, result, capsys):
    assert command(files, "--eps", EPS, "--require-robust", result.robust_accuracy) == 0
    assert f"{result.robust_accuracy:.2%}" in capsys.readouterr().out
    assert command(files, "--eps", EPS, "--require-robust", result.robust_accuracy + 0.01) == 1


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--eps", 8], "8/255"),
        (["--eps", EPS, "--require-robust", 90], "require-robust"),
        (["--eps", EPS, "--attack", "transfer"], "--source"),
        (["--eps", EPS, "--attack", "deepfool"], "deepfool"),
        (["--eps", EPS, "--save-adversarial", __file__], "did not write it"),
    ],
)
def test_bad_input_names_its_cause(files, options, cause, capsys):
    assert command(files, *options) == 2
    assert cause in capsys.readouterr().err


def test_labels_must_fit_the_model():
    x, y = digits(10)
    with pytest.raises(InputError, match="10 classes"):
        quick(digit_network(), data=(x, y + 5))
