"""Generated code against the integer reference: natively on the host, in Unicorn for Cortex-M."""

import subprocess

import numpy as np
import pytest
import unicorn

from mantlet.masking import build, open_compiled
from mantlet.masking.host_library import HostLibrary
from mantlet.masking.plan import STACK_RESERVE
from mantlet.side_channel.simulator.machine import BUFFERS
from tests.masking.networks import Board, integer_model, sharings, with_checksum

CORES = ["cortex-m4", "cortex-m0"]
OPTIONS = [{}, {"unmasked": True}, {"public_input": True}, {"weights": "flash"}]
CASES = [(name, {}) for name in ("convolutions", "branches", "threshold", "Gelu")]
CASES += [(name, options) for name in ("convolutions", "branches") for options in OPTIONS[1:3]]
CASES += [("threshold", {"public_input": True, "weights": "flash"})]


def assert_equals_reference(model, predict_shared):
    codes, *shares = sharings(model)
    labels = [sum(map(int, predict_shared(a, b))) % 2**32 for a, b in zip(*shares, strict=True)]
    assert labels == model.program.run(codes)[:, 0].tolist()


@pytest.mark.parametrize(("name", "options"), CASES, ids=str)
@pytest.mark.parametrize("target", CORES)
def test_cortex_m_equals_the_reference_for_any_masks(tmp_path, name, options, target):
    model = with_checksum(integer_model(name))
    build(model, tmp_path, target=target, **options)
    board = Board(tmp_path / "firmware.elf")
    board.call("init", bytes(range(32)))
    assert_equals_reference(model, board.predict_shared)


@pytest.mark.parametrize(("name", "options"), CASES[1:2] + CASES[4:], ids=str)
def test_the_host_equals_the_reference_for_any_masks(tmp_path, name, options):
    model = with_checksum(integer_model(name, "chebyshev-1"))
    build(model, tmp_path, **options)
    assert_equals_reference(model, HostLibrary(tmp_path / "libmodel.so").predict_shared)


def test_every_host_variant_gives_the_same_answers(tmp_path, tool):
    model = with_checksum(integer_model("convolutions"))
    build(model, tmp_path / "out")
    for level in range(4):
        library = tmp_path / f"{level}.so"
        flags = ["-std=c99", "-O1", "-shared", "-fPIC", f"-DMODEL_WIDEST={level}"]
        sources = (tmp_path / "out").glob("*.c")
        subprocess.run([tool("gcc"), *flags, *sources, "-o", library], check=True)
        assert_equals_reference(model, HostLibrary(library).predict_shared)
    assert_equals_reference(model, HostLibrary(tmp_path / "out/libmodel.so").predict_shared)


def test_weights_spill_into_a_second_bank(tmp_path):
    model = with_checksum(integer_model("Tanh"))
    firmware = build(model, tmp_path, device="ram=10K+8K,flash=64K")
    assert len(firmware.symbols.weights) == 2
    board = Board(tmp_path / "firmware.elf")
    assert board.elf.symbol("model_weights_1").start == 0x1000_0000
    board.call("init", bytes(32))
    assert_equals_reference(model, board.predict_shared)


@pytest.mark.parametrize("target", CORES)
def test_an_unseeded_model_refuses_and_seeding_again_is_fine(tmp_path, target):
    model = integer_model("tiny")
    build(model, tmp_path, target=target)
    board, (codes, share0, share1) = Board(tmp_path / "firmware.elf"), sharings(model)
    assert board.call("predict", codes[5].astype(np.uint8))[0] == -1
    assert board.predict_shared(share0[5], share1[5]).sum(dtype=np.int32) == -1
    for seed in (1, 2):
        board.call("init", bytes([seed] * 32))
        labels = [board.call("predict", row.astype(np.uint8))[0] for row in codes]
        assert labels == model.program.run(codes)[:, 0].tolist()


def test_each_inference_refreshes_every_share(tmp_path):
    model = integer_model("convolutions")
    build(model, tmp_path, target="cortex-m4")
    board, (_, share0, share1) = Board(tmp_path / "firmware.elf"), sharings(model)
    board.call("init", bytes(32))
    states = [board.words("stored_0"), board.words("weights_0")]
    for _ in range(2):
        board.predict_shared(share0[0], share1[0])
        states.append(board.words("weights_0"))
    first, second = open_compiled(tmp_path).share_positions()
    assert (np.diff(states, axis=0) != 0).all()
    assert len({(state[first] + state[second]).tobytes() for state in states}) == 1


@pytest.mark.parametrize("target", CORES)
@pytest.mark.parametrize("name", ["convolutions", "branches", "Tanh"])
def test_the_printed_costs_hold(tmp_path, name, target):
    model = integer_model(name)
    firmware = build(model, tmp_path, target=target)
    board, (codes, share0, share1) = Board(tmp_path / "firmware.elf"), sharings(model)
    board.call("init", bytes(32))
    board.core.mem_write(BUFFERS - 4096, b"\xa5" * 4096)
    board.call("predict", codes[0].astype(np.uint8))
    stack = len(bytes(board.core.mem_read(BUFFERS - 4096, 4096)).lstrip(b"\xa5"))
    assert stack <= firmware.stack_bytes < STACK_RESERVE
    executed = []
    board.core.hook_add(unicorn.UC_HOOK_CODE, lambda *_: executed.append(1))
    board.core.ctl_flush_tb()
    board.predict_shared(share0[0], share1[0])
    assert firmware.instructions == pytest.approx(len(executed), rel=0.03)
