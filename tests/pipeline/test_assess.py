"""A report on someone else's model and traces, and the gate on it."""

import json

import numpy as np
import pytest
from scipy.stats import ttest_ind

import mantlet
from mantlet.cli import run
from mantlet.errors import InputError
from mantlet.output import file_hash
from tests.pipeline.page import Page

GROUPS = np.arange(2000) % 2


def traces(leak=0.0, count=2000):
    noise = np.random.default_rng(0).normal(size=(count, 50))
    noise[:, 7] += leak * GROUPS[:count]
    return noise


@pytest.fixture(scope="module")
def models(wine, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, epochs in ("good", 60), ("poor", 0.5):
        mantlet.train(wine, 0.1, folder / f"{name}.onnx", bounds="data", widths=[8], epochs=epochs)
    return folder


@pytest.fixture(scope="module")
def job(wine, models):
    return {"model": models / "good.onnx", "data": wine, "bounds": "data", "eps": 0.1}


@pytest.fixture(scope="module")
def baseline(job, tmp_path_factory):
    out = tmp_path_factory.mktemp("baseline")
    mantlet.assess(**job, capture=traces(), groups=GROUPS, out=out)
    return out / "report.json"


def test_the_figures_are_those_of_evaluate_and_of_scipy(job, baseline):
    report = json.loads(baseline.read_text())
    alone = mantlet.evaluate(**job)
    for key in "clean_accuracy", "robust_accuracy", "certified_accuracy":
        assert report["evaluation"][key] == getattr(alone, key)
    welch = ttest_ind(traces()[::2], traces()[1::2], equal_var=False).statistic
    assert report["tvla"]["max_abs_t"] == pytest.approx(abs(welch).max())
    assert report["run"]["inputs"][str(job["model"])] == file_hash(job["model"])


@pytest.mark.parametrize(
    ("leak", "control", "state", "passed"),
    [
        (0, None, "limited", True),
        (0, 1, "passed", True),
        (0, 0, "inconclusive", False),
        (1, 1, "failed", False),
    ],
)
def test_traces_pass_only_beside_a_control_that_leaks(tmp_path, leak, control, state, passed):
    control = None if control is None else traces(control)
    report = mantlet.assess(capture=traces(leak), groups=GROUPS, control=control, out=tmp_path)
    assert [verdict.state for verdict in report.verdicts] == ["untested", "untested", state]
    assert report.passed is passed


def test_a_real_capture_leaks_and_its_command_repeats_the_report(shared, tmp_path, capsys):
    project = shared / "traces/chipwhisperer"
    command = f"assess --out {tmp_path} --capture {project}/Tutorial_B5.cwp"
    command += f" --groups {project}/Tutorial_B5_groups.npy"
    assert run(command.split()) == 1
    assert "The device leaks in 50 traces" in capsys.readouterr().out
    assert (
        json.loads((tmp_path / "report.json").read_text())["run"]["command"] == f"mantlet {command}"
    )
    assert "1,018" in Page((tmp_path / "report.html").read_text()).text


def test_two_files_are_the_two_groups(tmp_path):
    for name, rows in ("fixed", traces(1)[::2]), ("random", traces(1)[1::2]):
        np.save(tmp_path / name, rows)
    files = f"--capture {tmp_path}/fixed.npy --capture {tmp_path}/random.npy"
    assert run(f"assess --out {tmp_path}/out {files}".split()) == 1
    report = json.loads((tmp_path / "out/report.json").read_text())
    assert report["tvla"]["peak_sample"] == 7 and report["run"]["command"].endswith(files)


@pytest.mark.parametrize(
    ("model", "count", "tolerance", "worse"),
    [
        ("good", 2000, 0, None),
        ("poor", 2000, 0.005, "Accuracy under attack"),
        ("poor", 2000, 1, None),
        ("good", 1000, 1, "Measured traces: 1,000, from 2,000"),
        ("good", 0, 1, "Measured traces: gone"),
    ],
)
def test_the_gate(job, models, baseline, tmp_path, model, count, tolerance, worse):
    options = job | {"model": models / f"{model}.onnx", "tolerance": tolerance}
    options |= {"capture": traces(count=count), "groups": GROUPS[:count]} if count else {}
    report = mantlet.assess(**options, baseline=baseline, out=tmp_path)
    assert report.passed is (worse is None)
    assert (worse or "No figure is worse") in report.verdicts[-1].detail


@pytest.mark.parametrize(("required", "passed"), [(0.5, True), (1.0, False)])
def test_a_required_accuracy(job, tmp_path, required, passed):
    assert mantlet.assess(**job, require_robust=required, out=tmp_path).passed is passed


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"eps": 0.01}, "has eps 0.1"),
        ({"effort": "quick"}, "has effort default"),
        ({"limit": 10}, "has samples"),
        ({"bounds": "0,2000"}, "other --bounds"),
        ({"eps": None}, "go together"),
        ({"tolerance": 5}, "fraction"),
        ({"groups": GROUPS}, "go with --capture"),
        ({"traces": 1000}, "--capture"),
        ({"baseline": "absent.json"}, "cannot be opened"),
    ],
)
def test_what_cannot_be_compared_is_refused(job, baseline, tmp_path, changes, cause):
    with pytest.raises(InputError, match=cause):
        mantlet.assess(**job | {"baseline": baseline, "out": tmp_path / "out"} | changes)
    assert not list(tmp_path.iterdir())


def test_a_baseline_is_never_replaced_by_the_run_that_it_judges(job, baseline):
    with pytest.raises(InputError, match="would be replaced"):
        mantlet.assess(**job, baseline=baseline, out=baseline.parent)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"mantlet_format": 2}', "upgrade mantlet"),
        ('{"mantlet_format": 1, "robust_accuracy": 1}', "not a report.json"),
        ('{"mantlet_format": 1, "evaluation": null, "run": {}}', "no figure"),
        ('{"mantlet_format": 1, "evaluation": {"clean_accuracy": NaN}, "run": {}}', "not a report"),
        ("[1", "not a report.json"),
    ],
)
def test_a_bad_baseline_is_refused(job, tmp_path, text, cause):
    (tmp_path / "old.json").write_text(text)
    with pytest.raises(InputError, match=cause):
        mantlet.assess(**job, baseline=tmp_path / "old.json", out=tmp_path / "out")


@pytest.mark.parametrize("unmasked", [False, True])
def test_a_compiled_folder_also_gets_the_simulated_test(job, tmp_path, unmasked):
    data = mantlet.load_data(job["data"], bounds="data")
    mantlet.compile(job["model"], data, tmp_path / "m4", target="cortex-m4", unmasked=unmasked)
    report = mantlet.assess(**job | {"model": tmp_path / "m4"}, traces=200, out=tmp_path / "out")
    assert report.leakage.leaks is unmasked and report.passed is not unmasked
    assert report.evaluation.judged_by == ("integer",)
    assert sum(layer.cycles for layer in report.layers) == pytest.approx(
        report.firmware.cycles, abs=5
    )
