"""A firmware's ELF file: its memory, symbols and source lines, and its code as it is decoded."""

import bisect
import io
import threading
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import capstone
import numpy as np
from elftools.common.exceptions import ELFError
from elftools.elf.constants import P_FLAGS
from elftools.elf.elffile import ELFFile
from elftools.elf.sections import SymbolTableSection

from mantlet.errors import InputError
from mantlet.progress import log
from mantlet.side_channel.simulator import thumb
from mantlet.side_channel.simulator.micro import Micro, without_leakage

_LONGEST_IT_BLOCK = 18  # bytes
_LARGEST_SEGMENT = 100_000_000


class Span(NamedTuple):
    start: int
    end: int


class Segment(NamedTuple):
    start: int
    content: bytes
    writable: bool


class Program:
    """`spans[recording]` and `micros` are the kernel's tables of the code decoded so far."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._read(path.read_bytes())
        except (OSError, ELFError) as error:
            raise InputError(f"cannot read {path}: {error}") from error
        self.spans = np.zeros((2, len(self._code) // 2, 3), np.int32)
        self.micros = np.zeros((1 << 12, len(Micro._fields)), np.int32)
        self.texts: dict[int, str] = {}
        self._used = 0
        self._lock = threading.Lock()

    def _read(self, content: bytes) -> None:
        self._elf = elf = ELFFile(io.BytesIO(content))
        if elf["e_machine"] != "EM_ARM":
            raise ELFError("it is not for an Arm processor")
        self.segments, code = [], []
        for part in elf.iter_segments("PT_LOAD"):
            if max(part["p_memsz"], part["p_filesz"]) > _LARGEST_SEGMENT:
                raise ELFError(f"it has a segment of over {_LARGEST_SEGMENT // 10**6} MB")
            data = part.data()
            if len(data) < part["p_filesz"]:
                raise ELFError("it is cut short")
            writable = bool(part["p_flags"] & P_FLAGS.PF_W)
            segment = Segment(part["p_vaddr"], data.ljust(part["p_memsz"], b"\0"), writable)
            self.segments.append(segment)
            if part["p_flags"] & P_FLAGS.PF_X:
                code.append(segment)
        table = elf.get_section_by_name(".symtab")
        if len(code) != 1 or not isinstance(table, SymbolTableSection):
            raise ELFError("it needs a symbol table and one code segment")
        self.code_start, self._code = code[0].start, code[0].content
        self._symbols: dict[str, Span] = {}
        functions = []
        for symbol in table.iter_symbols():
            is_function = symbol["st_info"]["type"] == "STT_FUNC"
            start = symbol["st_value"] & ~int(is_function)  # Thumb code has odd addresses
            self._symbols[symbol.name] = Span(start, start + symbol["st_size"])
            if is_function:
                functions.append((start, symbol.name))
        self._functions = sorted(functions)

    def symbol(self, name: str) -> Span:
        if name not in self._symbols:
            raise InputError(f"{self.path} has no symbol {name}; compile the model again")
        return self._symbols[name]

    def copies(self, function: str) -> list[Span]:
        """A function's code. GCC renames what it specialises: `f.isra.0`, `f.constprop.1`."""
        named = [span for name, span in self._symbols.items() if name.split(".")[0] == function]
        return named or [self.symbol(function)]

    def function_at(self, address: int) -> str:
        place = bisect.bisect_right(self._functions, address, key=lambda function: function[0])
        return self._functions[place - 1][1] if place else ""

    def source_at(self, address: int) -> str | None:
        """`file:line`, if the debugging information has it."""
        place = bisect.bisect_right(self._lines, address, key=lambda line: line[0])
        return self._lines[place - 1][1] if place else None

    @cached_property
    def _lines(self) -> list[tuple[int, str | None]]:
        if not self._elf.has_dwarf_info():
            return []
        lines: list[tuple[int, str | None]] = []
        try:
            dwarf = self._elf.get_dwarf_info()
            for unit in filter(None, map(dwarf.line_program_for_CU, dwarf.iter_CUs())):
                first_file = 0 if unit["version"] >= 5 else 1
                names = [Path(file.name.decode()).name for file in unit["file_entry"]]
                for row in filter(None, (entry.state for entry in unit.get_entries())):
                    known = row.line and not row.end_sequence
                    place = f"{names[row.file - first_file]}:{row.line}" if known else None
                    lines.append((row.address, place))
        except Exception:  # pyelftools meets damage with many kinds of error; the leaks stand
            log.warning("The source lines in %s cannot be read.", self.path)
        return sorted(lines, key=lambda line: (line[0], line[1] is not None))

    def decode(self, address: int) -> None:
        """Translates the instruction at `address` and, if it is an IT, the block that it opens.

        Only what is about to run is decoded, since data lies among the code.
        """
        reader = capstone.Cs(capstone.CS_ARCH_ARM, capstone.CS_MODE_THUMB | capstone.CS_MODE_MCLASS)
        raw = self._code[address - self.code_start :][:_LONGEST_IT_BLOCK]
        found = list(reader.disasm_lite(raw, address)) or [(address, 2, ".inst", raw[:4].hex())]
        length = len(found[0][2]) if found[0][2].startswith("it") else 1
        with self._lock:
            for at, size, mnemonic, operands in found[:length]:
                self.texts[at] = f"{mnemonic} {operands}".strip()
                try:
                    micros = thumb.translate(at, size, mnemonic, operands, at != address)
                except thumb.UnknownInstruction:
                    raise InputError(
                        f"{self.path}: the simulator does not know the instruction "
                        f"`{self.texts[at]}` at {at:#x} in {self.function_at(at)}"
                    ) from None
                for spans, version in zip(
                    self.spans, (without_leakage(micros), micros), strict=True
                ):
                    spans[(at - self.code_start) // 2] = (*self._append(version), size)

    def _append(self, micros: list[Micro]) -> tuple[int, int]:
        first, self._used = self._used, self._used + len(micros)
        if self._used > len(self.micros):
            self.micros = np.concatenate([self.micros, np.zeros_like(self.micros)])
        if micros:
            self.micros[first : self._used] = micros
        return first, self._used
