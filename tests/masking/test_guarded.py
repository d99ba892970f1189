"""A detector in firmware: its flag beside onnxruntime's, on shares, and under the leak test."""

import dataclasses
import subprocess
from functools import cache

import numpy as np
import pytest

import mantlet
from mantlet.errors import CheckError, InputError
from mantlet.masking import build, footprint, open_compiled, quantise
from mantlet.masking.host_library import HostLibrary
from mantlet.network import Guarded, Runner, ops, save
from mantlet.network.runner import open_session
from tests.masking.networks import Board, RandomNetwork, network_and_data

SHAPE = (3, 6, 6)


def margin(b, hidden, logits):
    b.add(ops.Largest(2), logits)
    b.add(ops.Dense(np.float32([[-2, 2]]), np.zeros(1, "f4")))


def input_filter(b, hidden, logits):
    b.conv(2, (3, 3), "input", strides=(3, 3))
    b.add(ops.Clip(0.0, 1.0))
    b.add(ops.AveragePool((2, 2), (2, 2)))
    b.dense(1)


def distance(b, hidden, logits):
    b.add(ops.Concat(0), hidden, logits)
    b.dense(4)
    b.add(ops.Mul(), b.last, b.last)
    b.add(ops.Dense(np.ones((1, 4), "f4"), np.zeros(1, "f4")))


def without_weights(b, hidden, logits):
    b.add(ops.Slice(0, 0, 1), "input")
    b.add(ops.AveragePool((6, 6), (6, 6)))
    b.add(ops.Reshape((1,)))


def exponential(b, hidden, logits):
    b.add(ops.Exp(), logits)
    b.dense(1)


TEAM = (margin, input_filter, distance)


@cache
def guarded(*detectors, classes=5, activation=ops.Relu):
    """Each alarm flags a tenth of the training samples."""
    b, data = RandomNetwork(SHAPE), network_and_data("threshold")[1]
    b.add(ops.Affine(np.float32(4), np.float32(-2)))
    b.dense(7)
    hidden, logits = b.add(activation()), b.dense(classes)
    classifier, alarms = b.network(), []
    for detector in detectors:
        detector(b, hidden, logits)
        limit = np.quantile(Runner(b.network())(data.train.x), 0.9)
        alarms.append(b.add(ops.Affine(np.float32(1), np.float32(-limit))))
    labelled = dataclasses.replace(data.train, y=Runner(classifier)(data.train.x).argmax(1))
    model = Guarded.of(classifier, list(b.nodes.values())[len(classifier.nodes) :], alarms)
    return model, dataclasses.replace(data, read_train=lambda: labelled, class_names=None)


@cache
def integer_model(*detectors, **settings):
    return quantise(*guarded(*detectors, **settings))


def images(count):
    return (np.random.default_rng(5).integers(0, 256, (count, *SHAPE)) / 255).astype(np.float32)


def onnx_flags(model, x):
    return open_session(model.to_onnx().SerializeToString()).run(["flag"], {"input": x})[0]


@pytest.mark.parametrize("detectors", [TEAM, *zip([*TEAM, without_weights])])
def test_the_flag_is_onnxruntimes(detectors):
    model, x = integer_model(*detectors), images(4000)
    theirs = onnx_flags(model.guarded, x)
    assert 0.05 < theirs.mean() < 0.4
    assert np.mean(model.flags(x) == theirs) > 0.997
    assert np.mean(model.predict(x) == Runner(model.network)(x).argmax(1)) > 0.997


@pytest.mark.parametrize("classes", [2, 3, 8, 37])
def test_the_margin_is_that_of_the_integer_scores(classes):
    model, x = integer_model(margin, classes=classes), images(2000)
    second, best = np.sort(model.scores(x))[:, -2:].T
    flagged, gaps = model.flags(x), best - second
    assert gaps[flagged].max() <= 1.005 * gaps[~flagged].min()


def judged_by_flags_alone(activation):
    """No label is right, so no accuracy can be lost."""
    model, data = guarded(margin, activation=activation)
    unlabelled = dataclasses.replace(data.train, y=np.full(len(data.train), -1))
    return model, dataclasses.replace(data, read_train=lambda: unlabelled)


def test_the_flags_too_choose_the_polynomial_and_can_fail_the_build():
    model, data = judged_by_flags_alone(ops.Sigmoid)
    assert quantise(model.classifier, data, max_loss=1.5).approximation == "chebyshev-1"
    assert quantise(model, data, max_loss=1.5).fidelity.flag_disagreement <= 0.015
    with pytest.raises(CheckError, match="of the flags"):
        quantise(model, data, approximation="chebyshev-1", max_loss=1.5)


def test_an_int8_model_keeps_its_rate_of_flags_and_says_that_single_ones_differ(caplog):
    model, data = judged_by_flags_alone(lambda: ops.Quantize(0.25, -20, 20))
    fidelity = quantise(model, data, max_loss=2).fidelity
    assert abs(fidelity.flag_gain) <= 0.02 < fidelity.flag_disagreement
    assert "flag is not the model's" in caplog.text


def test_a_detector_with_no_masked_form_is_refused():
    with pytest.raises(InputError, match=r"no masked form of exp \(Exp\)"):
        integer_model(exponential)


@pytest.mark.parametrize(
    ("detectors", "options"),
    [
        (TEAM, {"target": "cortex-m4"}),
        (TEAM, {"target": "cortex-m0"}),
        (TEAM, {"target": "cortex-m4", "unmasked": True}),
        ((without_weights,), {"target": "cortex-m4", "public_input": True}),
        ((without_weights, margin), {"target": "cortex-m0", "public_input": True}),
    ],
)
def test_cortex_m_gives_the_reference_flag_and_starts_flagged(tmp_path, detectors, options):
    model, x = integer_model(*detectors), images(200)
    x = np.concatenate([x[model.flags(x) == flag][:5] for flag in (False, True, False)])
    build(model, tmp_path, **options)
    board, codes = Board(tmp_path / "firmware.elf"), model.coding.flat(x).astype(np.uint32)
    masks = np.random.default_rng(0).integers(0, 2**32, codes.shape, np.uint32)
    assert board.call("flagged")[0] == 1
    board.call("init", bytes(32))
    assert board.call("flagged")[0] == 1
    found, second_shares = [], set()
    for shares in zip(codes - masks, masks, strict=True):
        label = board.predict_shared(*shares).sum(dtype=np.uint32)
        flag = board.words("flag_shares")
        assert flag.sum(dtype=np.uint32) == board.call("flagged")[0]
        found.append((label, flag.sum(dtype=np.uint32)))
        second_shares.add(flag[1])
    assert found == list(zip(model.predict(x), model.flags(x), strict=True))
    assert model.flags(x).sum() == 5
    is_secret = margin in detectors and "unmasked" not in options
    assert len(second_shares) == (len(x) if is_secret else 1)


def test_a_guarded_file_compiles_for_the_host_and_opens_again(tmp_path):
    (model, data), x = guarded(*TEAM), images(1000)
    save(model.to_onnx(), tmp_path / "guarded.onnx")
    firmware = mantlet.compile(tmp_path / "guarded.onnx", data, tmp_path / "out")
    assert firmware.guarded and firmware.fidelity.flag_disagreement < 0.005
    opened = open_compiled(tmp_path / "out").model
    flags = HostLibrary(tmp_path / "out/libmodel.so").flags(opened.coding.flat(x))
    assert flags == opened.flags(x).tolist()
    assert np.mean(flags == onnx_flags(model, x)) > 0.995
    np.testing.assert_array_equal(opened.guarded.flags(x), model.flags(x))
    result = mantlet.predict(tmp_path / "out", (x, np.arange(len(x)) % 5))
    assert result.flags.tolist() == np.array(flags)[result.index].tolist()


def test_inspect_counts_the_detector_and_names_one_that_cannot_be_masked(tmp_path):
    for detector, answer in (margin, "yes"), (exponential, "no"):
        save(guarded(detector)[0].to_onnx(), tmp_path / "guarded.onnx")
        stages = mantlet.inspect(tmp_path / "guarded.onnx").stages
        assert stages["compile"].startswith(answer) and stages["harden"] == "yes"


def test_the_example_checks_a_raised_flag_without_a_warning(tmp_path, tool):
    build(integer_model(*TEAM), tmp_path, device="stm32f405")
    assert "flags[MODEL_TEST_COUNT] = { 1," in (tmp_path / "test_vectors.h").read_text()
    make = ["make", f"CC={tool('arm-none-eabi-gcc')}", "CFLAGS=-O2 -Werror -pedantic"]
    subprocess.run(make, cwd=tmp_path / "example", check=True)
    qemu = [tool("qemu-system-arm"), "-M", "netduinoplus2", "-display", "none", "-semihosting"]
    subprocess.run([*qemu, "-kernel", tmp_path / "example/example.elf"], check=True, timeout=60)


@pytest.mark.parametrize("target", ["cortex-m4", "cortex-m0"])
def test_it_is_clean_and_within_its_footprint(tmp_path, target):
    firmware = build(integer_model(*TEAM), tmp_path, target=target)
    result = mantlet.leakage(tmp_path, 20_000)
    assert result.leaks is False
    most = footprint(guarded(*TEAM)[0], target, None)
    assert firmware.ram_bytes + firmware.stack_bytes <= most.ram_bytes
    assert firmware.flash_bytes <= most.flash_bytes
    assert most.instructions == pytest.approx(result.instructions, rel=0.05)


def test_opening_the_flag_within_the_inference_is_a_leak(tmp_path, monkeypatch):
    """The control: the leak test does see the flag."""
    write_code = mantlet.masking.sources.Sources.write_code

    def opening(sources, folder):
        write_code(sources, folder)
        code, call = (folder / "model.c").read_text(), "    run(input, label);\n"
        opened = call + "    model_flag_shares[0] += model_flag_shares[1];\n"
        (folder / "model.c").write_text(code.replace(call, opened))

    monkeypatch.setattr(mantlet.masking.sources.Sources, "write_code", opening)
    build(integer_model(margin), tmp_path, target="cortex-m4")
    assert mantlet.leakage(tmp_path, 20_000).leaks is True
