"""The model of the core: which buses and cells an instruction's data passes through.

- A data instruction reads its first register over operand bus A, and its second over bus B,
  ahead of the shifter. A lone source and the data of a store use bus B.
- Constants, addresses and a multiplier's addend have paths of their own, and a bus that an
  instruction does not drive keeps its value.
- Loads and stores share one data bus, which carries the bytes moved.
"""

from typing import NamedTuple

from mantlet.side_channel.simulator.micro import (
    BUS_A,
    BUS_B,
    BUS_MEMORY,
    BUS_RESULT,
    CARRY,
    FIRST_TEMPORARY,
    NONE,
    NZ,
    OVERFLOW,
    PC,
    ZERO,
    Channel,
    Kind,
    Micro,
    Op,
)


class Row(NamedTuple):
    number: int


Source = Row | int
"""A row, or a constant."""

NOTHING, FLAG_NZ, FLAG_C, FLAG_V = Row(ZERO), Row(NZ), Row(CARRY), Row(OVERFLOW)
_OPPOSITES = {"ne": "eq", "lo": "hs", "pl": "mi", "vc": "vs", "ls": "hi", "ge": "lt", "gt": "le"}
CONDITIONS = {*_OPPOSITES, *_OPPOSITES.values()}


class Datapath:
    """Collects the micro-operations of the instruction at `address`."""

    def __init__(self, address: int, size: int) -> None:
        self.address, self.size = address, size
        self.micros: list[Micro] = []
        self._temporaries = 0

    def temporary(self) -> Row:
        self._temporaries += 1
        return Row(FIRST_TEMPORARY + self._temporaries - 1)

    def row(self, source: Source) -> Row:
        """The program counter, which reads four bytes ahead, has no row of its own."""
        if source == Row(PC):
            source = self.address + 4
        if isinstance(source, Row):
            return source
        return self.do(Op.COPY, NOTHING, source) if source else NOTHING

    def do(self, op: Op, a: Source, b: Source, into: Row | None = None) -> Row:
        """An operation inside a unit of the core, which leaks nothing by itself."""
        first = self.row(a).number
        second, constant = (self.row(b).number, 0) if isinstance(b, Row) else (NONE, b)
        into = into or self.temporary()
        self._add(Kind.COMPUTE, op, into.number, first, second, constant)
        return into

    def copy(self, into: Row, source: Source) -> None:
        self.do(Op.COPY, NOTHING, source, into)

    def field(self, word: Source, lowest: int, width: int, signed: bool) -> Row:
        if signed:
            return self.do(Op.ASR, self.do(Op.LSL, word, 32 - lowest - width), 32 - width)
        return self.do(Op.AND, self.do(Op.LSR, word, lowest) if lowest else word, (1 << width) - 1)

    def read(self, a: Source | None, b: Source | None) -> None:
        buses = (a, BUS_A, Channel.OPERAND_BUS_A), (b, BUS_B, Channel.OPERAND_BUS_B)
        for source, bus, channel in buses:
            if isinstance(source, Row) and source != Row(PC):
                self._add(Kind.MOVE, channel, bus, source.number)

    def result(self, register: Row | None, value: Source) -> None:
        """A data instruction's result; a comparison has one too, but no register for it."""
        made = self.row(value).number
        if register is None:
            self._add(Kind.MOVE, NONE, BUS_RESULT, made, Channel.RESULT_VALUE)
        elif register == Row(PC):
            self.jump(value)
        else:
            overwrite = Channel.REGISTER_OVERWRITE
            self._add(Kind.MOVE, overwrite, register.number, made, Channel.RESULT_VALUE)

    def point_at(self, base: Row) -> None:
        self._add(Kind.ADDRESS, a=self.row(base).number)

    def fetch(self, offset: int, size: int) -> Row:
        data = self.temporary()
        self._add(Kind.LOAD, size, data.number, constant=offset)
        self._add(Kind.MOVE, Channel.MEMORY_BUS, BUS_MEMORY, data.number, Channel.MEMORY_VALUE)
        return data

    def load(self, register: Row, offset: int, size: int = 4, signed: bool = False) -> None:
        data = self.fetch(offset, size)
        if signed:
            data = self.field(data, 0, 8 * size, signed=True)
        if register == Row(PC):
            self.jump(data)
        else:
            self._add(Kind.MOVE, Channel.REGISTER_OVERWRITE, register.number, data.number)
        self._temporaries -= 1  # so that a long register list keeps to one row of the cache

    def store(self, register: Row, offset: int, size: int = 4) -> None:
        self.read(None, register)
        data = register if size == 4 else self.field(register, 0, 8 * size, signed=False)
        self._add(Kind.MOVE, Channel.MEMORY_BUS, BUS_MEMORY, data.number, Channel.MEMORY_VALUE)
        self._add(Kind.STORE, size, a=data.number, constant=offset)

    def jump(self, target: Source) -> None:
        if isinstance(target, Row):
            self._add(Kind.JUMP, a=self.row(target).number)
        else:
            self._add(Kind.JUMP, constant=target)

    def only_if(self, bit: Row, value: bool) -> None:
        self._add(Kind.ONLY_IF, a=bit.number, constant=value)

    def only_when(self, condition: str) -> None:
        self.only_if(self._holds(_OPPOSITES.get(condition, condition)), condition not in _OPPOSITES)

    def _holds(self, condition: str) -> Row:
        match condition:
            case "eq":
                return self.do(Op.EQUAL, FLAG_NZ, 0)
            case "mi":
                return self.do(Op.LSR, FLAG_NZ, 31)
            case "hi":
                return self.do(Op.AND_NOT, FLAG_C, self._holds("eq"))
            case "lt":
                return self.do(Op.XOR, self._holds("mi"), FLAG_V)
            case "le":
                return self.do(Op.OR, self._holds("eq"), self._holds("lt"))
        return FLAG_C if condition == "hs" else FLAG_V

    def _add(
        self,
        kind: Kind,
        op: int = NONE,
        target: int = NONE,
        a: int = NONE,
        b: int = NONE,
        constant: int = 0,
    ) -> None:
        signed = (constant + 2**31) % 2**32 - 2**31
        self.micros.append(Micro(kind, op, target, a, b, signed))
