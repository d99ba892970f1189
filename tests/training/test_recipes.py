"""Recipe files, and runs that resume."""

import json
import logging
from pathlib import Path

import numpy as np
import pytest

import mantlet
from mantlet.cli import run
from mantlet.errors import InputError
from mantlet.network import to_onnx
from mantlet.training import loop
from mantlet.training.recipe import Recipe, read_recipe
from tests.training.helper import robust_and_fragile, small_digits

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture
def folder(tmp_path):
    train = robust_and_fragile(300).train
    np.savez(tmp_path / "data.npz", x=train.x, y=train.y)
    return tmp_path


def test_a_recipe_trains_as_its_options_would_and_options_win(folder):
    text = 'data = "data.npz"\nout = "a.onnx"\neps = "1/10"\nbounds = [-1, 1]\nminutes = 9\n'
    text += 'widths = [8, 4]\ndefence = "trades"\nattack-steps = 1\nseed = 2\n'
    (folder / "r.TOML").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert run(f"train {folder}/r.TOML --epochs 1 --seed 5 --json {folder}/r.json".split()) == 0
    line = f"train --data {folder}/data.npz --out {folder}/b.onnx --eps 0.1 --bounds -1,1 --seed 5"
    assert run(f"{line} --widths 8,4 --defence trades --attack-steps 1 --epochs 1".split()) == 0
    assert (folder / "a.onnx").read_bytes() == (folder / "b.onnx").read_bytes()
    assert json.loads((folder / "r.json").read_text())["recipe"]["widths"] == [8, 4]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("defense = 'adv'", "did you mean defence"),
        ("epochs = 'many'", "--epochs must be a number"),
        ("cafe = 'yes'", "true or false"),
        ("arch = ['cnn']", "--arch must be one of"),
        ("eps = 8/255", "not a TOML recipe"),
        ("[training]\nepochs = 1", "no setting 'training'"),
        ("out = 3", "text in quotes"),
        ("mantlet_format = 2", "upgrade mantlet"),
        ("eps = 0.1", "give --data"),
    ],
)
def test_a_bad_recipe_is_named(folder, text, cause):
    (folder / "r.toml").write_text(text)
    with pytest.raises(InputError, match=cause):
        mantlet.train(recipe=folder / "r.toml")


def test_the_projects_own_recipes_are_sound():
    files = [*ROOT.glob("models/*.toml"), *ROOT.glob("recipes/*/*.toml")]
    assert files
    for file in files:
        settings = read_recipe(file)
        assert settings.pop("data") in ("mnist", "cifar10")
        for name in "eps", "out", "device":
            settings.pop(name, None)
        assert Recipe.of(settings).epochs


def killed_after(saves, monkeypatch):
    real, count = loop.save_state, iter(range(1, saves + 1))

    def save_state(*arguments):
        if (number := next(count, None)) == saves:
            real(*arguments)
        if number == saves:
            raise KeyboardInterrupt

    monkeypatch.setattr(loop, "SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(loop, "save_state", save_state)


@pytest.mark.parametrize(
    ("saves", "optimiser"), [(2, "muon"), (17, "muon"), (17, "sgd"), (20, "adamw"), (24, "muon")]
)
def test_a_run_killed_in_any_phase_resumes_to_the_same_weights(
    saves, optimiser, tmp_path, monkeypatch, caplog
):
    digits, out = small_digits(200), tmp_path / "m.onnx"
    settings = {"arch": "tiny", "head": "ecoc-vib", "defence": "help", "cafe": True, "epochs": 2}
    settings |= {"optimiser": optimiser, "attack_steps": 1, "batch_size": 20, "augment": "warp"}
    whole = mantlet.train(digits, 0.1, **settings)
    killed_after(saves, monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        mantlet.train(digits, 0.1, out, **settings)
    assert not out.exists()
    with caplog.at_level(logging.INFO):
        resumed = mantlet.train(digits, 0.1, out, **settings)
    assert "Resuming" in caplog.text
    assert list(tmp_path.iterdir()) == [out]
    for first, second in zip(whole.checkpoints, resumed.checkpoints, strict=True):
        assert to_onnx(first.network).graph == to_onnx(second.network).graph


def test_only_the_same_job_resumes_and_a_damaged_or_newer_state_is_refused(tmp_path, monkeypatch):
    data, out = robust_and_fragile(300), tmp_path / "m.onnx"
    killed_after(3, monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        mantlet.train(data, 0.1, out, epochs=1)
    (state,) = tmp_path.iterdir()
    state.write_bytes(state.read_bytes()[:-100])
    mantlet.train(data, 0.2, out, epochs=1)
    mantlet.train(robust_and_fragile(300, seed=1), 0.1, out, epochs=1)
    with pytest.raises(InputError, match="damaged"):
        mantlet.train(data, 0.1, out, epochs=1)
    with state.open("wb") as file:
        np.savez(file, mantlet_format=2)
    with pytest.raises(InputError, match="upgrade mantlet"):
        mantlet.train(data, 0.1, out, epochs=1)
