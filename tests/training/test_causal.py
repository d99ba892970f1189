import json

import numpy as np
import pytest
import torch
from PIL import Image

import mantlet
from mantlet.attacks import Threat
from mantlet.cli import run
from mantlet.errors import InputError
from mantlet.network import save, to_module
from mantlet.training.causal import REGRESSIONS, Causes, split_point
from mantlet.training.defences import Batch, Defence, Step
from mantlet.training.explanation import inverted
from mantlet.training.heads import Softmax
from mantlet.training.layers import Layers
from mantlet.training.recipe import Recipe
from mantlet.training.run import Job
from mantlet.training.trainee import Trainee
from tests.training.helper import robust_and_fragile, small_digits


@pytest.fixture(scope="module")
def digits():
    return small_digits(1000)


@pytest.fixture(scope="module")
def robust(digits):
    return mantlet.train(digits, 0.15, arch="tiny", width=0.5, epochs=5).network


@pytest.fixture
def step(digits, robust):
    model, defence = Trainee(robust, Softmax(10), torch.device("cpu")), Defence(3, None)
    x, y = (torch.from_numpy(array[:32]) for array in (digits.train.x, digits.train.y))
    return Step(model, Batch(x, y, Threat(0.15), torch.Generator().manual_seed(0)), defence)


@pytest.mark.parametrize(
    ("settings", "shape"),
    [
        ({"arch": "resnet8"}, (64, 4, 4)),
        ({"arch": "tiny"}, (48, 2, 2)),
        ({"arch": "tanhens", "head": "ecoc"}, (64, 2, 2)),
        ({"widths": [20, 12]}, (12,)),
    ],
)
def test_the_network_splits_at_its_last_map(digits, settings, shape):
    network = Job.of(None, digits, 0.1, Recipe(**settings)).start
    layer, model, x = split_point(network), to_module(network), torch.rand(2, 1, 14, 14)
    assert network.shapes[layer] == shape
    torch.testing.assert_close(model.after(layer, model.activations(x, [layer])[layer]), model(x))


def test_a_linear_model_has_no_features_to_explain():
    layers = Layers((4,))
    layers.linear(2)
    with pytest.raises(InputError, match="hidden layer"):
        split_point(layers.network())


def halves(robust, layer):
    front, whole = to_module(robust.up_to(layer)), to_module(robust)
    return front, lambda features: whole.after(layer, features).log_softmax(1)


@pytest.mark.parametrize("method", REGRESSIONS)
def test_the_regression_losses_follow_the_formula(step, robust, method):
    causes = Causes(robust, REGRESSIONS[method])
    g_loss, h_loss = causes.regression(step)
    front, back = halves(robust, causes.layer)
    natural, rows = front(step.batch.x), (torch.arange(32), step.batch.y)
    z = front(step.examples) - natural
    a, b = back(natural + causes.h(causes.g(z)))[rows], back(natural + causes.g(z))[rows]
    torch.testing.assert_close(h_loss, (a * b).mean())
    unit = 1 if method == "paper" else (z**2).mean()
    torch.testing.assert_close(g_loss, -(a * b).mean() + ((causes.g(z) - z) ** 2).mean() / unit)


def test_inoculation_compares_the_attacked_prediction_with_an_inverted_one(step, robust):
    causes, inputs = Causes(robust, REGRESSIONS["paper"]), []
    front, back = halves(robust, causes.layer)
    x, natural = step.batch.x, front(step.batch.x)
    causes.h[-1].bias.data += 1
    target = back(natural + causes.h(front(step.examples) - natural))
    step.model.register_forward_pre_hook(lambda _, given: inputs.append(given[0]))
    loss = causes.inoculation(step, 10)

    def kl(first, second):
        return (first.exp() * (first - second)).sum(1).mean()

    assert (inputs[-1] - x).abs().max() <= 0.15 + 1e-6
    assert kl(back(front(inputs[-1])), target) < kl(back(natural), target) / 2
    torch.testing.assert_close(loss, kl(back(front(step.examples)), back(front(inputs[-1]))))


def test_a_robust_model_goes_straight_to_the_regression(digits, robust, caplog):
    result = mantlet.train(digits, 0.15, from_model=robust, cafe=True, epochs=1)
    assert len(result.checkpoints) == 3
    assert result.epochs == pytest.approx(1, abs=0.1)
    assert result.checkpoints[-1].robust_accuracy > result.given.robust_accuracy - 0.05


def test_inverted_features_give_an_image_with_those_features(digits, robust):
    layer, x = split_point(robust), torch.from_numpy(digits.test.x[:4])
    front = to_module(robust.up_to(layer))
    images = inverted(robust, layer, front(x))
    assert (front(images) - front(x)).norm() < 0.2 * front(x).norm()


def test_explain_reports_and_draws(digits, robust, tmp_path, capsys):
    save(robust, tmp_path / "m.onnx")
    splits = {"x_train": digits.train.x, "y_train": digits.train.y}
    np.savez(tmp_path / "d.npz", **splits, x_test=digits.test.x, y_test=digits.test.y)
    line = f"explain {tmp_path}/m.onnx --data {tmp_path}/d.npz --eps 0.15 --epochs 4"
    assert run(f"{line} --out {tmp_path}/out --json {tmp_path}/e.json".split()) == 0
    found = json.loads((tmp_path / "e.json").read_text())
    assert found["clean_accuracy"] == pytest.approx(mantlet.predict(robust, digits).accuracy)
    assert list(found["accuracy"]) == ["FGSM", "PGD", "CW"]
    for of in found["accuracy"].values():
        assert of["Adv"] < found["clean_accuracy"] - 0.05
        assert max(of["CF"], of["Adv"]) < of["AC"]
    assert "Only Adv is a robust accuracy" in capsys.readouterr().out
    for name in "accuracy.png", "features.png":
        assert np.asarray(Image.open(tmp_path / "out" / name)).std() > 10


def test_explain_takes_feature_vectors():
    features = robust_and_fragile(400)
    network = mantlet.train(features, defence="none", widths=[8], epochs=10).network
    result = mantlet.explain(network, features, 0.1, epochs=1)
    assert not result.pictures
    assert result.accuracy["PGD"]["Adv"] < 0.5 < result.clean_accuracy
