"""The files in models/ are what their recipes and the docs say."""

from pathlib import Path

import onnxruntime
import pytest

import mantlet
from mantlet.masking import footprint
from mantlet.network import read_network
from mantlet.training.recipe import read_recipe

MODELS = Path(__file__).resolve().parents[2] / "models"


@pytest.mark.parametrize(
    ("name", "most_parameters", "clean"),
    [
        ("mnist-robust", 233_000, 0.99),
        ("mnist-ecoc-vib", 233_000, 0.98),
        ("mnist-certified", 233_000, 0.975),
        ("mnist-tiny", 24_000, 0.975),
        ("cifar10-robust", 300_000, 0.70),
    ],
)
def test_size_recipe_and_accuracy_under_onnxruntime(shared, name, most_parameters, clean):
    network, recipe = read_network(MODELS / f"{name}.onnx"), read_recipe(MODELS / f"{name}.toml")
    assert network.parameters <= most_parameters
    for key in recipe.keys() - {"data", "out", "eps", "device", "epochs"}:
        assert network.provenance[key] == recipe[key]
    limit = 1000 if recipe["data"] == "cifar10" else None
    test = mantlet.load_data(shared / "data" / recipe["data"], limit=limit).test
    (logits,) = onnxruntime.InferenceSession(recipe["out"]).run(None, {"input": test.x})
    assert (logits.argmax(1) == test.y).mean() >= clean


def test_the_tiny_one_fits_an_stm32f407():
    needs = footprint(read_network(MODELS / "mnist-tiny.onnx"), None, "stm32f407")
    assert needs.ram_bytes <= 192 * 1024
