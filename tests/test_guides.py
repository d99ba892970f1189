"""Runs each guide as it is written, in a folder with the files that its reader starts from."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import mantlet

ROOT = Path(__file__).parents[1]
GUIDES = sorted((ROOT / "docs/guides").glob("*.md"))


def firmware(folder, shared):
    shutil.copy(shared / "models/mlperf_tiny_resnet8_int8.tflite", folder)
    cifar = mantlet.load_data(shared / "data/cifar10", limit=120)
    for number, (image, label) in enumerate(zip(cifar.test.x, cifar.test.y, strict=True)):
        (home := folder / "photos" / cifar.class_names[label]).mkdir(parents=True, exist_ok=True)
        pixels = np.rint(255 * image).astype(np.uint8).transpose(1, 2, 0)
        Image.fromarray(pixels).save(home / f"{number}.png")


def assessment(folder, shared):
    shutil.copy(ROOT / "models/mnist-tiny.onnx", folder / "theirs.onnx")
    shutil.copy(shared / "models/marabou_mlp_softmax.onnx", folder / "update.onnx")
    test = mantlet.load_data(shared / "data/mnist", limit=20).test
    np.savez(folder / "samples.npz", x_test=test.x, y_test=test.y)
    rng = np.random.default_rng(0)
    np.save(folder / "groups.npy", groups := rng.integers(2, size=2000))
    for name, leak in ("masked", 0), ("unmasked", 1):
        np.save(folder / name, rng.normal(leak * groups[:, None], 1, (2000, 100)))


STARTS = {"firmware": firmware, "assessment": assessment, "research": lambda *_: None}


@pytest.mark.parametrize("guide", GUIDES, ids=lambda guide: guide.stem)
def test_a_guide_runs(guide, shared, tmp_path):
    STARTS[guide.stem](tmp_path, shared)
    blocks = re.findall(r"^```(sh|python)\n(.*?)^```", guide.read_text(), re.MULTILINE | re.DOTALL)
    shell, python = ("".join(code for kind, code in blocks if kind == k) for k in ("sh", "python"))
    assert shell or python
    # A command that the guide shows failing must fail, and with that status.
    shell = re.sub(r"\s+# status (\d).*", r" && exit 99 || [ $? = \1 ]", shell)
    (tmp_path / "guide.py").write_text(python)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    for command in [sys.executable, "guide.py"], ["sh", "-exc", shell]:
        done = subprocess.run(
            command, cwd=tmp_path, env=os.environ | {"PATH": path}, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
