"""Two workers on loopback against one process. They are slow to start, so one launch serves all."""

import json
import logging
import os
import pickle
import shutil
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from mantlet.cli import run
from mantlet.errors import CheckError, InputError
from mantlet.evaluation import sweep
from mantlet.network import Runner, read_network
from mantlet.side_channel import campaign
from tests.training.helper import accuracy_under_foolbox, robust_and_fragile
from tests.workers import jobs

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    home, train = tmp_path_factory.mktemp("torchrun"), robust_and_fragile(600).train
    np.savez(home / "data.npz", x=train.x, y=train.y)
    folders = [home / "0", home / "1"]
    for folder in folders:
        folder.mkdir()
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={port}"]
    command += ["-m", jobs.__name__]
    variables = {"OMP_NUM_THREADS": "1", "NUMBA_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}
    variables["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)  # the loopback interface
    done = subprocess.run(
        command, cwd=home, env=os.environ | variables, capture_output=True, text=True, timeout=300
    )
    assert all((folder / "results.pickle").exists() for folder in folders), done.stderr
    results = [pickle.loads((folder / "results.pickle").read_bytes()) for folder in folders]
    return SimpleNamespace(**vars(done), home=home, folders=folders, results=results)


@pytest.fixture
def of(launch, monkeypatch):
    """Both workers' results for a job. The test itself runs in a third folder."""
    (folder := launch.home / "alone").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setattr(campaign.numba.config, "NUMBA_NUM_THREADS", 2)
    yield lambda job: [results[job.__name__] for results in launch.results]
    shutil.rmtree(folder)


def scores(path):
    return Runner(read_network(path))(robust_and_fragile(600).test.x)


def calls_of(monkeypatch, owner, name):
    real, calls = getattr(owner, name), []
    monkeypatch.setattr(owner, name, lambda *given: calls.append(given) or real(*given))
    return calls


def test_uneven_shares_of_each_batch_give_the_weights_of_one_process(launch, of):
    assert of(jobs.train_plainly) == [jobs.train_plainly()] * 2 == [0, 0]
    np.testing.assert_allclose(
        scores(launch.home / "0/plain.onnx"), scores("plain.onnx"), atol=1e-3
    )
    shared, single = (
        json.loads(path.read_text()) for path in (launch.home / "0/plain.json", Path("plain.json"))
    )
    assert shared["checkpoints"] == single["checkpoints"]


def test_two_workers_train_a_robust_model(of):
    features = robust_and_fragile()
    first, second = of(jobs.train_robustly)
    assert np.array_equal(Runner(first)(features.test.x), Runner(second)(features.test.x))
    assert accuracy_under_foolbox(first, features, 0.1)[1] > 0.85


def test_workers_stay_in_step_through_every_phase_whatever_their_clocks_say(of):
    first, second = of(jobs.train_through_every_phase)
    assert first == second
    titles, eps, weights = map(set, zip(*first[0], strict=True))
    assert (len(titles), len(weights)) == (4, len(first[0]))
    assert len(eps) > 2


def test_overfitting_that_one_worker_sees_switches_both(of):
    assert of(jobs.overfit_on_one_workers_samples) == [True, True]
    assert not jobs.overfit_on_one_workers_samples()


@pytest.mark.parametrize(
    "job", [jobs.evaluate_a_curve, jobs.evaluate_a_compiled_model, jobs.evaluate_one_sample]
)
def test_merged_evaluations_equal_that_of_one_process(of, job):
    single = job()
    for shared in of(job):
        assert shared == single
        assert [each.index for each in shared.examples] == [each.index for each in single.examples]
        assert all(np.array_equal(shared.outcomes[k], v) for k, v in single.outcomes.items())


def test_the_saved_examples_are_those_of_all_workers(launch, of):
    guarded, x, y = jobs.linear()
    result = of(jobs.evaluate_a_curve)[0]
    assert 0.1 < result.robust_accuracy < result.clean_accuracy - 0.1 < 0.9
    assert 0 < result.guard.false_alarms < 1
    with np.load(launch.home / "0/examples.npz") as saved:
        assert saved["index"].tolist() == np.flatnonzero(~result.outcomes["robust"]).tolist()
        assert np.abs(saved["x"] - x[saved["index"]]).max() <= 0.1 + 1e-7
        assert (Runner(guarded.classifier)(saved["x"]).argmax(1) != y[saved["index"]]).all()


def test_signs_of_hidden_gradients_are_pooled_before_the_last_resort(of):
    for signs, evidence in of(jobs.evaluate_with_signs_that_only_both_see):
        assert evidence == [False, True]
        assert signs[-1] == "So Square ran on every survivor."


@pytest.mark.parametrize(
    ("job", "leaks"),
    [
        (jobs.leakage_of_sound_code, False),
        (jobs.leakage_within_a_budget, True),
        (jobs.leakage_at_second_order, None),
        (jobs.leakage_by_a_branch, True),
    ],
)
def test_merged_moments_give_the_t_of_one_process(of, job, leaks):
    first, second = of(job)
    assert first == second == replace(job(), seconds=first.seconds)
    assert first.max_abs_t > 0
    assert leaks is None or (first.leaks, first.controls["inputs"].leaks) == (leaks, True)


def test_a_lost_worker_fails_the_job_and_one_process_finishes_it(launch, of, capsys):
    assert launch.returncode
    assert "a worker was lost" in launch.stderr
    assert not (launch.home / "0/resumed.onnx").exists()
    shutil.copy(*launch.folders[0].glob("resumed.onnx.*.checkpoint"), ".")
    assert run([*jobs.TRAIN, "--out=resumed.onnx"]) == 0
    assert "Resuming" in capsys.readouterr().err
    unbroken = scores(launch.home / "0/plain.onnx")
    np.testing.assert_allclose(scores("resumed.onnx"), unbroken, atol=1e-3)


@pytest.mark.parametrize(
    ("job", "work", "left"),
    [
        (jobs.evaluate_and_fail, (sweep.Sweep, "_attack"), 2),
        (jobs.leakage_and_fail, (campaign.Crew, "fill"), 2),
    ],
)
def test_a_failed_job_keeps_its_finished_work(launch, of, job, work, left, monkeypatch, caplog):
    first, second = of(job)
    assert (type(first), str(first)) == (CheckError, "worker 1: MemoryError()")
    assert isinstance(second, MemoryError)
    whole = job()
    (kept,) = launch.folders[0].glob(f"mantlet-{job.__name__.split('_')[0]}.*.checkpoint")
    with Path(kept.name).open("wb") as file:
        np.savez(file, mantlet_format=2)
    with pytest.raises(InputError, match="upgrade mantlet"):
        job()
    shutil.copy(kept, ".")
    calls = calls_of(monkeypatch, *work)
    with caplog.at_level(logging.INFO):
        assert replace(job(), seconds=whole.seconds) == whole
    assert (len(calls), "Resuming" in caplog.text) == (left, True)
    assert not list(Path().iterdir())


def test_the_first_worker_alone_writes_and_prints(launch):
    assert [path.name for path in launch.folders[1].iterdir()] == ["results.pickle"]
    assert launch.stdout.count("Wrote plain.onnx") == launch.stdout.count("Dense 128x8") == 1
    assert launch.stderr.count("Workers share only") == 2


def test_bad_input_on_one_worker_is_bad_input_on_all(launch, of):
    for error in of(jobs.give_different_data):
        assert isinstance(error, InputError)
        assert "workers 0 and 1 differ in their data" in str(error)
    assert of(jobs.give_a_file_that_one_worker_lacks) == [2, 2]
    assert "error: worker 1: plain.onnx" in launch.stderr
    assert of(jobs.run_a_command_that_is_not_shared) == [[0, 2]] * 2


def test_a_script_may_work_alone_or_have_its_own_group(of):
    assert of(jobs.work_alone) == [[], [2]]
    assert of(jobs.use_the_scripts_own_group) == [(jobs.evaluate(samples=4), 2)] * 2


def test_workers_that_write_the_same_folder_take_turns(launch, of):
    assert of(jobs.fill_one_folder_from_both) == [None, None]
    assert (launch.home / "common/a").read_text() == (launch.home / "common/b").read_text()
