"""The integer instructions of ARMv6-M and ARMv7E-M, from capstone's text to micro-operations."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from mantlet.side_channel.simulator.datapath import (
    CONDITIONS,
    FLAG_C,
    FLAG_NZ,
    FLAG_V,
    NOTHING,
    Datapath,
    Row,
    Source,
)
from mantlet.side_channel.simulator.micro import LR, PC, SP, Micro, Op

_NAMES = [*(f"r{n}" for n in range(9)), "sb", "sl", "fp", "ip", "sp", "lr", "pc"]
_REGISTERS = {name: Row(number) for number, name in enumerate(_NAMES)}
_SHIFTS = {"lsl": Op.LSL, "lsr": Op.LSR, "asr": Op.ASR, "ror": Op.ROR}
_SIZES = {"b": 1, "h": 2, "": 4}
_ALL_ONES = 0xFFFF_FFFF


class UnknownInstruction(Exception):
    pass


@dataclass
class _Instruction:
    operands: list[Any]
    """Rows and constants in the order written, without the shift."""
    shift: tuple[str, int] | None
    text: str
    sets_flags: bool


_Handler = Callable[..., None]
_HANDLERS: list[tuple[re.Pattern[str], _Handler]] = []


def _handles(mnemonics: str) -> Callable[[_Handler], _Handler]:
    """The handler gets the pattern's groups, but for a last one that matches the suffix `s`."""

    def register(handler: _Handler) -> _Handler:
        _HANDLERS.append((re.compile(mnemonics), handler))
        return handler

    return register


def translate(address: int, size: int, mnemonic: str, text: str, in_it_block: bool) -> list[Micro]:
    core = Datapath(address, size)
    name = mnemonic.removesuffix(".w")
    if name[-2:] in CONDITIONS and (in_it_block or name[:-2] == "b"):
        core.only_when(name[-2:])
        name = name[:-2]
    for pattern, handler in _HANDLERS:
        if found := pattern.fullmatch(name):
            groups = found.groups()
            has_suffix = pattern.pattern.endswith("(s?)")
            instruction = _parse(text, has_suffix and groups[-1] == "s")
            handler(core, instruction, *(groups[:-1] if has_suffix else groups))
            return core.micros
    raise UnknownInstruction


def _parse(text: str, sets_flags: bool) -> _Instruction:
    operands: list[Source] = []
    shift = None
    for kind, word in re.findall(r"(?:(lsl|lsr|asr|ror) )?#?(-?\w+)", text):
        if kind or word == "rrx":
            shift = (kind, int(word, 0)) if kind else (word, 1)
        elif word in _REGISTERS:
            operands.append(_REGISTERS[word])
        elif not word.isalpha():
            operands.append(int(word, 0))
    return _Instruction(operands, shift, text, sets_flags)


def _sources(i: _Instruction) -> tuple[Row, Row, Source]:
    """Target and both sources; the short forms leave out a first source that is the target."""
    return i.operands[0], i.operands[-2], i.operands[-1]


def _shifted(core: Datapath, value: Source, shift: tuple[str, int] | None, carry: bool) -> Source:
    """The shifter's output. With `carry`, the bit that it pushes out becomes the carry flag."""
    if isinstance(value, int):
        value &= _ALL_ONES
        repeated = (
            (value & 0xFF) * 0x0101_0101,
            (value & 0xFF) * 0x1_0001,
            (value & 0xFF00) * 0x1_0001,
        )
        if carry and value > 0xFF and value not in repeated:  # it was encoded as a rotation
            core.copy(FLAG_C, value >> 31)
        return value
    if shift is None or shift[1] == 0:
        return value
    kind, amount = shift
    if kind == "rrx":
        shifted = core.do(Op.OR, core.do(Op.LSR, value, 1), core.do(Op.LSL, FLAG_C, 31))
    if carry:
        last = 32 - amount if kind == "lsl" else amount - 1
        core.do(Op.AND, core.do(Op.LSR, value, last), 1, FLAG_C)
    return shifted if kind == "rrx" else core.do(_SHIFTS[kind], value, amount)


def _finish(core: Datapath, target: Row | None, value: Source, sets_flags: bool) -> None:
    core.result(target, value)
    if sets_flags:
        core.copy(FLAG_NZ, target or value)


@_handles(r"nop|it[te]{0,3}")
def _nothing(core: Datapath, i: _Instruction) -> None:
    """An IT block's conditions are in the mnemonics of the instructions that it covers."""


@_handles(r"(add|sub|rsb|adc|sbc|cmp|cmn)w?(s?)")
def _arithmetic(core: Datapath, i: _Instruction, name: str) -> None:
    target, first, second = _sources(i)
    compares = name in ("cmp", "cmn")
    core.read(first, second)
    a: Source = (core.address + 4) & ~3 if first == Row(PC) and isinstance(second, int) else first
    b = _shifted(core, second, i.shift, carry=False)
    if name == "rsb":
        a, b = core.row(b), a
    flags = i.sets_flags or compares
    if name in ("adc", "sbc"):
        value = _add_with_carry(core, a, core.do(Op.XOR, b, -1) if name == "sbc" else b, flags)
    else:
        adds = name in ("add", "cmn")
        if flags:
            core.do(Op.ADD_CARRY if adds else Op.AT_LEAST, a, b, FLAG_C)
            core.do(Op.ADD_OVERFLOW if adds else Op.SUB_OVERFLOW, a, b, FLAG_V)
        value = core.do(Op.ADD if adds else Op.SUB, a, b)
    _finish(core, None if compares else target, value, flags)


def _add_with_carry(core: Datapath, a: Source, b: Source, flags: bool) -> Row:
    part = core.do(Op.ADD, a, b)
    value = core.do(Op.ADD, part, FLAG_C)
    if flags:
        for op, flag in (Op.ADD_OVERFLOW, FLAG_V), (Op.ADD_CARRY, FLAG_C):
            core.do(Op.XOR, core.do(op, a, b), core.do(op, part, FLAG_C), flag)
    return value


@_handles(r"(and|orr|eor|bic|orn|tst|teq)(s?)")
def _logic(core: Datapath, i: _Instruction, name: str) -> None:
    target, a, second = _sources(i)
    compares = name in ("tst", "teq")
    core.read(a, second)
    b = _shifted(core, second, i.shift, carry=i.sets_flags or compares)
    if name == "orn":
        b = core.do(Op.XOR, b, -1)
    op = {"and": Op.AND, "tst": Op.AND, "eor": Op.XOR, "teq": Op.XOR, "bic": Op.AND_NOT}
    value = core.do(op.get(name, Op.OR), a, b)
    _finish(core, None if compares else target, value, i.sets_flags or compares)


@_handles(r"(mov|mvn|rrx)w?(s?)")
def _move(core: Datapath, i: _Instruction, name: str) -> None:
    target, source = i.operands
    core.read(None, source)
    value = _shifted(core, source, (name, 1) if name == "rrx" else i.shift, i.sets_flags)
    _finish(core, target, core.do(Op.XOR, value, -1) if name == "mvn" else value, i.sets_flags)


@_handles(r"movt")
def _move_top(core: Datapath, i: _Instruction) -> None:
    target, half = i.operands
    core.result(target, core.do(Op.OR, core.do(Op.AND, target, 0xFFFF), half << 16))


@_handles(r"adr")
def _relative_address(core: Datapath, i: _Instruction) -> None:
    core.result(i.operands[0], ((core.address + 4) & ~3) + i.operands[1])


@_handles(r"(lsl|lsr|asr|ror)(s?)")
def _shift(core: Datapath, i: _Instruction, name: str) -> None:
    target, word, by = _sources(i)
    if isinstance(by, int):
        core.read(None, word)
        _finish(core, target, _shifted(core, word, (name, by), i.sets_flags), i.sets_flags)
        return
    core.read(word, by)
    amount = core.do(Op.AND, by, 0xFF)
    if i.sets_flags:
        almost = core.do(_SHIFTS[name], word, core.do(Op.SUB, amount, 1))
        pushed_out = core.field(almost, 31 if name == "lsl" else 0, 1, signed=False)
        change = core.do(Op.XOR, pushed_out, FLAG_C)
        core.do(Op.XOR, FLAG_C, core.do(Op.AND_NOT, change, core.do(Op.EQUAL, amount, 0)), FLAG_C)
    _finish(core, target, core.do(_SHIFTS[name], word, amount), i.sets_flags)


@_handles(r"(mul|udiv|sdiv|smmul)(s?)")
def _multiply_or_divide(core: Datapath, i: _Instruction, name: str) -> None:
    target, a, b = _sources(i)
    ops = {"mul": Op.MUL, "udiv": Op.UNSIGNED_DIV, "sdiv": Op.SIGNED_DIV, "smmul": Op.SIGNED_HIGH}
    core.read(a, b)
    _finish(core, target, core.do(ops[name], a, b), i.sets_flags)


@_handles(r"(mla|mls|smmla)")
def _multiply_add(core: Datapath, i: _Instruction, name: str) -> None:
    target, a, b, addend = i.operands
    core.read(a, b)
    product = core.do(Op.SIGNED_HIGH if name == "smmla" else Op.MUL, a, b)
    core.result(target, core.do(Op.SUB if name == "mls" else Op.ADD, addend, product))


@_handles(r"sm(?:ul|la)([bt])([bt])")
def _multiply_halves(core: Datapath, i: _Instruction, *halves: str) -> None:
    target, a, b, *addend = i.operands
    core.read(a, b)
    x, y = (core.field(r, 16 * (h == "t"), 16, True) for r, h in zip((a, b), halves, strict=True))
    product = core.do(Op.MUL, x, y)
    core.result(target, core.do(Op.ADD, product, addend[0]) if addend else product)


@_handles(r"([su])m(ull|lal|aal)")
def _multiply_long(core: Datapath, i: _Instruction, sign: str, form: str) -> None:
    low_target, high_target, a, b = i.operands
    core.read(a, b)
    low = core.do(Op.MUL, a, b)
    high = core.do(Op.SIGNED_HIGH if sign == "s" else Op.UNSIGNED_HIGH, a, b)
    for addend in {"ull": [], "lal": [low_target], "aal": [low_target, high_target]}[form]:
        high = core.do(Op.ADD, high, core.do(Op.ADD_CARRY, low, addend))
        low = core.do(Op.ADD, low, addend)
    if form == "lal":
        high = core.do(Op.ADD, high, high_target)
    core.result(low_target, low)
    core.result(high_target, high)


@_handles(r"([su])xt(a?)([bh])")
def _extend(core: Datapath, i: _Instruction, sign: str, adds: str, size: str) -> None:
    target, addend, word = _sources(i)
    core.read(addend if adds else None, word)
    value = core.field(_shifted(core, word, i.shift, False), 0, 8 * _SIZES[size], sign == "s")
    core.result(target, core.do(Op.ADD, addend, value) if adds else value)


@_handles(r"([su])bfx")
def _extract_field(core: Datapath, i: _Instruction, sign: str) -> None:
    target, word, lowest, width = i.operands
    core.read(None, word)
    core.result(target, core.field(word, lowest, width, sign == "s"))


def _blend(core: Datapath, old: Source, new: Source, mask: int) -> Row:
    return core.do(Op.OR, core.do(Op.AND_NOT, old, mask), core.do(Op.AND, new, mask))


@_handles(r"bf[ic]")
def _insert_field(core: Datapath, i: _Instruction) -> None:
    target, *word, lowest, width = i.operands
    core.read(target, word[0] if word else None)
    new = core.do(Op.LSL, word[0], lowest) if word else NOTHING
    core.result(target, _blend(core, target, new, ((1 << width) - 1) << lowest))


@_handles(r"pkh(bt|tb)")
def _pack_halves(core: Datapath, i: _Instruction, order: str) -> None:
    target, a, b = _sources(i)
    core.read(a, b)
    mask = 0xFFFF_0000 if order == "bt" else 0xFFFF
    core.result(target, _blend(core, a, _shifted(core, b, i.shift, False), mask))


@_handles(r"([su])sat")
def _saturate(core: Datapath, i: _Instruction, sign: str) -> None:
    target, bits, word = i.operands
    core.read(None, word)
    low, high = (-(1 << bits - 1), (1 << bits - 1) - 1) if sign == "s" else (0, (1 << bits) - 1)
    floored = core.do(Op.SIGNED_MAX, _shifted(core, word, i.shift, False), low)
    core.result(target, core.do(Op.SIGNED_MIN, floored, high))


@_handles(r"(clz|rbit|rev|rev16|revsh)")
def _rearrange(core: Datapath, i: _Instruction, name: str) -> None:
    target, word = i.operands
    core.read(None, word)
    op = {"clz": Op.LEADING_ZEROS, "rbit": Op.REVERSE_BITS}.get(name, Op.REVERSE_BYTES)
    value = core.do(op, NOTHING, word)
    if name in ("rev16", "revsh"):
        value = core.do(Op.ROR if name == "rev16" else Op.ASR, value, 16)
    core.result(target, value)


def _point(core: Datapath, i: _Instruction, base: Row, index: Source = 0) -> int:
    """Sends out an access's address, and gives the constant to add to it."""
    if isinstance(index, Row):
        core.point_at(core.do(Op.ADD, base, _shifted(core, index, i.shift, False)))
        return 0
    if base == Row(PC):
        core.point_at(NOTHING)
        return ((core.address + 4) & ~3) + index
    core.point_at(base)
    if not i.text.endswith("]"):
        core.do(Op.ADD, base, index, base)
    return index if i.text.endswith(("]", "!")) else 0


@_handles(r"(ldr|str)(s?)([bhd]?)")
def _transfer(core: Datapath, i: _Instruction, direction: str, signed: str, size: str) -> None:
    count, width = (2, 4) if size == "d" else (1, _SIZES[size])
    offset = _point(core, i, *i.operands[count:])
    for place, register in enumerate(i.operands[:count]):
        if direction == "ldr":
            core.load(register, offset + 4 * place, width, bool(signed))
        else:
            core.store(register, offset + 4 * place, width)


@_handles(r"(ldm|stm|pop|push)(db)?")
def _transfer_list(core: Datapath, i: _Instruction, name: str, downwards: str | None) -> None:
    on_stack = name in ("pop", "push")
    base, *registers = [Row(SP), *i.operands] if on_stack else i.operands
    length = 4 * len(registers) * (-1 if downwards or name == "push" else 1)
    core.point_at(base)
    for place, register in enumerate(registers):
        (core.load if name in ("ldm", "pop") else core.store)(register, min(length, 0) + 4 * place)
    if on_stack or "!" in i.text:
        core.do(Op.ADD, base, length, base)


@_handles(r"b(l?)x?")
def _branch(core: Datapath, i: _Instruction, links: str) -> None:
    core.jump(i.operands[0])
    if links:
        core.copy(Row(LR), core.address + core.size + 1)


@_handles(r"cb(n?)z")
def _branch_on_zero(core: Datapath, i: _Instruction, negated: str) -> None:
    core.only_if(core.do(Op.EQUAL, i.operands[0], 0), not negated)
    core.jump(i.operands[1])


@_handles(r"tb([bh])")
def _branch_by_table(core: Datapath, i: _Instruction, size: str) -> None:
    halfwords = core.fetch(_point(core, i, *i.operands), _SIZES[size])
    core.jump(core.do(Op.ADD, core.do(Op.LSL, halfwords, 1), core.address + 4))
