"""The whole `mantlet leakage` command beside Unicorn with a Python hook, on a 784-128-10 network.

mantlet is timed from the start of its process, with numba's cache empty. Only the instructions
that its two tests record count: not the controls, and not the inferences that it runs unrecorded.
"""

import json
import tempfile
import time
from pathlib import Path

import unicorn
from elftools.elf.elffile import ELFFile
from support import command_line, run, sized
from unicorn import arm_const

import mantlet
from mantlet.data import demo_digits

SCRATCH = 0x6000_0000
RETURN = SCRATCH + 16
MEGABYTE = 1 << 20


def unicorn_rate(elf_path, reads_a_register):
    """Instructions a second over one inference."""
    core = unicorn.Uc(unicorn.UC_ARCH_ARM, unicorn.UC_MODE_THUMB | unicorn.UC_MODE_MCLASS)
    with elf_path.open("rb") as file:
        elf = ELFFile(file)
        for part in elf.iter_segments("PT_LOAD"):
            core.mem_map(part["p_vaddr"], -(-part["p_memsz"] // MEGABYTE) * MEGABYTE)
            core.mem_write(part["p_vaddr"], part.data())
        symbols = {s.name: s["st_value"] for s in elf.get_section_by_name(".symtab").iter_symbols()}
    core.mem_map(SCRATCH, MEGABYTE)

    def call(function):
        for n in range(3):
            core.reg_write(arm_const.UC_ARM_REG_R0 + n, SCRATCH + 0x1_0000 * (n + 1))
        core.reg_write(arm_const.UC_ARM_REG_SP, SCRATCH + MEGABYTE)
        core.reg_write(arm_const.UC_ARM_REG_LR, RETURN + 1)
        core.emu_start(symbols[function], RETURN)

    def note_address(core, address, size, trace):
        trace.append(address)

    def note_weight(core, address, size, trace):
        trace.append(core.reg_read(arm_const.UC_ARM_REG_R3).bit_count())

    call("model_init")
    trace = []
    core.hook_add(unicorn.UC_HOOK_CODE, note_weight if reads_a_register else note_address, trace)
    core.ctl_flush_tb()  # code that was translated before the hook would run without it
    started = time.perf_counter()
    call("model_predict_shared")
    return len(trace) / (time.perf_counter() - started)


def main():
    with tempfile.TemporaryDirectory() as scratch:
        model, folder, result = (
            Path(scratch, n) for n in ("model.onnx", "firmware", "result.json")
        )
        design = {"widths": [sized(128, 16)], "activation": "sigmoid", "defence": "none"}
        mantlet.train(demo_digits(), out=model, epochs=5, **design)
        mantlet.compile(model, demo_digits(), folder, target="cortex-m4", max_loss=1)

        command = command_line("leakage", folder, json=result, **sized({}, {"traces": 64}))
        (seconds, _, peak), _ = run(command, **sized({"NUMBA_CACHE_DIR": scratch}, {}))
        found = json.loads(result.read_text())
        ours = 2 * found["traces"] * found["instructions"] * found["coverage"] / seconds
        print(f"mantlet: {ours / 1e6:,.0f} M instructions/s, {seconds:.1f} s, {peak:,.0f} MB")
        for hook, reads in ("notes the address", False), ("reads one register", True):
            rate = unicorn_rate(folder / "firmware.elf", reads)
            print(f"Unicorn, a hook that {hook}: {rate / 1e6:.2f} M/s; ratio {ours / rate:,.0f}")


if __name__ == "__main__":
    main()
