"""A detector survives the way through an ONNX file."""

import numpy as np
import onnx
import onnxruntime
import pytest

from mantlet.errors import InputError
from mantlet.network import INPUT, Builder, Guarded, Runner, ops, read_guarded, read_network, save
from tests.network.helpers import kinds, noise


def example():
    builder = Builder((6,))
    builder.add(ops.Dense(noise(5, 6), noise(5)))
    builder.add(ops.Relu())
    builder.add(ops.Dense(noise(4, 5), noise(4)))
    classifier = builder.network(tuple("abcd"))
    builder.add(ops.Largest(2))
    margin = builder.add(ops.Dense(np.float32([[-1, 1]]), np.float32([0.4])))
    size = builder.add(ops.Dense(np.ones((1, 6), "f4"), np.float32([-3])), INPUT)
    return Guarded.of(classifier, list(builder.nodes.values())[3:], [margin, size])


def test_the_file_flags_what_any_alarm_does_and_reads_back(tmp_path):
    guarded, x, path = example(), noise(300, 6, seed=3), tmp_path / "g.onnx"
    save(guarded.to_onnx(), path)
    onnx.checker.check_model(path, full_check=True)
    logits, score, flag = onnxruntime.InferenceSession(path).run(None, {INPUT: x})
    ranked = np.sort(logits)
    expected = np.maximum(0.4 - ranked[:, -1] + ranked[:, -2], x.sum(1) - 3)
    np.testing.assert_allclose(score, expected, atol=1e-5)
    assert flag.tolist() == (score > 0).tolist() and 0.05 < flag.mean() < 0.95

    again = read_guarded(path)
    assert kinds(again.joint) == kinds(guarded.joint)
    assert again.classifier.class_names == tuple("abcd")
    np.testing.assert_allclose(Runner(again.classifier)(x), logits, atol=1e-5)
    assert again.flags(x).tolist() == flag.tolist()
    assert Guarded(again.joint.expanded()).flags(x).tolist() == flag.tolist()


def test_preprocessing_goes_in_front_of_the_detector_too():
    guarded, x = example(), noise(50, 6, seed=3)
    for model in guarded, guarded.to_onnx():
        scaled = read_guarded(model, scale=2.0)
        np.testing.assert_allclose(scaled.scores(x), guarded.scores(2 * x), atol=1e-5)


def test_a_threshold_that_was_edited_in_the_file_counts():
    guarded, x = example(), noise(50, 6, seed=3)
    proto = guarded.to_onnx()
    (test,) = (node for node in proto.graph.node if node.op_type == "LessOrEqual")
    (threshold,) = (t for t in proto.graph.initializer if t.name == test.input[1])
    threshold.raw_data = np.float32(1.5).tobytes()
    np.testing.assert_allclose(read_guarded(proto).scores(x), guarded.scores(x) - 1.5, atol=1e-5)


def test_a_model_without_a_detector_gives_none(tmp_path):
    save(example().classifier, tmp_path / "m.onnx")
    assert read_guarded(tmp_path / "m.onnx") is None
    assert read_guarded(example().classifier) is None


def test_a_detector_that_cannot_be_read_is_refused_and_its_logits_still_open():
    proto = example().to_onnx()
    *_, last_alarm = (node for node in proto.graph.node if node.op_type == "Gemm")
    proto.graph.node.insert(0, onnx.helper.make_node("Sin", [INPUT], ["wave"]))
    last_alarm.input[0] = "wave"
    with pytest.raises(InputError, match="run guard on it again"):
        read_guarded(proto)
    assert read_network(proto).classes == 4


def test_damage_anywhere_gives_a_clear_error_or_a_model(tmp_path):
    whole, refused = example().to_onnx().SerializeToString(), 0
    for place in range(0, len(whole), 7):
        (tmp_path / "g.onnx").write_bytes(whole[:place] + b"\xce" + whole[place + 1 :])
        try:
            read_guarded(tmp_path / "g.onnx")
        except InputError:
            refused += 1
    assert refused > 100
