import dataclasses
import json
from functools import cache

import numpy as np
import pytest
import scipy.special

import mantlet
from mantlet.errors import CheckError, InputError
from mantlet.masking import approximations, build, quantise
from mantlet.masking.approximations import DEGREES, METHODS, Approximation
from mantlet.masking.gadgets import Linear
from mantlet.masking.host_library import HostLibrary
from mantlet.masking.lowering import CURVES
from mantlet.masking.program import Convolution, Elementwise, Program
from mantlet.network import Runner, ops, read_network
from tests.masking.networks import (
    ACTIVATIONS,
    MAKERS,
    RandomNetwork,
    integer_model,
    network_and_data,
)


def relative_error(model, x):
    """Of the integer scores against onnxruntime's, once a common scale is fitted."""
    theirs, ours = Runner(model.network)(x), model.scores(x).astype(float)
    ours *= (ours * theirs).sum() / (ours * ours).sum()
    return np.sqrt(np.mean((ours - theirs) ** 2)) / theirs.std()


@pytest.mark.parametrize("name", MAKERS)
def test_scores_follow_the_float_model(name):
    model = integer_model(name, "chebyshev-13")
    assert relative_error(model, network_and_data(name)[1].test.x) < 0.012


@pytest.mark.parametrize("op", ACTIVATIONS[:-1], ids=lambda op: op.describe())
@pytest.mark.parametrize("method", METHODS)
def test_each_polynomial_is_computed_as_fitted(op, method):
    builder = RandomNetwork((1, 1, 2))
    builder.add(ops.Reshape((2,)))
    builder.add(ops.Dense(np.float32([[24, 0], [0, 24]]), np.float32([-12, -12])))
    builder.add(op)
    x = (np.arange(256, dtype=np.float32).repeat(2) / 255).reshape(-1, 1, 1, 2)
    data = mantlet.load_data((x, np.arange(256) % 2))
    for approximation in (Approximation(method, degree) for degree in DEGREES):
        model = quantise(builder.network(), data, approximation=str(approximation), max_loss=100)
        fitted = approximation.fit(CURVES[type(op)](op))(24 * x[:, 0, 0, 0].astype(float) - 12)
        ours = model.scores(x)[:, 0].astype(float)
        assert np.abs(ours * (ours @ fitted) / (ours @ ours) - fitted).max() < 0.006


def test_the_polynomials_are_the_known_ones():
    taylor = Approximation("taylor", 5).fit(approximations.SIGMOID).polynomial.coef
    np.testing.assert_allclose(taylor, [1 / 2, 1 / 4, 0, -1 / 48, 0, 1 / 480], atol=1e-12)
    x = np.linspace(-30, 30, 999)
    best = Approximation("chebyshev", 13).fit(approximations.SIGMOID)
    assert np.abs(best(x) - scipy.special.expit(x)).max() < 1e-3


@pytest.mark.parametrize("name", ["convolutions", "branches", "Silu"])
def test_no_input_leaves_the_proven_bounds(name):
    program = integer_model(name).program
    codes = 255 * np.random.default_rng(0).integers(0, 2, (64, program.sizes[0]))
    for tensor, (low, high) in enumerate(program.bounds):
        values = program.run(codes, tensor)
        assert -(2**31) <= low <= values.min() <= values.max() <= high < 2**31


def test_the_worst_input_of_a_layer_reaches_its_bound_and_no_more():
    program = integer_model("Tanh").program
    first = program.steps[0]
    assert isinstance(first, Convolution)
    rows = first.weights[:, 0]
    values = program.run(255 * np.concatenate([rows > 0, rows < 0]), 1)
    assert (values.min(), values.max()) == program.bounds[1]


def test_a_step_that_could_overflow_is_refused():
    with pytest.raises(OverflowError):
        Program(1, 256, [Elementwise("layer", (0,), Linear((1 << 24,)), 1, (0,))])


def test_the_first_of_equal_scores_wins():
    model = integer_model("threshold")
    x = network_and_data("threshold")[1].train.x
    scores, labels = model.scores(x), model.program.run(model.coding.flat(x))[:, 0]
    np.testing.assert_array_equal(labels, scores.argmax(1))
    builder = RandomNetwork((1, 1, 2))
    builder.add(ops.Reshape((2,)))
    builder.add(ops.Dense(np.float32([[0, 0], [1, 1], [1, 1], [0, 0], [1, 1]]), np.zeros(5, "f4")))
    x = np.float32([0, 1] * 10).repeat(2).reshape(-1, 1, 1, 2)
    tied = quantise(builder.network(), mantlet.load_data((x, np.arange(20) % 2)))
    assert tied.program.run(tied.coding.flat(x[:2]))[:, 0].tolist() == [0, 1]


def test_a_loss_past_the_limit_fails_and_a_generous_limit_buys_a_cheaper_polynomial():
    network, data = network_and_data("Tanh")
    with pytest.raises(CheckError, match=r"loses .* points"):
        quantise(network, data, approximation="taylor-3")
    assert quantise(network, data, max_loss=60).approximation == "chebyshev-1"
    assert quantise(network, data, max_loss=3).approximation != "chebyshev-1"


def test_feature_vectors_keep_their_units(tmp_path):
    from sklearn.datasets import load_breast_cancer
    from sklearn.linear_model import LogisticRegression

    x, y = load_breast_cancer(return_X_y=True)
    mean, std = x.mean(0), x.std(0)
    fitted = LogisticRegression().fit((x - mean) / std, y)
    builder = RandomNetwork((30,))
    builder.add(ops.Affine(np.float32(1 / std), np.float32(-mean / std)))
    rows = np.float32([0 * fitted.coef_[0], fitted.coef_[0]])
    builder.add(ops.Dense(rows, np.float32([0, fitted.intercept_[0]])))
    data = mantlet.load_data((x, y), bounds="data")
    model = quantise(builder.network(), data)
    build(model, tmp_path / "out")
    library = HostLibrary(tmp_path / "out/libmodel.so", input_levels=1 << 16)
    labels = library.predict(model.coding.flat(data.train.x))
    assert labels == fitted.predict((data.train.x - mean) / std).tolist()
    assert "typedef uint16_t model_input_t" in (tmp_path / "out/model.h").read_text()
    with pytest.raises(CheckError, match="give narrower bounds"):
        quantise(builder.network(), mantlet.load_data((x, y), bounds=(0, 50_000)))


@cache
def few_samples(folder):
    data = mantlet.load_data(folder, limit=1000)
    return dataclasses.replace(data, read_train=lambda few=data.train[:2000]: few)


def test_the_shared_models_keep_their_accuracy_or_are_refused(shared):
    """On few samples; benchmarks/masked_accuracy.py does the same on all of them."""
    for entry in json.loads((shared / "models/manifest.json").read_text()):
        if entry["data"] is None:
            continue
        data = few_samples(shared / "data" / entry["data"])
        preprocessing = {key: entry[key] for key in ("scale", "mean", "std")}
        network = read_network(shared / "models" / entry["file"], data, **preprocessing)
        if "attention" in entry["file"]:
            with pytest.raises(InputError, match=r"no masked form of .*\(Softmax\)"):
                quantise(network, data)
            continue
        correct = (quantise(network, data).predict(data.test.x) == data.test.y).sum()
        assert correct >= entry["correct_of_first_1000"] - 3, entry["file"]
