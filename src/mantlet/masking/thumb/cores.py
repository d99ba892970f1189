"""The instructions of the Cortex-M4 (Thumb-2) and the Cortex-M0 (Thumb-1)."""

import contextlib
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import pairwise

from mantlet.masking.thumb.emitter import ANCHOR, Assembly, Emitter, Operation, OutOfRegistersError
from mantlet.masking.thumb.routines import Routine
from mantlet.masking.thumb.transitions import PUBLIC, Cell, Instruction
from mantlet.masking.words import COMMUTATIVE, SHIFTS, Word

_MNEMONICS = {"xor": "eor", "not": "mvn", "shl": "lsl", "shr": "lsr", "sar": "asr"}


def _mnemonic(op: str) -> str:
    return _MNEMONICS.get(op, op)


def _is_small_add(word: Word) -> bool:
    return word.op == "add" and word.args[1].op == "constant" and word.args[1].number < 256


def _push(registers: Sequence[str]) -> Instruction:
    stores = [(Cell("[sp]"), PUBLIC)] * len(registers)
    return Instruction(f"push {{{', '.join(registers)}}}", stores=stores)


def _pop(registers: Sequence[str]) -> Instruction:
    loads = [(register, PUBLIC) for register in registers]
    return Instruction(f"pop {{{', '.join(registers)}}}", loads=loads)


class CortexM4(Emitter):
    """No instruction but the loop's comparison sets the flags."""

    registers = (*(f"r{n}" for n in range(13)), "lr")

    def select(self, words: list[Word]) -> list[Operation]:
        readers = Counter(arg for word in words for arg in word.args)
        blocks = self.routine.blocks
        operations = [
            Operation(o.word, (o.sources[0], *(store.args[1] for store in blocks[o.word])))
            if o.word.op == "store"
            else self._folded(o, readers)
            for o in super().select(words)
            if o.word.op != "store" or o.word is blocks[o.word][0]  # the first stands for all
        ]
        # A shift or product is computed apart only for a reader that cannot fold it, and just then.
        waiting = {o.word: o for o in operations if o.word.op in SHIFTS}
        products = {operation.folded for operation in operations} - set(waiting)
        ordered = []

        def place(operation: Operation) -> None:
            for source in operation.sources:
                if source in waiting:
                    place(waiting.pop(source))
            ordered.append(operation)

        for operation in operations:
            if operation.word.op not in SHIFTS and operation.word not in products:
                place(operation)
        return ordered

    @staticmethod
    def _folded(operation: Operation, readers: Counter[Word]) -> Operation:
        word = operation.word
        if _is_small_add(word):
            return Operation(word, word.args[:1])
        if word.op in ("add", "sub", "and", "xor"):
            for a, b in (word.args, word.args[::-1])[: 1 + (word.op in COMMUTATIVE)]:
                is_product = word.op == "add" and b.op == "mul" and readers[b] == 1
                if b.op in SHIFTS or is_product:
                    return Operation(word, (a, *b.args), b)
        return operation

    def compute(self, operation: Operation) -> None:
        word, sources, folded = operation.word, operation.sources, operation.folded
        # A product's factors first: that order keeps the two shares of an input apart on the bus.
        ordered = [*sources[1:], sources[0]] if len(sources) == 3 else sources
        operands = [self.fetch(source) for source in ordered]
        target = self.in_place(word, sources) or self.allocate(word)
        name = "mla" if len(sources) == 3 else _mnemonic(word.op)
        if folded and folded.op in SHIFTS:
            operands.append(f"{_mnemonic(folded.op)} #{folded.number}")
        elif word.op in SHIFTS or _is_small_add(word):
            operands.append(f"#{word.number or word.args[1].number}")
        seen = [*sources, folded] if folded and folded.op in SHIFTS else sources
        text = f"{name} {target}, {', '.join(operands)}"
        self.issue(Instruction(text, seen, len(sources) > 1, (target, word)))

    def build_constant(self, register: str, value: int) -> None:
        self.issue(Instruction(f"movw {register}, #{value & 0xFFFF}", result=(register, PUBLIC)))
        if value >> 16:
            self.issue(Instruction(f"movt {register}, #{value >> 16}", result=(register, PUBLIC)))

    def load(self, word: Word) -> None:
        totals = [before for before, _ in self.routine.totals]
        block = [w for w in self.routine.blocks.get(word, ()) if w in totals or w in self.uses]
        block = sorted({word, *(w for w in block if w not in self.held)}, key=lambda w: w.number)
        if not self._goes_together(block, block):
            super().load(word)
            return
        busy = self.busy | {self.fetch(word.args[0])}
        registers = sorted(map(self.allocate, block), key=self.registers.index)
        self.held.update(zip(block, registers, strict=True))
        self._transfer(block, registers, block)
        self.busy = busy

    def store(self, word: Word) -> None:
        block = sorted(self.routine.blocks[word], key=lambda w: w.number)
        values = [store.args[1] for store in block]
        if self._goes_together(block, values):
            self.fetch(word.args[0])
            self._transfer(block, [self.fetch(value) for value in values], values)
        else:
            for store in block:
                super().store(store)

    def _goes_together(self, block: list[Word], values: list[Word]) -> bool:
        adjacent = all(b.number == a.number + 1 for a, b in pairwise(block))
        return adjacent and self.wires.may_follow(values)

    def _transfer(self, block: list[Word], registers: list[str], values: list[Word]) -> None:
        """All at once if the pointer can move along with it, or else in pairs."""
        pointer, kind = block[0].args[0], block[0].op
        ascending = registers == sorted(set(registers), key=self.registers.index)
        moves = ascending and self.advanced.get(pointer) == block[0].number
        size = len(block) if moves else 2
        for first in range(0, len(block), size):
            part = slice(first, first + size)
            name, listed = {"load": "ld", "store": "st"}[kind], ", ".join(registers[part])
            if not moves:
                text = (
                    f"{name}r{'d' * (len(block[part]) - 1)} {listed}, {self.address(block[first])}"
                )
            elif size == 1:
                text = f"{name}r {listed}, [{self.held[pointer]}], #4"
            else:
                text = f"{name}m {self.held[pointer]}!, {{{listed}}}"
            if kind == "load":
                self.issue(Instruction(text, loads=list(zip(registers, values, strict=True))[part]))
            else:
                cells = [Cell(self.address(store), store) for store in block]
                self.issue(Instruction(text, stores=list(zip(cells, values, strict=True))[part]))
        if moves:
            self.advanced[pointer] += size

    def blank(self, register: str) -> Instruction:
        text = f"orr {register}, {ANCHOR}, {ANCHOR}"
        return Instruction(text, fills_buses=True, result=(register, PUBLIC))

    def can_test_early(self) -> bool:
        first = self.routine.streams[0]
        return not self.tested and self.advanced.get(first.pointer) == first.stride > 0

    def add_bytes(self, register: str, amount: int) -> None:
        for part in (amount & 0xFFF, amount & 0xFF000, amount & ~0xFFFFF):
            if part:
                self.issue(Instruction(f"add {register}, #{part}", result=(register, PUBLIC)))

    def close_loop(self, body: list[str]) -> list[str]:
        return ["1:", *body, "bne 1b"]

    def save_and_restore(self, used: set[str]) -> tuple[list[Instruction], list[Instruction]]:
        saved = [register for register in self.registers[4:12] if register in used]
        return [_push([*saved, "lr"])], [_pop([*saved, "pc"])]


class CortexM0(Emitter):
    """Most instructions reach r0-r7 only, and overwrite their first operand."""

    registers = tuple(f"r{n}" for n in range(8))
    _HIGH = ("r8", "r9", "r10", "r11")
    _BRANCH_REACH = (120, 1000)
    """In instructions: of a conditional branch, and of a plain one."""

    def select(self, words: list[Word]) -> list[Operation]:
        operations = []
        for operation in super().select(words):
            word = operation.word
            if word.op == "ror":
                operation = Operation(word, (*word.args, word.circuit.constant(word.number)))
            operations.append(Operation(word, word.args[:1]) if _is_small_add(word) else operation)
        return operations

    def compute(self, operation: Operation) -> None:
        word, sources = operation.word, operation.sources
        name, registers = _mnemonic(word.op) + "s", [self.fetch(source) for source in sources]
        if registers[0] in self._HIGH:
            target, operands = self.in_place(word, sources[:1]) or "", registers[1:]
            name = "add"
        elif word.op in ("and", "xor", "mul", "ror") or _is_small_add(word):
            target = self.in_place(word, sources[: 1 + (word.op in COMMUTATIVE)]) or ""
            other = registers[0] if target == registers[-1] else registers[-1]
            if not target:
                target = self.allocate(word)
                self._move(target, registers[0], sources[0])
            operands = [f"#{word.args[1].number}" if _is_small_add(word) else other]
        else:
            target = self.in_place(word, sources) or self.allocate(word)
            operands = registers + [f"#{word.number}"] * (word.op in SHIFTS)
        text = f"{name} {target}, {', '.join(operands)}"
        self.issue(Instruction(text, sources, len(sources) > 1, (target, word)))

    def _move(self, target: str, source: str, word: Word) -> None:
        self.issue(Instruction(f"mov {target}, {source}", [word], result=(target, word)))

    def build_constant(self, register: str, value: int) -> None:
        """Byte by byte: a literal pool would be out of reach in the long routines."""
        first, *rest = value.to_bytes(4, "big").lstrip(b"\0") or b"\0"
        lines = [f"movs {register}, #{first}"]
        for byte in rest:
            lines += [f"lsls {register}, {register}, #8"] + [f"adds {register}, #{byte}"] * (
                byte > 0
            )
        for line in lines:
            self.issue(Instruction(line, result=(register, PUBLIC)))

    def keep(self, word: Word, is_total: bool) -> None:
        high = next(r for r in self._HIGH if r not in self.reserved) if is_total else "r12"
        self._move(high, self.fetch(word), word)
        self.held[word] = high
        self.reserved.add(high)

    def store_one(self, cell: Cell, word: Word) -> None:
        if (high := self.held.get(word, "")) in self._HIGH:
            self._move(self.allocate(word), high, word)
        super().store_one(cell, word)

    def blank(self, register: str) -> Instruction:
        text = (
            f"orrs {ANCHOR}, {ANCHOR}"
            if register == ANCHOR
            else f"adds {register}, {ANCHOR}, {ANCHOR}"
        )
        return Instruction(text, fills_buses=True, result=(register, PUBLIC))

    def add_bytes(self, register: str, amount: int) -> None:
        constant = self.routine.circuit.constant(amount)
        operand = f"#{amount}" if amount < 256 else self.fetch(constant)
        self.issue(Instruction(f"adds {register}, {operand}", result=(register, PUBLIC)))

    def close_loop(self, body: list[str]) -> list[str]:
        near, far = self._BRANCH_REACH
        if len(body) <= near:
            return ["1:", *body, "bne 1b"]
        lines, label = ["1:", *body[:far]], 1
        for first in range(far, len(body), far):  # stepping stones for the way back
            lines += ["b 9f", f"{label + 1}:", f"b {label}b", "9:", *body[first : first + far]]
            label += 1
        return [*lines, "beq 9f", f"b {label}b", "9:"]

    def save_and_restore(self, used: set[str]) -> tuple[list[Instruction], list[Instruction]]:
        low = self.registers[4:]
        push, pop = _push([*low, "lr"]), _pop([*low, "pc"])
        pairs = [(r, high) for r, high in zip(low, self._HIGH, strict=True) if high in used]
        if not pairs:
            return [push], [pop]
        save = [Instruction(f"mov {r}, {high}") for r, high in pairs]
        restore = [Instruction(f"mov {high}, {r}") for r, high in pairs]
        carriers = [register for register, _ in pairs]
        return [push, *save, _push(carriers)], [_pop(carriers), *restore, pop]


CORES: dict[str, type[Emitter]] = {"cortex-m4": CortexM4, "cortex-m0": CortexM0}


def assemble(make: Callable[[], Routine], target: str) -> Assembly:
    """The shorter of the routine with its pointers in registers and with them in memory."""
    routine, results = make(), []
    for pinned in [True] * bool(routine.streams) + [False] * (not routine.totals):
        with contextlib.suppress(OutOfRegistersError):
            results.append(CORES[target](make(), pinned).assemble())
    return min(results, key=lambda a: (a.each_pass + a.call * (not routine.loops)).instructions)
