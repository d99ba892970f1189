"""Runs the C compiler, and measures what it made."""

import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from mantlet.errors import InputError

_ZIG = (sys.executable, "-m", "ziglang")
_FLAGS = ("-std=c99", "-O2", "-Wall", "-Wextra", "-fno-stack-protector", "-fstack-usage")


@dataclass(frozen=True)
class Sizes:
    """In bytes."""

    ram: int
    flash: int
    c_stack: int
    """At most, for the C functions."""


def find_compiler(command: str | None) -> tuple[str, ...]:
    """The user's GCC or Clang command; empty for the bundled one."""
    try:
        words = shlex.split(command or "")
    except ValueError as error:
        raise InputError(f"--compiler {command!r} cannot be read: {error}") from error
    if not words:
        return ()
    if not (program := shutil.which(words[0])):
        raise InputError(f"there is no compiler called {words[0]!r}")
    return (str(Path(program).absolute()), *words[1:])


def binary_name(target: str) -> str:
    return "libmodel.so" if target == "host" else "firmware.elf"


def build_binary(
    folder: Path, sources: Sequence[str], target: str, entry: str, compiler: Sequence[str]
) -> Sizes:
    output = binary_name(target)
    if target == "host":
        flags, linking = ["-fPIC"], ["-shared"]
        linker = [*compiler, *linking] if compiler else [*_ZIG, "cc", "-nostdlib", *linking]
    else:
        flags = [f"-mcpu={target}", "-mthumb", "-mfloat-abi=soft", "-ffreestanding", "-g"]
        flags.append(f"-fdebug-prefix-map={folder}=.")
        linker = [*compiler, *flags, "-nostartfiles"] if compiler else [*_ZIG, "ld.lld", "-n"]
        linker += ["-T", "link.ld", "-e", entry]
    with TemporaryDirectory() as scratch, ThreadPoolExecutor() as pool:
        objects = [f"{scratch}/{Path(source).stem}.o" for source in sources]
        command = [*(compiler or _bundled_clang(target)), *_FLAGS, *flags, "-c"]
        jobs = [
            [*command, source, "-o", made] for source, made in zip(sources, objects, strict=True)
        ]
        list(pool.map(lambda job: _run(job, folder), jobs))
        _run([*linker, *objects, "-o", output], folder)
        stack = _deepest_stack(Path(scratch, "model.su").read_text())
    return Sizes(*_section_sizes(folder / output), stack)


def _bundled_clang(target: str) -> list[str]:
    """Called directly: `zig cc` would cache the weights, and first build its own run-time."""
    import ziglang

    library = Path(ziglang.__file__).parent / "lib"
    flags = ["-nostdinc", "-ffreestanding", f"-isystem{library / 'include'}"]
    triple = [] if target == "host" else ["--target=arm-none-eabi"]
    return [*_ZIG, "clang", *triple, *flags, "-Wno-unused-command-line-argument"]


def _run(command: Sequence[str], folder: Path) -> None:
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise InputError(f"the compiler failed: {shlex.join(command)}\n{done.stderr[-2000:]}")


def _deepest_stack(usage: str) -> int:
    """Nothing recurses, and one step and one gadget run at a time; all else is counted in full."""
    frames = {"step": 0, "gadget": 0, "rest": 0}
    for line in usage.splitlines():
        function, size, _ = line.split("\t")
        kind = (
            "step" if "_step_" in function else "gadget" if re.search(r"_\d", function) else "rest"
        )
        frames[kind] = frames[kind] + int(size) if kind == "rest" else max(frames[kind], int(size))
    return sum(frames.values())


def _section_sizes(binary: Path) -> tuple[int, int]:
    from elftools.elf.constants import SH_FLAGS
    from elftools.elf.elffile import ELFFile

    with binary.open("rb") as file:
        loaded = [s for s in ELFFile(file).iter_sections() if s["sh_flags"] & SH_FLAGS.SHF_ALLOC]
    ram = sum(s["sh_size"] for s in loaded if s["sh_flags"] & SH_FLAGS.SHF_WRITE)
    return ram, sum(s["sh_size"] for s in loaded if s["sh_type"] != "SHT_NOBITS")
