"""Short versions of the recorded runs, on what the compiler really emits."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import unicorn

import mantlet
from mantlet.cli import run
from mantlet.masking import build, open_compiled
from mantlet.masking.specimens import SPECIMENS, specimen
from mantlet.side_channel.assessment import assess
from mantlet.side_channel.subject import Device, Secrets, Subject, subject_of
from tests.side_channel import arm

CORES = ["cortex-m4", "cortex-m0"]
PAPER_SCHEME = Path(__file__).parents[2] / "benchmarks" / "paper_scheme.c"


@pytest.mark.parametrize("core", CORES)
@pytest.mark.parametrize("gadget", SPECIMENS)
def test_each_gadget_is_clean(tmp_path, gadget, core):
    build(specimen(gadget), tmp_path, target=core)
    assert mantlet.leakage(tmp_path, 50_000).leaks is False


@pytest.mark.parametrize("core", CORES)
@pytest.mark.parametrize("unmasked", [False, True])
def test_an_inference_agrees_with_unicorn_after_every_instruction(firmware, core, unmasked):
    rng, compiled = np.random.default_rng(0), open_compiled(firmware(core, unmasked=unmasked))
    device = Device(subject_of(compiled), rng)
    machine, oracle, lane = device.machine(32), arm.oracle(device.subject.program), 17
    device.switch_on(machine, device.usual, rng)
    inputs = device.start(machine, Secrets(None, device.shipped), rng)
    regions = [(a, b, row) for a, b, row, _ in device.memory.regions.tolist() if row >= 0]

    def ours(start, end, row):
        return machine.rows[row : row + (end - start) // 4, lane].tobytes()

    for region in regions:
        oracle.mem_write(region[0], ours(*region))
    oracle.reg_write_batch(list(zip(arm.REGISTERS, machine.rows[:15, lane].tolist(), strict=True)))

    def compare(_, address, *__):
        for _ in range(4):  # Unicorn passes silently over what an IT block leaves out
            if machine.pc != address:
                machine.record(1)
        theirs = list(oracle.reg_read_batch(arm.REGISTERS))
        assert (machine.pc, machine.rows[:15, lane].tolist()) == (address, theirs)
        machine.record(1)

    oracle.hook_add(unicorn.UC_HOOK_CODE, compare)
    oracle.emu_start(machine.pc | 1, int(machine.rows[14, 0]) & ~1)
    assert machine.returned
    assert all(ours(a, b, row) == oracle.mem_read(a, b - a) for a, b, row in regions)
    assert device.labels(machine).tolist() == compiled.model.program.run(inputs.T)[:, 0].tolist()


def command(capsys, tmp_path, *arguments):
    status = run([*map(str, arguments), "--json", str(tmp_path / "result.json")])
    return status, json.loads((tmp_path / "result.json").read_text()), capsys.readouterr().out


@pytest.mark.parametrize("core", CORES)
def test_a_convolutional_network_is_clean(firmware, core, capsys, tmp_path):
    status, result, text = command(capsys, tmp_path, "leakage", firmware(core, name="net"))
    assert (status, result["leaks"], result["traces"], result["coverage"]) == (0, False, 10_000, 1)
    assert result["max_abs_t"] < result["threshold"] < result["controls"]["inputs"]["max_abs_t"]
    assert f"{result['instructions']:,} {core} instructions" in text


def test_a_build_by_gcc_is_clean(firmware, tool):
    assert mantlet.leakage(firmware(compiler=tool("arm-none-eabi-gcc")), 4_000).leaks is False


def test_an_unmasked_build_leaks_and_is_placed(firmware, capsys, tmp_path):
    folder = firmware("cortex-m4", unmasked=True)
    status, result, text = command(capsys, tmp_path, "leakage", folder, "--traces", 1_000)
    assert (status, result["leaks"]) == (1, True)
    assert all(t > 20 for test in result["tests"].values() for t in test["channels"].values())
    leak = next(place for place in result["tests"]["inputs"]["places"] if place["gadget"])
    file, line = leak["source"].split(":")
    source = (folder / file).read_text().splitlines()[int(line) - 1]
    assert source.split()[0][:3] == leak["instruction"][:3]
    assert leak["layer"] in open_compiled(folder).firmware.symbols.layers.values()
    assert "Where the weights leak" in text


@pytest.mark.parametrize(
    ("option", "test"), [({"public_input": True}, "inputs"), ({"weights": "flash"}, "weights")]
)
def test_what_the_user_waived_leaks_alone(firmware, option, test):
    result = mantlet.leakage(firmware(**option), 4_000)
    assert (result.leaks, result.waived) == (False, (test,))
    assert [name for name, outcome in result.tests.items() if outcome.leaks] == [test]


def test_second_order_finds_the_two_shares(tmp_path):
    build(specimen("relu"), tmp_path, target="cortex-m4")
    result = mantlet.leakage(tmp_path, 10_000, order=2)
    assert [outcome.leaks for outcome in result.tests.values()] == [True, True]


def test_an_inconclusive_test_fails_the_command(firmware, capsys, tmp_path):
    status, result, text = command(capsys, tmp_path, "leakage", firmware(), "--traces", 16)
    assert (status, result["leaks"], text.startswith("Inconclusive")) == (1, None, True)


def test_a_host_folder_is_bad_input(firmware, capsys):
    assert run(["leakage", str(firmware("host"))]) == 2
    assert "--target cortex-m4" in capsys.readouterr().err


@pytest.mark.parametrize("core", ["cortex_m4", "cortex_m0"])
def test_the_papers_comparison_is_found_and_placed(tmp_path, core):
    source = f"""
        #define INPUTS 2
        #define HIDDEN 2
        #define CLASSES 2
        #include "{PAPER_SCHEME}"
        void compare_init(void) {{}}
        void compare_predict_shared(const uint32_t *a, const uint32_t *b, pair *answer)
        {{
            *answer = paper_compare((pair){{*a, *b}}, share(128));
        }}"""
    program = arm.build(tmp_path, source, core, ".c")
    subject = Subject(program, "compare", 1, 256, (), None, False, "paper_key", None)
    places = assess(subject, 4_000).tests["inputs"].places
    lines = PAPER_SCHEME.read_text().splitlines()
    blamed = {lines[int(leak.source.split(":")[1]) - 1] for leak in places if leak.source}
    assert {leak.function for leak in places} <= {"paper_compare", "compare_predict_shared"}
    assert any("masked ^ mask" in line for line in blamed)


@pytest.mark.parametrize("core", CORES)
def test_the_attack_recovers_unmasked_weights(firmware, core, capsys, tmp_path):
    status, result, _ = command(capsys, tmp_path, "cpa", firmware(core, unmasked=True))
    assert (status, result["recovered"], result["layer"]) == (1, 8, "conv")
    assert result["guesses"] == result["weights"]


def test_the_attack_fails_on_masked_weights(firmware):
    result = mantlet.cpa(firmware(), 10_000)
    assert (result.recovered, result.correlation < 0.1) == (0, True)


def test_leakage_does_not_import_torch(firmware):
    code = "import sys; from mantlet.cli import run; run(sys.argv[1:]); print(*sys.modules)"
    command = [sys.executable, "-c", code, "leakage", firmware(), "--traces=256"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "flagged, as it must be" in printed
    assert "torch" not in printed.split()
