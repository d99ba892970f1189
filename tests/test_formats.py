"""All that mantlet stores has a format version, and each reader refuses a newer one."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import mantlet
from mantlet.cli import run
from mantlet.data import samples
from mantlet.data.labels import MAX_CLASSES
from mantlet.detection import Monitor
from mantlet.masking.fitting import MAX_WEIGHTS
from mantlet.network import limits
from mantlet.side_channel.subject import LONGEST_RUN
from mantlet.side_channel.traces import recording
from mantlet.training import loop
from mantlet.training.layers import MOST_PARAMETERS

ROOT = Path(__file__).parents[1]
DATA = "--data d.npz --bounds -4,4"
TRAIN = f"train {DATA} --eps 0.2 --widths 4 --epochs 1"
ASSESS = "assess --capture t.npz:fixed --capture t.npz:random"
COMPARE = f"compare m.onnx {DATA} --eps 0.2 --epochs 0.2 --defences none --runs 1 --attack fgsm"


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """One of everything."""
    folder, random = tmp_path_factory.mktemp("stored"), np.random.default_rng(0)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        y = np.arange(300) % 2
        np.savez("d.npz", x=random.uniform(-2, 2, (300, 4)) + y[:, None], y=y)
        np.savez("t.npz", fixed=random.normal(size=(50, 9)), random=random.normal(size=(50, 9)))
        for command in (
            f"{TRAIN} --out m.onnx --json train.json",
            f"guard m.onnx {DATA} --eps 0.2 --out guarded.onnx",
            f"evaluate m.onnx {DATA} --eps 0.2 --attack fgsm --save-adversarial examples.npz",
            f"{COMPARE} --out runs",
            f"{ASSESS} --out report",
        ):
            assert run(command.split()) == 0
        shutil.copytree(ROOT / "tests/masking/format_1", "firmware")
        patch.setattr(loop, "SECONDS_BETWEEN_SAVES", 0)
        patch.setattr("mantlet.training.run.save", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            run(f"{TRAIN} --out killed.onnx".split())
        Path("recipe.toml").write_text("mantlet_format = 1")
    return folder


def renumbered(path, version=None):
    """The file's version, before it is set to `version`."""
    if path.suffix == ".onnx":
        model = onnx.load(path)
        (entry,) = (entry for entry in model.metadata_props if entry.key == "mantlet_format")
        found, entry.value = entry.value, str(version or entry.value)
        onnx.save(model, path)
    elif path.suffix in (".npz", ".checkpoint"):
        with np.load(path) as file:
            arrays = dict(file)
        found = arrays["mantlet_format"]
        with path.open("wb") as file:
            np.savez(file, **arrays | {"mantlet_format": version or found})
    else:
        text = path.read_text()
        match = re.search(r'mantlet_format"?(?:: | = | content=")(\d+)', text)
        found, (start, end) = match[1], match.span(1)
        path.write_text(f"{text[:start]}{version or found}{text[end:]}")
    return int(found)


def test_everything_stored_has_version_1(stored):
    ours = [path for path in stored.rglob("*.*") if path.name not in ("d.npz", "t.npz")]
    ours = [path for path in ours if path.name != "reference.npz"]  # firmware.json speaks for it
    assert len(ours) >= 12
    assert {renumbered(path) for path in ours} == {1}
    assert next(iter(json.loads((stored / "train.json").read_text()))) == "mantlet_format"


@pytest.mark.parametrize(
    ("name", "command"),
    [
        *[
            (model, command.format(model))
            for model in ("m.onnx", "guarded.onnx")
            for command in (
                "inspect {}",
                "predict {} " + DATA,
                "evaluate {} --eps 0.2 " + DATA,
                "explain {} --eps 0.2 " + DATA,
                "train --from {} --eps 0.2 --out o.onnx " + DATA,
                "guard {} --eps 0.2 --out o.onnx " + DATA,
                "compile {} --out o " + DATA,
                "harden {} --eps 0.2 --out o " + DATA,
                "assess {} --eps 0.2 --out o " + DATA,
            )
        ],
        *[
            ("firmware/firmware.json", command)
            for command in (
                "inspect firmware",
                f"predict firmware {DATA}",
                f"evaluate firmware --eps 0.2 {DATA}",
                "leakage firmware",
                "cpa firmware",
            )
        ],
        ("recipe.toml", "train recipe.toml"),
        ("killed.onnx.*.checkpoint", f"{TRAIN} --out killed.onnx"),
        ("runs/*.npz", f"{COMPARE} --out runs"),
        ("runs/*.onnx", f"{COMPARE} --out runs"),
        ("examples.npz", "predict m.onnx --data examples.npz --bounds -4,4"),
        ("report/.mantlet", f"{ASSESS} --out report"),
        (
            "report/report.json",
            f"{ASSESS} --baseline report/report.json --out o",
        ),
    ],
)
def test_a_newer_version_is_refused(stored, tmp_path, monkeypatch, capsys, name, command):
    monkeypatch.chdir(shutil.copytree(stored, tmp_path / "copy"))
    (path,) = Path().glob(name)
    renumbered(path, 2)
    before = {file: file.read_bytes() for file in Path().rglob("*") if file.is_file()}
    assert run(command.split()) == 2
    assert "format version 2, and this mantlet reads up to 1: upgrade" in capsys.readouterr().err
    assert before == {file: file.read_bytes() for file in Path().rglob("*") if file.is_file()}


@pytest.mark.parametrize("read", [mantlet.load, Monitor])
def test_python_refuses_a_newer_model(stored, tmp_path, read):
    renumbered(path := Path(shutil.copy(stored / "guarded.onnx", tmp_path)), 2)
    with pytest.raises(mantlet.InputError, match="upgrade mantlet"):
        read(path)


@pytest.mark.parametrize(
    ("row", "value"),
    [
        ("A model file", f"{limits.MODEL_BYTES >> 30} GiB"),
        ("Values in one layer", f"{limits.VALUES:,}"),
        ("Nodes", f"{limits.NODES:,}"),
        ("Multiplications", f"{limits.MULTIPLICATIONS // 10**9} billion"),
        ("One picture", f"{samples.MAX_PIXELS:,}"),
        ("One array", f"{samples.MAX_VALUES:,} values, {samples.MAX_BYTES >> 30} GiB"),
        ("Samples", f"{samples.MAX_SAMPLES // 10**6} million"),
        ("Classes", f"{MAX_CLASSES:,}"),
        ("Weights of a new", f"{MOST_PARAMETERS // 10**6} million"),
        ("Weights to compile", f"{MAX_WEIGHTS // 10**6} million"),
        ("Instructions", f"{LONGEST_RUN // 10**9} billion"),
        ("Traces", f"{recording.MAX_TRACES // 10**9} billion"),
        ("Points in one trace", f"{recording.MAX_SAMPLES // 10**6} million"),
        ("What cannot be streamed", f"{recording.MAX_LOADED_BYTES >> 30} GiB"),
    ],
)
def test_the_stated_limits_are_the_real_ones(row, value):
    assert re.search(rf"\| {row}[^|]*\| {value}\b", (ROOT / "docs/formats.md").read_text())
