"""Allocates registers for a routine and writes its assembly, keeping shares apart as it goes."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from mantlet.masking.thumb.routines import Routine, Slot
from mantlet.masking.thumb.transitions import (
    BUSES,
    PUBLIC,
    UNKNOWN,
    Cell,
    Instruction,
    Pairs,
    Wires,
)
from mantlet.masking.words import Role, Word

ANCHOR = "r0"
"""Holds a public word throughout: the argument, or the first stream's pointer."""
_SCRATCH = "[sp, #0]"
"""A stack cell that always holds a public word: at first, the routine's argument."""


class OutOfRegistersError(Exception):
    pass


@dataclass(frozen=True)
class Operation:
    """What one instruction computes: a word, perhaps with a shift or a product folded in."""

    word: Word
    sources: tuple[Word, ...]
    folded: Word | None = None


@dataclass(frozen=True)
class Cost:
    instructions: float = 0
    cycles: float = 0

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(self.instructions + other.instructions, self.cycles + other.cycles)

    def __mul__(self, times: float) -> "Cost":
        return Cost(self.instructions * times, self.cycles * times)

    @classmethod
    def of(cls, instructions: Sequence[Instruction]) -> "Cost":
        return cls(len(instructions), sum(instruction.cycles for instruction in instructions))


@dataclass(frozen=True)
class Assembly:
    gadget: str
    randoms: int
    """Random words that a pass takes."""
    lines: list[str]
    call: Cost
    each_pass: Cost
    stack: int
    """Bytes."""


class Emitter:
    """With `pinned`, stream pointers keep a register each; otherwise they stay in the argument."""

    registers: tuple[str, ...]

    def __init__(self, routine: Routine, pinned: bool) -> None:
        self.routine, self.pinned = routine, pinned
        circuit = routine.circuit
        self.end = circuit.record("load", routine.argument, number=Slot.END)
        results = [*routine.stores, *(after for _, after in routine.totals)]
        self.operations = self.select(circuit.needed_for([*results, *self._loop_control()]))
        self.wires = Wires(Pairs(circuit.words))
        self.guarded = any(word.role is Role.SHARE for word in circuit.words)
        self.code: list[Instruction] = []
        self.held: dict[Word, str] = {routine.argument: "r0"}
        self.reserved: set[str] = set()
        self.busy: set[str] = set()
        """The registers of the instruction being built."""
        self.spilled: dict[Word, int] = {routine.argument: 0}
        self.frame_words = 1
        self.advanced: dict[Word, int] = {}
        """For each pinned pointer, the words that it has moved in this pass."""
        self.tested = False
        self.now = 0
        self.uses: dict[Word, list[int]] = defaultdict(list)
        for time, operation in enumerate(self.operations):
            for word in operation.sources:
                self._note_use(word, time)

    # What differs between the cores.

    def select(self, words: list[Word]) -> list[Operation]:
        """Inputs, loads and constants are left out: they are fetched when they are needed."""
        return [Operation(w, w.args) for w in words if w.op not in ("input", "load", "constant")]

    def compute(self, operation: Operation) -> None:
        raise NotImplementedError

    def build_constant(self, register: str, value: int) -> None:
        raise NotImplementedError

    def load(self, word: Word) -> None:
        self.load_one(self.address(word), word)

    def store(self, word: Word) -> None:
        self.store_one(Cell(self.address(word), word), word.args[1])

    def keep(self, word: Word, is_total: bool) -> None:
        """Gives a total, or the end pointer, a register for the whole loop."""
        self.reserved.add(self.fetch(word))

    def blank(self, register: str) -> Instruction:
        """Writes a public word to the register, and drives every ALU bus with one."""
        raise NotImplementedError

    def add_bytes(self, register: str, amount: int) -> None:
        raise NotImplementedError

    def close_loop(self, body: list[str]) -> list[str]:
        raise NotImplementedError

    def save_and_restore(self, used: set[str]) -> tuple[list[Instruction], list[Instruction]]:
        raise NotImplementedError

    # The routine.

    def assemble(self) -> Assembly:
        entry = self._section(self._enter)
        body = self._section(self._pass)
        leave = self._section(self._leave)
        written = {target for instruction in entry + body + leave for target in instruction.targets}
        save, restore = self.save_and_restore(written)
        frame = 4 * self.frame_words
        entry = [*save, Instruction(f"sub sp, #{frame}"), *entry]
        leave = [*leave, Instruction(f"add sp, #{frame}"), *restore]
        loop, each_pass = [instruction.text for instruction in body], Cost.of(body)
        if self.routine.loops:
            loop, each_pass = self.close_loop(loop), each_pass + Cost(1, 3)
        lines = [i.text for i in entry] + loop + [i.text for i in leave]
        stack = frame + 4 * sum(len(instruction.stores) for instruction in save)
        call = Cost.of(entry + leave)
        return Assembly(self.routine.gadget, self.routine.randoms, lines, call, each_pass, stack)

    def _section(self, write: Callable[[], None]) -> list[Instruction]:
        self.code = []
        write()
        return self.code

    def _loop_control(self) -> list[Word]:
        routine = self.routine
        if self.pinned or not routine.loops:
            return []
        for stream in reversed(routine.streams):
            moved = stream.pointer + 4 * stream.stride
            routine.store(routine.argument, [stream.slot], [moved])
        return [*routine.stores, routine.circuit.record("compare", moved, self.end)]

    def _note_use(self, word: Word, time: int) -> None:
        if word.op == "load" and word not in self.uses:
            self._note_use(word.args[0], time)
        self.uses[word].append(time)

    def _enter(self) -> None:
        routine = self.routine
        self.issue(Instruction(f"str r0, {_SCRATCH}", stores=[(Cell(_SCRATCH), PUBLIC)]))
        if self.guarded or self.pinned:
            self.reserved.add("r0")
        if self.pinned:
            for before, _ in routine.totals:
                self.keep(before, is_total=True)
                self.busy.clear()
            if routine.loops:
                self.keep(self.end, is_total=False)
            *others, last = reversed(routine.streams)
            for stream in others:
                self.reserved.add(self.fetch(stream.pointer))
            self.issue(Instruction(f"ldr r0, [r0, #{4 * last.slot}]", loads=[("r0", PUBLIC)]))
            del self.held[routine.argument]
            self.held[last.pointer] = "r0"
            self.advanced = {stream.pointer: 0 for stream in routine.streams}
        if routine.loops:
            self.held = {word: at for word, at in self.held.items() if at in self.reserved}
        # Otherwise an earlier pass left only words of other elements, shared independently.
        if routine.may_alias and self.guarded:
            places = [*BUSES, *(r for r in self.registers if r not in self.reserved)]
            self.wires.operands, self.wires.last = [UNKNOWN], dict.fromkeys(places, UNKNOWN)

    def _pass(self) -> None:
        for operation in self.operations:
            self.busy.clear()
            if operation.word.op == "store":
                self.store(operation.word)
            elif operation.word.op == "compare":
                self._compare(*map(self.fetch, operation.sources))
            else:
                self.compute(operation)
            self.now += 1
        self.busy.clear()
        if self.pinned and self.routine.loops:
            for stream in self.routine.streams:
                if remaining := stream.stride - self.advanced[stream.pointer]:
                    self.add_bytes(self.held[stream.pointer], 4 * remaining)
            if not self.tested:
                self._compare(ANCHOR, self.held[self.end])

    def _compare(self, a: str, b: str) -> None:
        self.issue(Instruction(f"cmp {a}, {b}", fills_buses=True))
        self.tested = True

    def _leave(self) -> None:
        """Leaves nothing but public words behind, so that the caller needs no care."""
        for before, after in self.routine.totals:
            self.busy.clear()
            self.uses[before.args[0]].append(self.now)
            self.store_one(Cell(self.address(before), before), after)
        secret = self.wires.pairs.sources
        if not any(map(secret, self.routine.circuit.words)):
            return
        if "r0" not in self.reserved:
            self.issue(Instruction(f"ldr r0, {_SCRATCH}", loads=[("r0", PUBLIC)]))
        for slot in range(1, self.frame_words):
            self._store_public(Cell(f"[sp, #{4 * slot}]"))
        if secret(self.wires.last.get("store", PUBLIC)):
            self._store_public(Cell(_SCRATCH))
        exposed = [
            r for r in ("r1", "r2", "r3", "r12", "lr") if secret(self.wires.last.get(r, PUBLIC))
        ]
        for register in exposed or [ANCHOR]:
            self.issue(self.blank(register))

    # Keeping shares apart.

    def issue(self, instruction: Instruction) -> None:
        """Every instruction passes here, after whatever it takes to make it safe."""
        for _ in range(12):
            clashes = self.wires.clashes(instruction) if self.guarded else []
            if not clashes:
                self.wires.update(instruction)
                self.code.append(instruction)
                return
            self._separate(instruction, clashes)
        raise AssertionError(f"cannot make `{instruction.text}` safe on {clashes}")

    def _separate(self, instruction: Instruction, clashes: list[Hashable]) -> None:
        cells = [cell for cell, _ in instruction.stores if cell in clashes]
        overwritten = [register for register in instruction.targets if register in clashes]
        if cells:
            self._store_public(cells[0])
        elif {"memory", "load", "store"}.isdisjoint(clashes):
            if clashes == ["operands"] and self.can_test_early():
                self._compare(ANCHOR, self.held[self.end])
            else:
                self.issue(self.blank(overwritten[0] if overwritten else ANCHOR))
        elif instruction.stores:
            self._store_public(Cell(_SCRATCH))
        else:
            register = (overwritten or instruction.targets)[0]
            self.issue(Instruction(f"ldr {register}, {_SCRATCH}", loads=[(register, PUBLIC)]))

    def can_test_early(self) -> bool:
        """Whether the loop's comparison may go here, where it doubles as a separator."""
        return False

    def _store_public(self, cell: Cell) -> None:
        self.issue(Instruction(f"str {ANCHOR}, {cell.address}", stores=[(cell, PUBLIC)]))

    # Registers and memory.

    def fetch(self, word: Word) -> str:
        """A register that holds the word, and will until the present instruction is issued."""
        if word not in self.held:
            if word in self.spilled:
                self.load_one(f"[sp, #{4 * self.spilled[word]}]", word)
            elif word.op == "constant":
                self.build_constant(self.allocate(word), word.number)
            else:
                self.load(word)
        self.busy.add(self.held[word])
        return self.held[word]

    def address(self, access: Word) -> str:
        pointer = access.args[0]
        return f"[{self.fetch(pointer)}, #{4 * (access.number - self.advanced.get(pointer, 0))}]"

    def load_one(self, address: str, word: Word) -> None:
        register = self.allocate(word)
        self.issue(Instruction(f"ldr {register}, {address}", loads=[(register, word)]))

    def store_one(self, cell: Cell, word: Word) -> None:
        self.issue(Instruction(f"str {self.fetch(word)}, {cell.address}", stores=[(cell, word)]))

    def next_use(self, word: Word, after: int = 0) -> float:
        times = self.uses.get(word, [])
        index = bisect_left(times, self.now + after)
        return times[index] if index < len(times) else math.inf

    def in_place(self, word: Word, candidates: Sequence[Word]) -> str | None:
        """Hands `word` the register of an operand that is done with, if overwriting it is safe."""
        for source in candidates:
            register = self.held[source]
            is_total = self._is_total(source)
            is_spent = register not in self.reserved and self.next_use(source, 1) == math.inf
            if is_total or (is_spent and self.wires.may_hold(register, word)):
                self.held[word] = self.held.pop(source)
                return register
        return None

    def _is_total(self, word: Word) -> bool:
        while word.op == "add":
            word = word.args[0]
        return any(word is before for before, _ in self.routine.totals)

    def allocate(self, word: Word) -> str:
        """A register for `word`: a free one, or else the one whose word is needed last."""
        owners = {register: owner for owner, register in self.held.items()}
        usable = [r for r in self.registers if r not in self.reserved and r not in self.busy]
        if not usable:
            raise OutOfRegistersError

        def need(register: str) -> tuple[float, bool]:
            wait = self.next_use(owners[register]) if register in owners else math.inf
            return wait, self.wires.may_hold(register, word)

        register = max(usable, key=need)
        if register in owners:
            self._evict(owners[register])
        self.held[word] = register
        self.busy.add(register)
        return register

    def _evict(self, word: Word) -> None:
        can_return = word in self.spilled or word.op in ("load", "constant")
        if not can_return and self.next_use(word) < math.inf:
            taken = {slot for w, slot in self.spilled.items() if self.next_use(w) < math.inf}
            slot = min(set(range(1, self.frame_words + 1)) - taken)
            self.frame_words = max(self.frame_words, slot + 1)
            self.spilled[word] = slot
            self.store_one(Cell(f"[sp, #{4 * slot}]"), word)
        del self.held[word]
