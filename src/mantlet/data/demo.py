"""The digits that the demo runs on, offline. `digits/CREDIT.txt` says whose they are."""

from dataclasses import replace
from pathlib import Path

from mantlet.data.dataset import Dataset
from mantlet.data.formats.arrays import read_npz
from mantlet.data.load import assemble


def demo_digits() -> Dataset:
    """5,000 digits of MNIST's training set: 4,000 to train on and 1,000 held out."""
    digits = read_npz(Path(__file__).with_name("digits") / "mnist_5k.npz")["all"]
    return assemble({"all": replace(digits, origin="The demo's data")})
