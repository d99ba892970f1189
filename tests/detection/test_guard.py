from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from sklearn.svm import OneClassSVM

import mantlet
from mantlet.data import demo_digits, load_data
from mantlet.detection import calibration
from mantlet.detection.evidence import Evidence
from mantlet.detection.graph import Detector, values
from mantlet.detection.invariants import _svm, provenance_invariants
from mantlet.detection.selection import select
from mantlet.errors import InputError
from mantlet.network import INPUT, Builder, Runner, to_module
from mantlet.network.ops import Dense, Relu
from tests.training.helper import robust_and_fragile


@pytest.fixture(scope="module")
def digits():
    return demo_digits()


@pytest.fixture(scope="module")
def network(digits):
    return mantlet.train(digits, defence="none", widths=[48, 32], epochs=4).network


@pytest.fixture(scope="module")
def guarded(network, digits, tmp_path_factory):
    path = tmp_path_factory.mktemp("guard") / "guarded.onnx"
    return mantlet.guard(network, digits, 0.1, path), path


def outputs(path, x):
    return onnxruntime.InferenceSession(path).run(None, {"input": x})


def test_the_file_is_standard_onnx_with_unchanged_logits(guarded, network, digits):
    result, path = guarded
    model = onnx.load(path)
    onnx.checker.check_model(model, full_check=True)
    assert {node.domain for node in model.graph.node} == {""}
    assert [output.name for output in model.graph.output] == ["logits", "score", "flag"]
    logits, score, flag = outputs(path, digits.test.x)
    np.testing.assert_allclose(logits, Runner(network)(digits.test.x), atol=1e-5)
    np.testing.assert_array_equal(flag, score > result.threshold)
    assert mantlet.inspect(path).provenance["guard"]["threshold"] == result.threshold
    assert outputs(path, digits.test.x[:1])[2].shape == (1,)


def test_the_reported_false_alarms_are_the_files_and_near_the_target(guarded, digits):
    result, path = guarded
    assert result.false_alarms == outputs(path, digits.test.x)[2].mean()
    assert 0.02 < result.false_alarms < 0.085
    kinds = ["logit margin", "patch filter", "value invariant", "provenance invariant"]
    assert [part.kind for part in result.detectors] == kinds


def test_another_librarys_attack_is_found_about_as_often_as_reported(guarded, network, digits):
    import foolbox

    result, path = guarded
    x, y = torch.from_numpy(digits.test.x), torch.from_numpy(digits.test.y)
    model = foolbox.PyTorchModel(to_module(network), (0, 1))
    _, attacked, fooled = foolbox.attacks.FGSM()(model, x, y, epsilons=0.1)
    found = outputs(path, attacked[fooled & (model(x).argmax(1) == y)].numpy())[2].mean()
    assert found > 0.85
    assert result.detection[0].detection_rate == pytest.approx(found, abs=0.05)


def test_an_input_that_breaks_the_arithmetic_is_flagged(guarded, digits):
    x = digits.test.x[:3].copy()
    x[:, 0, 14, 14] = np.nan, np.inf, 1e30
    assert outputs(guarded[1], x)[2].all()


def test_test_data_has_no_say_in_the_detector(guarded, network, digits, caplog):
    inverted = replace(digits.test[:100], x=1 - digits.test.x[:100])
    other = mantlet.guard(network, replace(digits, read_test=lambda: inverted), 0.1)
    assert other.model == guarded[0].model
    assert other.false_alarms > 0.9
    assert "above the target" in caplog.text
    assert len(other.limits) == len(guarded[0].limits) + 1


def test_a_guarded_model_can_be_guarded_again(guarded, digits):
    again = mantlet.guard(guarded[1], digits, 0.1, false_alarms=0.2, limit=400)
    assert [output.name for output in again.model.graph.output] == ["logits", "score", "flag"]
    assert 0.12 < again.false_alarms < 0.28


def test_a_foreign_convolutional_model(shared):
    path = shared / "models/zoo_mnist8_cntk.onnx"
    result = mantlet.guard(path, demo_digits(), 0.3, limit=300)
    assert result.false_alarms < 0.1
    assert min(found.detection_rate for found in result.detection) > 0.95


def test_a_linear_model_on_features_has_no_patch_filter():
    data = robust_and_fragile()
    result = mantlet.guard(
        mantlet.train(data, defence="none", widths=[], epochs=5).network, data, 0.1
    )
    assert "patch filter" not in [part.kind for part in result.detectors]
    assert result.noisy_false_alarms is None
    assert result.false_alarms < 0.1


def test_attacks_that_all_fail_give_no_detection_rate():
    data = robust_and_fragile()
    result = mantlet.guard(mantlet.train(data, 0.1, epochs=2).network, data, 1e-7)
    assert [(found.successful, found.detection_rate) for found in result.detection] == [
        (0, None)
    ] * 3


def passing(size):
    builder = Builder((size,))
    builder.add(Relu())
    builder.add(Dense(np.eye(size, dtype="f4"), np.zeros(size, "f4")))
    return builder.network()


def test_the_fused_svm_is_scikit_learns():
    clean, x = np.random.default_rng(0).standard_normal((2, 300, 5), "f4")
    svm = OneClassSVM(gamma=1 / 5, nu=0.03).fit(clean)
    (scores,) = values(passing(5), [_svm(clean, 5, lambda g: INPUT)], 2 * x)
    np.testing.assert_allclose(np.exp(-scores[:, 0]), svm.score_samples(2 * x), rtol=1e-4)


def test_a_provenance_invariant_fires_where_layers_disagree():
    y = np.arange(400) % 2
    x = np.eye(2, dtype="f4")[y] + 0.05 * np.random.default_rng(0).random((400, 2), "f4")
    data = load_data((x, y), bounds="data")
    (detector,) = provenance_invariants(Evidence(passing(2), data.domain, data.train))
    network = passing(2)
    swapped = replace(network.nodes[1], op=Dense(1 - np.eye(2, dtype="f4"), np.zeros(2, "f4")))
    (agreeing,) = values(network, [detector.formula], x)
    (differing,) = values(
        replace(network, nodes=(network.nodes[0], swapped)), [detector.formula], x
    )
    assert differing.min() > agreeing.max()


def test_selection_takes_the_layer_that_detects_and_gives_it_the_false_alarms():
    random = np.random.default_rng(0)
    detectors = [Detector(kind, (layer,), None) for kind, layer in ("a1", "a2", "a3", "b1")]
    attacked = [random.normal(shift, 1, 3000) for shift in (0, 2, 0, 0)]
    team = select(detectors, random.normal(size=(4, 3000)), attacked, 0.06)
    assert [member.detector.layers for member in team] == [("2",), ("1",)]
    assert [member.false_alarms for member in team] == pytest.approx([0.055, 0.005])


@pytest.mark.parametrize("held_out", [19, 50, 500])
def test_the_threshold_keeps_the_rate_on_new_samples_even_from_few(held_out):
    random = np.random.default_rng(0)
    # For uniform scores the true rate of a threshold t is 1 - t.
    rates = [1 - calibration.threshold(random.random(held_out), 0.05) for _ in range(4000)]
    assert 0.035 < np.mean(rates) < 0.052


@pytest.mark.parametrize(
    ("rate", "cause"), [(5, "between 0 and 1"), (0, "between 0 and 1"), (1e-4, "9,999 held-out")]
)
def test_a_rate_that_cannot_be_kept_is_refused(network, digits, rate, cause):
    with pytest.raises(InputError, match=cause):
        mantlet.guard(network, digits, 0.1, false_alarms=rate)
