"""Builds small Cortex-M programs, and loads them into Unicorn, the oracle."""

import subprocess
import sys

import unicorn
from unicorn import arm_const

from mantlet.side_channel.simulator.machine import BUFFERS
from mantlet.side_channel.simulator.program import Program

RAM = 0x2000_0000
REGISTERS = [getattr(arm_const, f"UC_ARM_REG_R{n}") for n in range(15)]
SCRIPT = """SECTIONS {
    . = 0x08000000; .text : { *(.text* .rodata*) }
    . = 0x20000000; .data : { *(.data* .bss*) }
    /DISCARD/ : { *(.ARM.exidx*) }
}"""


def build(folder, source, core="cortex_m4", suffix=".S", others=()):
    header = ".syntax unified; .thumb; " if suffix == ".S" else ""
    (folder / f"source{suffix}").write_text(header + source)
    (folder / "link.ld").write_text(SCRIPT)
    zig = [sys.executable, "-m", "ziglang", "cc", "-target", "thumb-freestanding-eabi", "-O2", "-g"]
    linking = ["-nostdlib", "-T", "link.ld", "-Wl,--no-gc-sections,-e,0", "-o", "firmware.elf"]
    sources = [f"source{suffix}", *others]
    subprocess.run([*zig, f"-mcpu={core}", *sources, *linking], cwd=folder, check=True)
    return Program(folder / "firmware.elf")


def oracle(program):
    core = unicorn.Uc(unicorn.UC_ARCH_ARM, unicorn.UC_MODE_THUMB | unicorn.UC_MODE_MCLASS)
    core.ctl_set_cpu_model(arm_const.UC_CPU_ARM_CORTEX_M4)
    megabytes = {(BUFFERS >> 20) - 1, BUFFERS >> 20}
    for start, content, _ in program.segments:
        megabytes |= set(range(start >> 20, ((start + len(content)) >> 20) + 1))
    for megabyte in megabytes:
        core.mem_map(megabyte << 20, 1 << 20)
    for start, content, _ in program.segments:
        core.mem_write(start, content)
    return core
