"""Which words may follow each other on a bus, in a register or in a memory cell.

The probing check shows that each word alone is safe. Power also follows the bits that flip
between two words, so a pair must be proven safe too, or be kept apart by a public word.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from mantlet.masking.words import Circuit, Role, Word

PUBLIC = Circuit().input()
UNKNOWN = Circuit().input(Role.SHARE)
"""Left by earlier code: anything, but for a random word that has not been read yet."""


class Pairs:
    """A sound, incomplete proof that the difference of two words says nothing of the secrets."""

    def __init__(self, words: Sequence[Word]) -> None:
        self._sources: dict[Word, frozenset[Word]] = {UNKNOWN: frozenset([UNKNOWN])}
        self._blinds: dict[Word, frozenset[Word]] = {}
        for word in words:
            if word.role is not Role.PUBLIC:
                self._sources[word] = frozenset([word])
                self._blinds[word] = frozenset([] if word.role is Role.SHARE else [word])
                continue
            self._sources[word] = frozenset().union(*map(self.sources, word.args))
            if word.op in ("add", "sub", "xor"):
                a, b = word.args
                self._blinds[word] = self._blinds_against(a, b) | self._blinds_against(b, a)

    def sources(self, word: Word) -> frozenset[Word]:
        """The shares and masks that the word is computed from."""
        return self._sources.get(word, frozenset())

    def are_safe(self, a: Word, b: Word) -> bool:
        if not self.sources(a) or not self.sources(b):
            return True
        if a is UNKNOWN:
            return any(mask.role is Role.RANDOM for mask in self._blinds.get(b, ()))
        return (
            a is b
            or not self._hold_both_shares(a, b)
            or bool(self._blinds_against(a, b) or self._blinds_against(b, a))
            or self._is_safe_step(a, b)
            or self._is_safe_step(b, a)
        )

    def _blinds_against(self, word: Word, other: Word) -> frozenset[Word]:
        """The masks that make `word` uniform, and independent of `other`."""
        return self._blinds.get(word, frozenset()) - self.sources(other)

    def _hold_both_shares(self, a: Word, b: Word) -> bool:
        shares = [leaf for leaf in self.sources(a) | self.sources(b) if leaf.role is Role.SHARE]
        return len({share.secret for share in shares}) < len(shares)

    def _is_safe_step(self, before: Word, after: Word) -> bool:
        """Whether `after` is one operation on `before`, whose flipped bits are known to be safe."""
        if before not in after.args:
            return False
        if after.op in ("add", "sub"):
            return bool(self._blinds_against(before, after.args[after.args[0] is before]))
        # An XOR flips its other operand; the rest depend on operands that are probed together.
        return True


class Cell(NamedTuple):
    address: str
    """As the assembler writes it."""
    access: Word | None = None
    """Tells apart the places that one address means as its register changes."""


@dataclass(frozen=True)
class Instruction:
    text: str
    operands: Sequence[Word] = ()
    fills_buses: bool = False
    """Whether it has two register operands. Otherwise a bus may keep what it held."""
    result: tuple[str, Word] | None = None
    loads: Sequence[tuple[str, Word]] = ()
    stores: Sequence[tuple[Cell, Word]] = ()

    @property
    def targets(self) -> list[str]:
        """The registers that it writes."""
        return [register for register, _ in (*self.loads, *filter(None, [self.result]))]

    @property
    def cycles(self) -> int:
        return 1 + len(self.loads) + len(self.stores)


@dataclass
class Wires:
    """What each place in the core last held. It covers every way to wire the buses: operands on
    either, results with or without loads, and loads and stores together or apart."""

    pairs: Pairs
    operands: list[Word] = field(default_factory=list)
    last: dict[str, Word] = field(default_factory=dict)
    """By register or bus. What is missing is public."""
    cells: dict[Cell, Word] = field(default_factory=dict)
    """What is missing is unknown."""

    def may_hold(self, place: str, word: Word) -> bool:
        return self.pairs.are_safe(self.last.get(place, PUBLIC), word)

    def may_follow(self, words: Sequence[Word]) -> bool:
        return all(self.pairs.are_safe(a, b) for a, b in pairwise(words))

    def clashes(self, instruction: Instruction) -> list[Hashable]:
        """The places where the instruction would bring two words together unsafely."""
        safe, found = self.pairs.are_safe, list[Hashable]()
        operands = [*instruction.operands, *(word for _, word in instruction.stores)]
        if not all(safe(old, new) for old in self.operands for new in operands):
            found.append("operands")
        found += [cell for cell, word in instruction.stores if not safe(self._cell(cell), word)]
        last = dict(self.last)
        for place, word in _writes(instruction):
            if not safe(last.get(place, PUBLIC), word):
                found.append(place)
            last[place] = word
        return found

    def update(self, instruction: Instruction) -> None:
        if instruction.fills_buses:
            self.operands = []
        self.operands += [*instruction.operands, *(word for _, word in instruction.stores)]
        self.last.update(_writes(instruction))
        self.cells.update(instruction.stores)

    def _cell(self, cell: Cell) -> Word:
        return self.cells.get(cell, UNKNOWN)


BUSES = ("result", "writeback", "memory", "load", "store")


def _writes(instruction: Instruction) -> list[tuple[str, Word]]:
    writes = []
    if instruction.result:
        register, word = instruction.result
        writes += [(place, word) for place in (register, "result", "writeback")]
    for register, word in instruction.loads:
        writes += [(place, word) for place in (register, "memory", "load", "writeback")]
    for _, word in instruction.stores:
        writes += [("memory", word), ("store", word)]
    return writes
