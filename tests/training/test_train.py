import logging
import time
from dataclasses import replace
from functools import partial

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import mantlet
from mantlet.data import demo_digits, load_data
from mantlet.errors import CheckError, InputError
from mantlet.network import Runner, ops, read_network, to_onnx
from mantlet.training import loop
from mantlet.training.assembly import without_rounding
from mantlet.training.heads import Softmax
from mantlet.training.holdout import hold_out
from mantlet.training.schedule import Schedule
from mantlet.training.trainee import Trainee
from tests.training.helper import accuracy_under_foolbox, robust_and_fragile


@pytest.fixture(scope="module")
def features():
    return robust_and_fragile()


@pytest.fixture(scope="module")
def plain(features):
    return mantlet.train(features, defence="none", epochs=4)


def test_adversarial_training_trades_fragile_features_for_robust_ones(features, plain):
    clean, robust = accuracy_under_foolbox(plain.network, features, 0.1)
    assert clean > 0.98
    assert robust < 0.1
    hardened = mantlet.train(features, 0.1, epochs=4)
    assert accuracy_under_foolbox(hardened.network, features, 0.1)[1] > 0.85


def test_fine_tuning_makes_a_given_model_robust(features, plain):
    tuned = mantlet.train(features, 0.1, from_model=plain.network, epochs=10)
    assert tuned.checkpoints[0].epochs == 0
    assert accuracy_under_foolbox(tuned.network, features, 0.1)[1] > 0.8
    assert tuned.network.provenance["from"]["defence"] == "none"


def test_a_convolutional_module_is_trained_as_a_copy(tmp_path):
    torch.manual_seed(0)
    nn = torch.nn
    module = nn.Sequential(nn.Conv2d(1, 4, 5, 3), nn.ReLU(), nn.Flatten(), nn.Linear(256, 10))
    before = module[0].weight.clone()
    digits = demo_digits()
    mantlet.train(digits, 0.05, tmp_path / "m.onnx", from_model=module, epochs=2)
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    (logits,) = session.run(["logits"], {"input": digits.test.x})
    assert (logits.argmax(1) == digits.test.y).mean() > 0.7
    assert "Conv" in {node.op_type for node in onnx.load(tmp_path / "m.onnx").graph.node}
    assert torch.equal(module[0].weight, before)


def test_widths_and_activation_give_exactly_that_network():
    digits = demo_digits()
    result = mantlet.train(digits, defence="none", widths=[128], activation="sigmoid", epochs=5)
    kinds = [node.op_type for node in to_onnx(result.network).graph.node]
    assert [kind for kind in kinds if kind not in ("Reshape", "Flatten", "Identity")] == [
        *("Gemm", "Sigmoid", "Gemm")
    ]
    assert result.network.parameters == 784 * 128 + 128 + 128 * 10 + 10
    assert (Runner(result.network)(digits.test.x).argmax(1) == digits.test.y).mean() > 0.88


def test_a_seed_fixes_the_weights_and_leaves_the_callers_randomness_alone(features):
    state = torch.get_rng_state()
    first, again, other = (
        to_onnx(mantlet.train(features, 0.1, epochs=1, seed=seed).network).graph
        for seed in (3, 3, 4)
    )
    assert first == again != other
    assert torch.equal(state, torch.get_rng_state())


def test_neither_test_data_nor_held_out_data_is_learnt_from(features):
    def refuse():
        raise AssertionError("test data was read")

    train = features.train
    x = train.x.copy()
    fitting, held_out = hold_out(replace(train, rows=None))
    assert len(held_out) + len(fitting) == len(train)
    assert not set(held_out.rows) & set(fitting.rows)
    x[held_out.rows] *= -1
    altered = replace(features, read_train=lambda: replace(train, x=x), read_test=refuse)
    runs = [mantlet.train(data, 0.1, epochs=1) for data in (features, altered)]
    first, second = (to_onnx(run.checkpoints[-1].network).graph for run in runs)
    assert first == second


def test_the_most_robust_checkpoint_is_kept(features, caplog):
    start = mantlet.train(features, 0.1, epochs=4).network

    def careless(step):
        return step.clean.loss

    with caplog.at_level(logging.WARNING):
        result = mantlet.train(features, 0.1, from_model=start, defence=careless, epochs=6)
    last = result.checkpoints[-1]
    assert last.clean_accuracy > result.validation.clean_accuracy
    assert last.robust_accuracy < result.validation.robust_accuracy
    np.testing.assert_allclose(
        Runner(result.network)(features.test.x), Runner(start)(features.test.x), atol=1e-4
    )
    assert "did not improve" in caplog.text


def test_a_given_model_is_not_traded_for_a_constant_answer(features, plain):
    def constant(step):
        return -step.clean.scores.log_softmax(1)[:, 0].mean()

    result = mantlet.train(features, 0.1, from_model=plain.network, defence=constant, epochs=6)
    assert result.checkpoints[-1].robust_accuracy > result.given.robust_accuracy
    assert result.validation is result.given


def test_eps_rises_quickly_only_while_the_model_copes():
    def share_at_full_eps(is_coping):
        schedule = Schedule(1000, is_timed=False, eps_warm_up=0.2)
        while schedule.eps < 1:
            schedule.advance(is_coping)
        return schedule.done

    assert share_at_full_eps(True) == pytest.approx(0.2, abs=0.01)
    assert share_at_full_eps(False) == pytest.approx(0.7, abs=0.01)


def test_the_learned_confidence_is_folded_into_the_weights(features, plain):
    model = Trainee(plain.network, Softmax(2), torch.device("cpu")).requires_grad_(False)
    model.log_gain.fill_(-2)
    folded = model.to_network()
    assert len(folded.nodes) == len(plain.network.nodes)
    expected = model(torch.from_numpy(features.test.x))
    np.testing.assert_allclose(Runner(folded)(features.test.x), expected, atol=1e-5)


def test_minutes_fits_the_whole_schedule_into_the_time(features, monkeypatch):
    clock = iter(range(10**6))
    monkeypatch.setattr(time, "monotonic", lambda: next(clock) / 10)
    result = mantlet.train(features, 0.1, minutes=0.5)
    assert 29.5 <= result.seconds < 32
    assert len(result.checkpoints) == 3


def test_divergence_stops_with_a_message_and_writes_nothing(features, tmp_path, monkeypatch):
    def runaway(step):
        return step.clean.loss * 10.0**step.batch.number

    monkeypatch.setattr(loop, "SECONDS_BETWEEN_SAVES", 0)
    with pytest.raises(CheckError, match="diverged at step"):
        mantlet.train(features, 0.1, tmp_path / "m.onnx", defence=runaway)
    assert not list(tmp_path.iterdir())


def test_a_model_that_learnt_nothing_is_called_out(caplog):
    data = load_data((np.tile(np.eye(2, dtype="f4") / 10, (90, 1)), [0, 1, 0] * 60), bounds=(0, 1))
    mantlet.train(data, 0.5, epochs=10)
    assert "commonest class" in caplog.text


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"eps": None}, "needs --eps"),
        ({"eps": 0}, "above zero"),
        ({"eps": 5}, "any input"),
        ({"defence": "magic"}, "none, adv, trades"),
        ({"arch": "vgg"}, "--arch must be one of mlp"),
        ({"activation": "step"}, "relu, silu, elu"),
        ({"widths": [8, 0]}, "--widths"),
        ({"arch": "vgg16", "widths": [8]}, "--width, not --widths"),
        ({"arch": "cnn", "widths": [8]}, "such as 32,32"),
        ({"arch": "cnn"}, "two or three axes"),
        ({"threshold": True}, "for images"),
        ({"augment": "flip"}, "for images"),
        ({"beta": 0.1}, "ecoc-vib"),
        ({"tradeoff": 2}, "has none"),
        ({"attack_steps": 2.5}, "whole number"),
        ({"epoch": 2}, "did you mean epochs"),
        ({"device": "abacus"}, "abacus"),
        ({"device": "stm32f407", "width": 4}, "of RAM"),
        ({"from_model": "m.onnx", "device": "stm32f407"}, "drop one"),
        ({"widths": [10**5, 10**5]}, "the limit"),
        ({"epochs": 1, "minutes": 1}, "not both"),
        ({"epochs": 1e308}, "at most"),
        ({"epochs": 0}, "--epochs"),
        ({"minutes": float("nan")}, "--minutes"),
        ({"scale": 255}, "none was given"),
        ({"from_model": "m.onnx", "widths": [4]}, "--from keeps"),
    ],
)
def test_senseless_options_are_named(features, options, cause):
    with pytest.raises(InputError, match=cause):
        mantlet.train(features, **{"eps": 0.1, **options})


def test_an_int8_model_goes_on_as_floats_unless_it_needs_its_limits(shared):
    file = shared / "models/mlperf_tiny_resnet8_int8.tflite"
    few = load_data(shared / "data/cifar10", limit=200)
    few = replace(few, read_train=partial(getattr, few, "test"))
    given = read_network(file, few, scale=255)
    floats = without_rounding(given, few)
    assert not any(isinstance(node.op, ops.Quantize) for node in floats.nodes)
    labels = mantlet.predict(file, few, scale=255).labels
    assert (mantlet.predict(floats, few).labels == labels).mean() >= 0.95
    *body, last = given.nodes
    saturating = replace(given, nodes=(*body, replace(last, op=ops.Quantize(1e-4, -128, 127))))
    assert without_rounding(saturating, few) is saturating
