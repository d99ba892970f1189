"""The command, its folder and its refusals."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

import mantlet
from mantlet.cli import run
from mantlet.errors import InputError
from mantlet.masking import DEVICES, build, compiler, find_device, fitting, footprint, open_compiled
from mantlet.masking.program import STEP_KINDS
from mantlet.masking.thumb import transitions
from mantlet.masking.thumb.library import _assembly
from mantlet.network import Runner, save
from tests.masking.networks import integer_model, network_and_data


@pytest.fixture
def command(tmp_path, capsys):
    network, data = network_and_data("convolutions")
    save(network, tmp_path / "model.onnx")
    splits = {"train": data.train, "test": data.test}
    arrays = {f"{key}_{n}": getattr(s, key) for n, s in splits.items() for key in "xy"}
    np.savez(tmp_path / "data.npz", **arrays)

    def call(*options):
        paths = [
            tmp_path / "model.onnx",
            "--data",
            tmp_path / "data.npz",
            "--out",
            tmp_path / "out",
        ]
        status = run(["compile", *map(str, [*paths, "--max-loss", 2, *options])])
        return status, "".join(capsys.readouterr())

    return call


def test_it_prints_the_costs_and_any_trade(command, tmp_path):
    status, text = command("--device", "STM32F407", "--json", tmp_path / "result.json")
    assert status == 0 and "Caution" not in text
    assert all(word in text for word in ("RAM", "Flash", "Stack", "Instructions", "Cycles"))
    assert json.loads((tmp_path / "result.json").read_text())["target"] == "cortex-m4"
    status, text = command("--target", "cortex-m0", "--public-input", "--weights", "flash")
    assert status == 0 and text.count("Caution") == 2
    assert (tmp_path / "out/model.h").read_text().count("CAUTION") == 2


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (
            ["--device", "ram=9K,flash=1M"],
            r"needs \d+ KB of RAM.*would fit stm32f0.*--weights flash",
        ),
        (["--device", "ram=1M,flash=8K"], r"KB of flash.*would fit"),
        (["--device", "z80"], "unknown device 'z80'"),
        (["--device", "rp2040", "--target", "cortex-m4"], "cannot run a cortex-m4 build"),
        (["--name", "x; y"], "no C prefix"),
        (["--compiler", "no-such-cc"], "no compiler called"),
        (["--approximation", "pade-2"], "unknown approximation"),
    ],
)
def test_bad_options_are_named(command, tmp_path, options, cause):
    status, text = command(*options)
    assert status == 2 and re.search(cause, text) and not (tmp_path / "out").exists()


def test_too_many_weights_are_refused_before_calibration(command, monkeypatch):
    monkeypatch.setattr(compiler, "quantise", None)
    status, text = command("--device", "ram=2K,flash=1M")
    assert status == 2 and "KB of RAM" in text
    monkeypatch.setattr(fitting, "MAX_WEIGHTS", 100)
    status, text = command()
    assert status == 2 and "weights; firmware holds at most 100" in text


def test_sizes_are_read():
    device = find_device("flash=1MB, ram=128k+64K")
    assert (device.flash, device.banks) == (1 << 20, DEVICES["stm32f407"].banks)


@pytest.mark.parametrize("target", ["cortex-m4", "cortex-m0"])
@pytest.mark.parametrize("name", ["convolutions", "branches", "Silu", "tiny"])
def test_the_footprint_is_an_upper_bound(tmp_path, name, target):
    firmware = build(integer_model(name, "chebyshev-13"), tmp_path, target=target)
    most = footprint(network_and_data(name)[0], target, None)
    assert firmware.ram_bytes + firmware.stack_bytes <= most.ram_bytes
    assert firmware.flash_bytes <= most.flash_bytes


def test_a_folder_opens_whole(tmp_path):
    model, x = integer_model("branches"), network_and_data("branches")[1].test.x
    firmware = build(model, tmp_path, target="cortex-m4")
    compiled = open_compiled(tmp_path)
    assert compiled.firmware == firmware
    np.testing.assert_array_equal(compiled.model.scores(x), model.scores(x))
    np.testing.assert_allclose(
        Runner(compiled.model.network)(x), Runner(model.network)(x), atol=1e-4
    )


def test_a_folder_of_format_1_still_gives_its_labels():
    """Its two records, kept from that release; it uses every kind of step and gadget."""
    folder = Path(__file__).with_name("format_1")
    model = open_compiled(folder).model
    assert {type(step).__name__ for step in model.program.steps} == set(STEP_KINDS)
    x = model.coding.decode(np.arange(216).reshape(2, 3, 6, 6))
    assert model.scores(x).tolist() == [[14864, -7468, 10731], [65567, -33606, -34146]]
    assert model.predict(x).tolist() == Runner(model.network)(x).argmax(1).tolist()


@pytest.mark.parametrize("file", ["firmware.json", "reference.npz"])
def test_a_cut_or_newer_folder_is_refused(tmp_path, file):
    build(integer_model("tiny"), tmp_path, target="cortex-m4")
    whole = (tmp_path / file).read_bytes()
    (tmp_path / file).write_bytes(whole[: len(whole) // 2])
    with pytest.raises(InputError, match="damaged"):
        open_compiled(tmp_path)
    (tmp_path / "firmware.json").write_text('{"mantlet_format": 99}')
    with pytest.raises(InputError, match="upgrade mantlet"):
        open_compiled(tmp_path)


@pytest.mark.parametrize("unmasked", [False, True])
def test_no_file_holds_a_plain_weight(tmp_path, unmasked):
    """The unmasked build is the control: there the same search finds them."""
    model = integer_model("Tanh")
    build(model, tmp_path, target="cortex-m4", unmasked=unmasked)
    rows = model.program.convolutions[0].weights[:, 0]
    floats = next(node.op.weight for node in model.network.nodes if node.op.parameters)
    needles = [rows[:2, 0].astype("<i4").tobytes(), rows[0, :2].tobytes(), floats[0, :2].tobytes()]
    needles.append(", ".join(f"0x{w % 2**32:08x}" for w in rows[:2, 0]).encode())
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    found = {path.name for path in files for needle in needles if needle in path.read_bytes()}
    assert found == ({"firmware.elf", "model_weights.c"} if unmasked else set())


@pytest.mark.parametrize("target", ["cortex-m4", "cortex-m0"])
@pytest.mark.parametrize("separated", [True, False])
def test_the_separating_instructions_are_what_keeps_it_clean(
    tmp_path, monkeypatch, target, separated
):
    _assembly.cache_clear()
    if not separated:
        monkeypatch.setattr(transitions.Pairs, "are_safe", lambda *_: True)
    build(integer_model("branches", "chebyshev-1"), tmp_path, target=target)
    _assembly.cache_clear()
    assert mantlet.leakage(tmp_path, traces=1000).leaks is not separated
