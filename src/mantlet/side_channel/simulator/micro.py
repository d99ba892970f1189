"""The row machine that Thumb instructions are translated for."""

from enum import IntEnum
from typing import NamedTuple


class Channel(IntEnum):
    """What leaks. A value leaks its Hamming weight, and a change its Hamming distance."""

    RESULT_VALUE = 0
    REGISTER_OVERWRITE = 1
    OPERAND_BUS_A = 2
    OPERAND_BUS_B = 3
    MEMORY_VALUE = 4
    MEMORY_BUS = 5
    MEMORY_OVERWRITE = 6


# Rows. The sixteen registers come first; the program counter is not kept in its row.
SP, LR, PC = 13, 14, 15
NZ, CARRY, OVERFLOW = 16, 17, 18  # NZ holds the last result that set the flags; the others 0 or 1
BUS_A, BUS_B, BUS_MEMORY, BUS_RESULT = 19, 20, 21, 22
ZERO, COUNTED = 23, 24  # COUNTED is all ones in the lanes that enter the sums
SPARE = 25  # the kernel's own
FIRST_TEMPORARY, ROWS = 26, 56
BUSES = range(BUS_A, BUS_RESULT + 1)
NONE = -1

BLOCK = 32
"""Lanes come in multiples of this."""

MAX_LANES = 256
"""Few enough for the rows in use to stay in the first-level cache."""


class Kind(IntEnum):
    COMPUTE = 0  # target = op(a, b), with the constant for b if that is NONE
    MOVE = 1  # target = a, leaking the change on channel `op` and the value on channel `b`
    ADDRESS = 2  # later accesses are relative to row a, which must be the same in all lanes
    LOAD = 3  # target = the `op` bytes at address + constant
    STORE = 4  # the `op` bytes at address + constant = a
    JUMP = 5  # to row a, which must be the same in all lanes; to the constant if a is NONE
    ONLY_IF = 6  # end the instruction unless row a, the same in all lanes, equals the constant


class Op(IntEnum):
    """Lane-wise operations on words. Comparisons give 0 or 1; unary operations read b."""

    COPY = 0
    ADD = 1
    SUB = 2
    AND = 3
    OR = 4
    XOR = 5
    AND_NOT = 6
    MUL = 7
    LSL = 8
    LSR = 9
    ASR = 10
    ROR = 11
    EQUAL = 12
    AT_LEAST = 13  # unsigned: also the carry of a - b
    ADD_CARRY = 14
    ADD_OVERFLOW = 15
    SUB_OVERFLOW = 16
    SIGNED_MIN = 17
    SIGNED_MAX = 18
    UNSIGNED_HIGH = 19  # of the product
    SIGNED_HIGH = 20
    UNSIGNED_DIV = 21
    SIGNED_DIV = 22
    LEADING_ZEROS = 23
    REVERSE_BYTES = 24
    REVERSE_BITS = 25


class Micro(NamedTuple):
    kind: int
    op: int = NONE
    target: int = NONE
    a: int = NONE
    b: int = NONE
    constant: int = 0


class Stop(IntEnum):
    """Why the kernel returned."""

    STEPS_DONE = 0
    NO_CODE = 1
    UNDECODED = 2
    BRANCH_DIFFERS = 3
    ADDRESS_DIFFERS = 4
    BAD_ACCESS = 5


def without_leakage(micros: list[Micro]) -> list[Micro]:
    """The same effect on registers and memory, for running quickly where nothing is recorded."""
    quiet: list[Micro] = []
    for place, micro in enumerate(micros):
        if micro.kind != Kind.MOVE:
            quiet.append(micro)
        elif micro.target not in BUSES:
            read_later = any(
                micro.a in (later.a, later.b if later.kind == Kind.COMPUTE else NONE)
                for later in micros[place + 1 :]
            )
            just_made = quiet and quiet[-1].target == micro.a >= FIRST_TEMPORARY
            if just_made and not read_later:
                quiet[-1] = quiet[-1]._replace(target=micro.target)
            else:
                quiet.append(Micro(Kind.COMPUTE, Op.COPY, micro.target, ZERO, micro.a))
    return quiet
