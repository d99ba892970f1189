import json
import signal
import subprocess
import sys

import numpy as np
import pytest

from mantlet.cli import COMMANDS, run
from mantlet.cli.common import table

HEAVY = {"torch", "numpy", "onnx", "onnxruntime", "numba", "sklearn", "matplotlib"}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Sensor windows, in which a slow and a fast wave are the classes."""
    random = np.random.default_rng(0)
    y = np.arange(300) % 2
    waves = np.sin(np.arange(16)[:, None] * (0.4 + y[:, None, None]) + np.arange(3))
    np.savez(tmp_path / "waves.npz", x=waves + random.uniform(-0.5, 0.5, waves.shape), y=y)
    monkeypatch.chdir(tmp_path)
    return tmp_path


DATA = ["--data", "waves.npz", "--bounds", "-2,2"]
TRAIN = ["train", *DATA, "--eps", "0.1", "--widths", "8,4", "--epochs", "10"]


def modules_after(*arguments):
    code = (
        "import sys; from mantlet.cli import run; assert not run(sys.argv[1:]); print(*sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, check=True)
    return set(done.stdout.decode().split())


def test_help_lists_every_command_and_loads_nothing_heavy():
    words = modules_after("--help")
    assert words >= set(COMMANDS)
    assert not words & HEAVY


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_help(command, capsys):
    assert run([command, "--help"]) == 0
    assert f"mantlet {command}" in capsys.readouterr().out


def test_the_stages_chain_on_sensor_windows(folder, capsys):
    assert run([*TRAIN, "--out", "m.onnx"]) == 0
    assert run(["guard", "m.onnx", *DATA, "--eps", "0.1", "--out", "g.onnx"]) == 0
    assert "Wrong and unflagged under that attack" in capsys.readouterr().out
    assert run(["inspect", "g.onnx"]) == 0
    assert "Dense 8x48" in capsys.readouterr().out
    assert "torch" not in modules_after("predict", "g.onnx", *DATA, "--json", "p.json")
    predicted = json.loads((folder / "p.json").read_text())
    assert predicted["accuracy"] > 0.95
    assert len(predicted["labels"]) == len(predicted["flags"]) == 60
    with np.load("waves.npz") as waves:
        np.savez("one.npz", x_test=waves["x"][1:2], y_test=waves["y"][1:2])
    assert run(["predict", "m.onnx", "--data", "one.npz", "--bounds", "data"]) == 0
    assert "Accuracy 100.00% on 1 test" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["frobnicate"], "frobnicate"),
        (["predict", "m.onnx"], "--data"),
        (["predict", "absent.onnx", *DATA], "absent.onnx"),
        (["predict", "waves.npz", *DATA], "waves.npz"),
        (["predict", ".", *DATA], "not a compiled folder"),
        (["predict", "m.onnx", "--data", "absent.npz"], "absent.npz"),
        (["predict", "m.onnx", *DATA, "--limit", "0"], "--limit"),
        (["predict", "m.onnx", *DATA, "--mean", "a,b"], "--mean"),
        (["inspect", "\x1b[2J[red]x"], "[2J[red]x"),
        (["inspect", "x" * 5000], "too long"),
        (["train", *DATA, "--eps", "-1", "--out", "m.onnx"], "--eps"),
        (["train", "--data", "waves.npz", "--eps", "0.1", "--out", "m.onnx"], "--bounds"),
        ([*TRAIN, "--out", "waves.npz"], "did not write it"),
        ([*TRAIN, "--out", "waves.npz/m.onnx"], "not a writable folder"),
        ([*TRAIN, "--out", "m.onnx", "--json", "waves.npz"], "did not write it"),
    ],
)
def test_bad_input_gives_status_2_and_one_message(folder, capsys, arguments, cause):
    assert run(arguments) == 2
    out, err = capsys.readouterr()
    assert not out
    assert "\x1b" not in err
    assert err.count("error: ") == 1
    assert cause in err.splitlines()[-1]
    assert [path.name for path in folder.iterdir()] == ["waves.npz"]


def test_a_terminated_run_leaves_nothing_behind(folder):
    arguments = ["harden", *DATA, "--eps", "0.1", "--minutes", "5", "--out", "out"]
    command = [sys.executable, "-m", "mantlet", *arguments]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if line.startswith("Training on"))
        process.send_signal(signal.SIGTERM)
        assert process.stderr.read().splitlines()[-1].startswith("error: interrupted")
    assert process.returncode == 130
    assert [path.name for path in folder.iterdir()] == ["waves.npz"]


def test_onnxruntime_keeps_no_telemetry(folder):
    assert run([*TRAIN, "--out", "m.onnx"]) == 0
    (home := folder / "home").mkdir()
    command = [sys.executable, "-m", "mantlet", "predict", "m.onnx", *DATA]
    subprocess.run(command, env={"HOME": str(home)}, capture_output=True, check=True)
    assert not list(home.rglob("*onnxruntime*"))


def test_tables_spell_out_control_characters_and_stay_aligned(capsys):
    table([("a\n\x1b[1m", 1), ("[b]é", 22)])
    assert capsys.readouterr().out == "a\\n\\x1b[1m  1\n[b]é        22\n"
