import json
from functools import partial

import numpy as np
import onnxruntime
import pytest
import torch
from scipy import stats

import mantlet
from mantlet import InputError
from mantlet.cli import run
from mantlet.comparison import intervals
from mantlet.training.run import Job
from tests.training.helper import robust_and_fragile, small_digits


def make_model():
    nn = torch.nn
    return nn.Sequential(nn.BatchNorm1d(8, momentum=0.5), nn.Linear(8, 2))


def blend(step, share):
    return torch.lerp(step.clean.loss, step.attacked.loss, share)


@pytest.fixture(scope="module")
def compare():
    job = {"data": robust_and_fragile(), "eps": 0.1, "epochs": 3}
    return partial(mantlet.compare, make_model, **job, effort="quick", attack_steps=1)


@pytest.fixture
def trained(monkeypatch):
    """The seed of each run that is trained."""
    seeds, train = [], Job.run
    monkeypatch.setattr(Job, "run", lambda job: seeds.append(job.recipe.seed) or train(job))
    return seeds


def test_a_real_gain_is_marked_and_a_defence_ties_with_its_copy(compare):
    result = compare(defences={"none": "none", "adv": "adv", "copy": lambda s: s.attacked.loss})
    gain, tie = result.difference("adv", "none"), result.difference("copy", "adv")
    assert gain.robust_accuracy.low > 0.1
    assert gain.clean_accuracy.value < 0
    assert tie.robust_accuracy.value == 0
    lines = {line.split("  ")[0]: line for line in str(result).splitlines()}
    assert "*" in lines["adv - none"]
    assert "*" not in lines["copy - adv"]
    first, second, _ = result.rows["adv"].runs
    assert not torch.equal(first.state_dict["1.weight"], second.state_dict["1.weight"])
    (mine := make_model()).load_state_dict(second.state_dict)
    alone = mantlet.evaluate(mine.eval(), compare.keywords["data"], 0.1, effort="quick")
    assert alone.robust_accuracy == second.robust_accuracy
    assert alone.certified_accuracy == second.certified_accuracy


def test_finished_runs_survive_a_kill_and_edits_are_trained_again(compare, trained, tmp_path):
    def killed(step):
        raise KeyboardInterrupt

    compare = partial(compare, out=tmp_path, runs=1)
    with pytest.raises(KeyboardInterrupt):
        compare(defences={"../a": partial(blend, share=0.01), "b": killed})
    assert len(trained) == len(list(tmp_path.iterdir())) == 2
    first = compare(defences={"../a": partial(blend, share=0.01), "b": "none"})
    assert len(trained) == 3
    other_attack = compare(defences={"b": "none"}, attack=lambda *a: a[1])
    assert len(trained) == 3
    before, after = (result.rows["b"].runs[0] for result in (first, other_attack))
    assert before.robust_accuracy < after.robust_accuracy == before.clean_accuracy
    assert before.seconds == after.seconds
    assert "Only the chosen attacks" in str(other_attack)
    test = compare.keywords["data"].test
    (logits,) = onnxruntime.InferenceSession(after.file).run(None, {"input": test.x})
    assert np.mean(logits.argmax(1) == test.y) == after.clean_accuracy
    compare(defences={"../a": partial(blend, share=0.1)})
    assert len(trained) == 4


def test_the_command_gives_every_defence_the_same_network(tmp_path, monkeypatch, capsys):
    digits = small_digits(300).train
    monkeypatch.chdir(tmp_path)
    np.savez("d.npz", x=digits.x.repeat(2, 2).repeat(2, 3)[..., 4:20, 4:20], y=digits.y)
    command = "compare --data d.npz --eps 0.1 --defences none,ibp --runs 1 --epochs 1 --width 0.1"
    assert run([*command.split(), "--attack", "fgsm", "--json", "c.json"]) == 0
    assert "and not the seed" in capsys.readouterr().out
    none, ibp = (
        row["recipe"] for row in json.loads((tmp_path / "c.json").read_text())["rows"].values()
    )
    assert {name for name in none | ibp if none[name] != ibp[name]} == {"defence", "eps_warm_up"}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"defences": ["adv", "magic"]}, "defence magic: --defence must be one of"),
        ({"defences": ["adv", lambda: 0]}, r"function of \(step\)"),
        ({"defences": ["adv", "adv"]}, "two defences"),
        ({"defences": []}, "at least one"),
        ({"defences": ["adv", {"defence": "mart", "seed": 1}]}, "share their seeds"),
        ({"defence": "adv"}, "a list"),
        ({"runs": 0}, "--runs"),
        ({"effort": "much"}, "--effort"),
        ({"attack": "magic"}, "no attack"),
        ({"seed": 2**32 - 1}, "--seed"),
    ],
)
def test_bad_input_is_refused_before_any_training(compare, trained, options, cause):
    with pytest.raises(InputError, match=cause):
        compare(**options)
    assert not trained


def test_one_run_gets_wilsons_interval():
    found = intervals.accuracy(np.arange(200)[None] < 150)
    wanted = stats.binomtest(150, 200).proportion_ci(method="wilson")
    assert (found.low, found.high) == pytest.approx(wanted)


@pytest.mark.parametrize(("runs", "luck"), [(1, 0.0), (3, 0.0), (3, 0.3), (8, 0.3)])
def test_intervals_cover_the_truth(runs, luck):
    """A sample is right if its ease, the run's luck and chance add up to more than zero."""
    random, spread = np.random.default_rng(0), np.sqrt(1 + luck**2 + 0.25)
    truth, other = stats.norm.cdf(np.array([0.8, 0.6]) / spread)
    covered = np.zeros(3)
    for _ in range(trials := 500):
        ease = random.normal(size=300)
        a, b = (
            skill + ease + random.normal(0, luck, (runs, 1)) + random.normal(0, 0.5, (runs, 300))
            > 0
            for skill in (0.8, 0.6)
        )
        found = intervals.accuracy(a), intervals.difference(a, b)
        found += (intervals.difference(a[:1], b[:1]),)
        truths = truth, truth - other, truth - other
        covered += [e.low <= t <= e.high for e, t in zip(found, truths, strict=True)]
    assert min(covered[:2]) / trials > 0.925
    # The control: one run cannot cover the luck of a seed.
    assert (covered[2] / trials < 0.6) == bool(luck)
