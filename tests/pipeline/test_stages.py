"""Skipping, reusing and resuming the stages of `harden`, and its before and after."""

import json
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch

import mantlet
from mantlet.errors import InputError
from mantlet.output import file_hash
from mantlet.pipeline import job
from tests.pipeline.page import Page

ALL = "train", "guard", "compile", "evaluate", "leakage", "before", "unmasked"


@pytest.fixture(scope="module")
def settings(wine, tmp_path_factory):
    model = tmp_path_factory.mktemp("given") / "plain.onnx"
    mantlet.train(wine, out=model, bounds="data", defence="none", widths=[8], epochs=30)
    return {"model": model, "data": wine, "bounds": "data", "eps": 0.1, "traces": 200}


@pytest.fixture(scope="module")
def first(settings, tmp_path_factory):
    out = tmp_path_factory.mktemp("first") / "out"
    return mantlet.harden(**settings, epochs=20, out=out), out


@pytest.fixture
def again(first, settings, tmp_path):
    """Runs into a copy of the first result."""
    out = shutil.copytree(first[1], tmp_path / "out")
    return lambda **changes: mantlet.harden(**settings | {"epochs": 20, "out": out} | changes)


def test_before_is_the_given_model_and_after_is_the_firmware(first, settings, tmp_path):
    report, out = first
    model, data = settings["model"], mantlet.load_data(settings["data"], bounds="data")
    plain = mantlet.compile(model, data, tmp_path, target="cortex-m4", unmasked=True)
    changes = {change.figure: (change.before, change.after) for change in report.changes}
    for figure, measure in {
        "Clean accuracy": lambda subject: mantlet.predict(subject, data).accuracy,
        "Accuracy under attack": lambda subject: (
            mantlet.evaluate(subject, data, 0.1).robust_accuracy
        ),
    }.items():
        assert changes[figure] == (measure(model), measure(out / "firmware/host"))
    assert changes["Flash"] == (plain.flash_bytes, report.firmware.flash_bytes)
    assert changes["Cycles, estimated"] == (plain.cycles, report.firmware.cycles)
    assert report.run.inputs[str(model)] == file_hash(model)
    assert report.verdicts[2].state == "limited"  # so few traces


def test_a_repeated_run_reuses_every_stage_and_ships_the_tested_firmware(first, again, tmp_path):
    report = again()
    assert first[0].run.reused == () and report.run.reused == ALL
    assert report.run.sha256 == first[0].run.sha256
    old, new = (json.loads((d / "report.json").read_text()) for d in (first[1], tmp_path / "out"))
    assert old | {"run": None} == new | {"run": None}
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


@pytest.mark.parametrize(
    ("changes", "redone"),
    [
        ({"traces": 300}, {"leakage"}),
        ({"max_loss": 5, "skip": "leakage"}, {"compile", "evaluate", "leakage"}),
        ({"limit": 20, "skip": "compile"}, set(ALL) - {"train"}),
        ({"eps": 0.05, "skip": "guard,compile"}, set(ALL)),
        ({"rerun": True, "skip": "guard,compile,evaluate"}, set(ALL)),
    ],
)
def test_a_stage_whose_inputs_changed_is_not_reused(again, changes, redone):
    assert set(again(**changes).run.reused) == set(ALL) - redone


def test_one_changed_training_value_is_noticed(again, settings, tmp_path):
    arrays = dict(np.load(settings["data"]))
    rows = mantlet.load_data(settings["data"], bounds="data").train.source_rows
    arrays["x"][rows[0], 0] += 0.01
    np.savez(tmp_path / "changed.npz", **arrays)
    assert "train" not in again(data=tmp_path / "changed.npz", skip="guard,compile").run.reused


def test_a_killed_run_resumes_to_the_same_result(first, settings, tmp_path):
    arguments = {k: v if isinstance(v, float | int) else str(v) for k, v in settings.items()}
    arguments |= {"epochs": 20, "out": str(tmp_path / "out")}
    dying = (
        "import os, mantlet; from mantlet.pipeline import job; "
        "job.masking.quantise = lambda *_, **__: os.kill(os.getpid(), 9); "
        f"mantlet.harden(**{arguments!r})"
    )
    assert subprocess.run([sys.executable, "-c", dying]).returncode == -signal.SIGKILL
    assert not (tmp_path / "out").exists()
    report = mantlet.harden(**arguments, skip="compile")
    assert report.run.reused == ("train", "guard")
    for name in "model.onnx", "guarded.onnx":
        assert report.run.sha256[name] == first[0].run.sha256[name]
    assert not list(tmp_path.glob("*.checkpoint"))


def test_a_damaged_or_newer_stage_is_refused(again, tmp_path):
    (stored,) = (tmp_path / "out/.stages").glob("train-*")
    arrays = dict(np.load(stored))
    hostile = {"index": {"type": "os:system", "fields": {"command": "true"}}, "arrays": {}}
    for change, cause in (
        ({"mantlet_format": 2}, "upgrade"),
        ({"state": json.dumps(hostile)}, "damaged"),
    ):
        with stored.open("wb") as file:
            np.savez(file, **arrays | change)
        with pytest.raises(InputError, match=cause):
            again()


def test_what_was_skipped_is_never_called_safe(settings, tmp_path):
    skipped = ["train", "guard", "evaluate", "leakage"]
    report = mantlet.harden(**settings, out=tmp_path, skip=skipped, weights="flash")
    assert "never refreshes the weights" in report.verdicts[2].detail
    assert report.passed and report.training is report.guard is report.leakage is None
    assert [verdict.state for verdict in report.verdicts] == ["untested"] * 3 + ["measured"]
    assert not report.firmware.guarded and not (tmp_path / "guarded.onnx").exists()
    text = Page((tmp_path / "report.html").read_text()).text
    assert (
        "Power analysis, at any order" in text
        and "no leak" not in text.replace("No leak test", "").lower()
    )
    given, kept = (mantlet.load(path) for path in (settings["model"], tmp_path / "model.onnx"))
    x = torch.tensor(mantlet.load_data(settings["data"], bounds="data").test.x)
    torch.testing.assert_close(kept(x), given(x))


def test_a_guarded_model_keeps_its_detector_if_both_stages_are_skipped(first, settings, tmp_path):
    given = settings | {"model": first[1] / "guarded.onnx"}
    report = mantlet.harden(**given, out=tmp_path, skip="train,guard,leakage")
    assert report.firmware.guarded
    assert report.evaluation.guard == first[0].evaluation.guard
    assert "came with a detector" in (tmp_path / "report.html").read_text()


def test_a_warning_reaches_the_page_even_from_a_reused_stage(settings, tmp_path, monkeypatch):
    real = job.evaluate
    monkeypatch.setattr(
        job, "evaluate", lambda *a, **k: job.log.warning("Mind <this>") or real(*a, **k)
    )
    for reused in (), ("evaluate", "before"):
        report = mantlet.harden(**settings, out=tmp_path, skip="train,guard,compile")
        assert (report.run.reused, report.notices) == (reused, ("Mind <this>",))
        assert "Mind <this>" in Page((tmp_path / "report.html").read_text()).text


def test_a_module_gets_its_weights_back_from_a_reused_run(wine, tmp_path):
    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.BatchNorm1d(13), torch.nn.Linear(13, 3))
    options = {"data": wine, "bounds": "data", "eps": 0.05, "epochs": 5, "skip": "guard,compile"}
    fresh, reused = (mantlet.harden(module, out=tmp_path, **options) for _ in range(2))
    assert reused.run.reused == ("train", "evaluate") and reused.before.evaluation is None
    torch.testing.assert_close(fresh.training.state_dict, reused.training.state_dict)
    module.load_state_dict(reused.training.state_dict)
