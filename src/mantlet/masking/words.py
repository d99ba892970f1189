"""Straight-line programs over machine words: the one language that gadgets are written in.

Running a gadget on `Word`s records a `Circuit`. Its NumPy run, its probing check, its C and its
Thumb all read that record.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import numpy as np
from numpy.typing import NDArray

SHIFTS = ("shl", "shr", "sar", "ror")
COMMUTATIVE = ("add", "mul", "and", "xor")


class Role(Enum):
    """What a word that enters a circuit is."""

    PUBLIC = auto()
    RANDOM = auto()  # uniform, and used nowhere else
    SHARE = auto()  # one of the two shares of `Word.secret`
    BLINDED = auto()  # a running sum, uniform thanks to a mask that this circuit never sees


@dataclass(eq=False)
class Word:
    circuit: "Circuit"
    op: str
    args: tuple["Word", ...] = ()
    number: int = 0
    """A constant's value, a shift's distance, or a load's or store's offset in words."""
    role: Role = Role.PUBLIC
    secret: object = None

    def __add__(self, other: "Word | int") -> "Word":
        return self.circuit.binary("add", self, other)

    def __sub__(self, other: "Word | int") -> "Word":
        return self.circuit.binary("sub", self, other)

    def __mul__(self, other: "Word | int") -> "Word":
        return self.circuit.binary("mul", self, other)

    def __and__(self, other: "Word | int") -> "Word":
        return self.circuit.binary("and", self, other)

    def __xor__(self, other: "Word | int") -> "Word":
        return self.circuit.binary("xor", self, other)

    def __invert__(self) -> "Word":
        return self.circuit.unary("not", self)

    def __neg__(self) -> "Word":
        return self.circuit.constant(0) - self

    def __lshift__(self, distance: int) -> "Word":
        return self.circuit.unary("shl", self, distance)

    def __rshift__(self, distance: int) -> "Word":
        return self.circuit.unary("shr", self, distance)

    def rotated_left(self, distance: int) -> "Word":
        return self.circuit.unary("ror", self, self.circuit.bits - distance)

    def spread(self, bit: int) -> "Word":
        """All ones if the given bit is set, else zero."""
        top = self.circuit.bits - 1
        return self.circuit.unary("sar", self << (top - bit), top)

    def is_constant(self, value: int) -> bool:
        return self.op == "constant" and self.number == value % (1 << self.circuit.bits)


class Circuit:
    """Records operations in order.

    Only identities on constants are applied, and x ^ x = 0, so a masked gadget keeps the shape it
    was written in, while one traced with zero masks collapses to the plain function.
    """

    def __init__(self, bits: int = 32) -> None:
        self.bits = bits
        self.words: list[Word] = []

    def record(self, op: str, *args: Word, **fields: Any) -> Word:
        self.words.append(Word(self, op, args, **fields))
        return self.words[-1]

    def input(self, role: Role = Role.PUBLIC, secret: object = None) -> Word:
        return self.record("input", role=role, secret=secret)

    def constant(self, value: int) -> Word:
        return self.record("constant", number=value % (1 << self.bits))

    def unary(self, op: str, a: Word, distance: int = 0) -> Word:
        if op in SHIFTS and distance == 0:
            return a
        if a.op == "constant":
            return self.constant(_operations(self.bits)[op](a.number, distance))
        return self.record(op, a, number=distance)

    def binary(self, op: str, a: Word, other: Word | int) -> Word:
        b = other if isinstance(other, Word) else self.constant(other)
        if a.op == b.op == "constant":
            return self.constant(_operations(self.bits)[op](a.number, b.number))
        if a.op == "constant" and op in COMMUTATIVE:
            a, b = b, a
        if b.is_constant({"mul": 1, "and": -1}.get(op, 0)):
            return a
        if (op in ("mul", "and") and b.is_constant(0)) or (op == "xor" and a is b):
            return self.constant(0)
        return self.record(op, a, b)

    def needed_for(self, results: Iterable[Word]) -> list[Word]:
        """The words that `results` depend on, themselves included, in order."""
        needed = set(results)
        for word in reversed(self.words):
            if word in needed:
                needed.update(word.args)
        return [word for word in self.words if word in needed]

    def run(self, inputs: Mapping[Word, NDArray], results: Iterable[Word]) -> dict[Word, NDArray]:
        """Every needed word's value, from arrays of an unsigned type that holds a word."""
        operations, values = _operations(self.bits), dict(inputs)
        dtype = next(iter(inputs.values())).dtype
        for word in self.needed_for(results):
            if word.op == "constant":
                values[word] = np.array([word.number], dtype)
            elif word.op != "input":
                second = values[word.args[1]] if len(word.args) == 2 else word.number
                value = operations[word.op](values[word.args[0]], second)
                fills_type = self.bits == 8 * dtype.itemsize
                values[word] = value if fills_type else value & ((1 << self.bits) - 1)
        return values


def _operations(bits: int) -> dict[str, Callable[[Any, Any], Any]]:
    """For Python integers and unsigned arrays alike; the caller reduces the result to `bits`."""
    sign = 1 << (bits - 1)
    return {
        "add": lambda a, b: a + b,
        "sub": lambda a, b: a - b,
        "mul": lambda a, b: a * b,
        "and": lambda a, b: a & b,
        "xor": lambda a, b: a ^ b,
        "not": lambda a, _: ~a,
        "shl": lambda a, n: a << n,
        "shr": lambda a, n: a >> n,
        "sar": lambda a, n: ((a ^ sign) >> n) - (sign >> n),
        "ror": lambda a, n: (a >> n) | (a << (bits - n)),
    }
