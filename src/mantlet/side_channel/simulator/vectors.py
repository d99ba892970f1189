"""The kernel's loops over lanes, as LLVM vector code.

Numba's own vectoriser widens 32-bit words to 64 bits and gives up on rows that may overlap.
Explicit vectors avoid both, and LLVM still fits them to whatever SIMD the processor has.
Rows are passed as addresses; `lanes` is a multiple of `BLOCK`.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from mantlet.side_channel.simulator.micro import BLOCK, Op

SUM_BITS = 13
"""`leak` packs the sum of at most 255 bit counts in this many bits, under their sum of squares."""

_I8, _I32, _I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
_WORDS, _WIDE = ir.VectorType(_I32, BLOCK), ir.VectorType(_I64, BLOCK)
Value = Any


class _Vectors:
    """An LLVM builder, with the vector operations that it lacks."""

    def __init__(self, builder: ir.IRBuilder) -> None:
        self._builder = builder

    def __getattr__(self, name: str) -> Any:
        return getattr(self._builder, name)

    def splat(self, value: int | Value) -> Value:
        if isinstance(value, int):
            return _WORDS([value] * BLOCK)
        first = self.insert_element(_WORDS(None), self.trunc(value, _I32), _I32(0))
        return self.shuffle_vector(first, first, _WORDS(None))

    def llvm(self, name: str, *args: Value, returns: ir.Type = _WORDS) -> Value:
        kind = ir.FunctionType(returns, [arg.type for arg in args])
        function = cgutils.get_or_insert_function(self.module, kind, f"llvm.{name}.v{BLOCK}i32")
        return self.call(function, args)

    def blocks(self, lanes: Value) -> Any:
        return cgutils.for_range(self._builder, self.udiv(lanes, _I64(BLOCK)))

    def read(self, row: Value, loop: Any) -> Value:
        return self.load(self._place(row, loop, _WORDS), align=4)

    def write(self, row: Value, loop: Any, value: Value) -> None:
        self.store(value, self._place(row, loop, value.type), align=1)

    def _place(self, row: Value, loop: Any, kind: ir.VectorType) -> Value:
        return self.gep(self.inttoptr(row, kind.as_pointer()), [loop.index])

    def accumulator(self) -> Callable[..., Value]:
        """A running vector: call it with an operation and a term, or with nothing to read it."""
        cell = cgutils.alloca_once_value(self._builder, self.splat(0))

        def update(combine: Callable | None = None, term: Value = None) -> Value:
            if combine:
                self.store(combine(self.load(cell), term), cell)
            return self.load(cell)

        return update

    def test(self, relation: str, a: Value, b: Value) -> Value:
        return self.zext(self.icmp_unsigned(relation, a, b), _WORDS)

    def shift(self, shift: Callable, a: Value, amount: Value) -> Value:
        too_far = self.icmp_unsigned(">", amount, self.splat(31))
        return self.select(too_far, self.splat(0), shift(a, amount))

    def signs_agree(self, a: Value, b: Value) -> Value:
        """1 where both are negative."""
        return self.lshr(self.and_(a, b), self.splat(31))

    def high(self, extend: Callable, a: Value, b: Value) -> Value:
        product = self.mul(extend(a, _WIDE), extend(b, _WIDE))
        return self.trunc(self.lshr(product, _WIDE([32] * BLOCK)), _WORDS)

    def divide(self, widen: Callable, a: Value, b: Value) -> Value:
        """Doubles divide words exactly, and without a trap. A Cortex-M gives 0 for x / 0."""
        doubles = ir.VectorType(ir.DoubleType(), BLOCK)
        quotient = self.fptosi(self.fdiv(widen(a, doubles), widen(b, doubles)), _WIDE)
        by_zero = self.icmp_unsigned("==", b, self.splat(0))
        return self.select(by_zero, b, self.trunc(quotient, _WORDS))


_OPERATIONS: dict[Op, Callable[[_Vectors, Value, Value], Value]] = {
    Op.COPY: lambda v, a, b: b,
    Op.ADD: lambda v, a, b: v.add(a, b),
    Op.SUB: lambda v, a, b: v.sub(a, b),
    Op.AND: lambda v, a, b: v.and_(a, b),
    Op.OR: lambda v, a, b: v.or_(a, b),
    Op.XOR: lambda v, a, b: v.xor(a, b),
    Op.AND_NOT: lambda v, a, b: v.and_(a, v.xor(b, v.splat(-1))),
    Op.MUL: lambda v, a, b: v.mul(a, b),
    Op.LSL: lambda v, a, b: v.shift(v.shl, a, b),
    Op.LSR: lambda v, a, b: v.shift(v.lshr, a, b),
    Op.ASR: lambda v, a, b: v.ashr(a, v.llvm("umin", b, v.splat(31))),
    Op.ROR: lambda v, a, b: v.llvm("fshr", a, a, b),
    Op.EQUAL: lambda v, a, b: v.test("==", a, b),
    Op.AT_LEAST: lambda v, a, b: v.test(">=", a, b),
    Op.ADD_CARRY: lambda v, a, b: v.test("<", v.add(a, b), a),
    Op.ADD_OVERFLOW: lambda v, a, b: v.signs_agree(v.xor(a, v.add(a, b)), v.xor(b, v.add(a, b))),
    Op.SUB_OVERFLOW: lambda v, a, b: v.signs_agree(v.xor(a, v.sub(a, b)), v.xor(a, b)),
    Op.SIGNED_MIN: lambda v, a, b: v.llvm("smin", a, b),
    Op.SIGNED_MAX: lambda v, a, b: v.llvm("smax", a, b),
    Op.UNSIGNED_HIGH: lambda v, a, b: v.high(v.zext, a, b),
    Op.SIGNED_HIGH: lambda v, a, b: v.high(v.sext, a, b),
    Op.UNSIGNED_DIV: lambda v, a, b: v.divide(v.uitofp, a, b),
    Op.SIGNED_DIV: lambda v, a, b: v.divide(v.sitofp, a, b),
    Op.LEADING_ZEROS: lambda v, a, b: v.llvm("ctlz", b, cgutils.false_bit),
    Op.REVERSE_BYTES: lambda v, a, b: v.llvm("bswap", b),
    Op.REVERSE_BITS: lambda v, a, b: v.llvm("bitreverse", b),
}


def _loop(emit: Callable[..., Value]) -> Any:
    """Makes `emit(vectors, *integers)` callable from numba, with integers in and out."""
    count = len(inspect.signature(emit).parameters) - 1

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Value:
        result = emit(_Vectors(builder), *cgutils.unpack_tuple(builder, args[0]))
        return _I64(0) if result is None else result

    def typed(typing: Any, *args: Any) -> Any:
        return types.int64(types.StarArgTuple([types.int64] * count)), generate

    return intrinsic(typed)


def _each_operation(v: _Vectors, op: Value, target: Value, a: Value, b: Callable, n: Value) -> None:
    after = v.append_basic_block()
    cases = v.switch(op, after)
    for code, operation in _OPERATIONS.items():
        case = v.append_basic_block()
        cases.add_case(int(code), case)
        v.position_at_end(case)
        with v.blocks(n) as loop:
            v.write(target, loop, operation(v, v.read(a, loop), b(loop)))
        v.branch(after)
    v.position_at_end(after)


@_loop
def compute(v: _Vectors, op: Value, target: Value, a: Value, b: Value, lanes: Value) -> None:
    _each_operation(v, op, target, a, partial(v.read, b), lanes)


@_loop
def compute_with(v: _Vectors, op: Value, target: Value, a: Value, word: Value, n: Value) -> None:
    constant = v.splat(word)
    _each_operation(v, op, target, a, lambda loop: constant, n)


@_loop
def fill(v: _Vectors, target: Value, word: Value, lanes: Value) -> None:
    with v.blocks(lanes) as loop:
        v.write(target, loop, v.splat(word))


@_loop
def common_word(v: _Vectors, row: Value, lanes: Value) -> Value:
    """The word that every lane holds, or -1 if they differ."""
    word = v.zext(v.load(v.inttoptr(row, _I32.as_pointer())), _I64)
    differences = v.accumulator()
    with v.blocks(lanes) as loop:
        differences(v.or_, v.xor(v.read(row, loop), v.splat(word)))
    alike = v.icmp_unsigned("==", v.llvm("vector.reduce.or", differences(), returns=_I32), _I32(0))
    return v.select(alike, word, _I64(-1))


@_loop
def extract(
    v: _Vectors, target: Value, low: Value, high: Value, shift: Value, mask: Value, lanes: Value
) -> None:
    """target = (high:low >> shift) & mask"""
    with v.blocks(lanes) as loop:
        shifted = v.llvm("fshr", v.read(high, loop), v.read(low, loop), v.splat(shift))
        v.write(target, loop, v.and_(shifted, v.splat(mask)))


@_loop
def insert(
    v: _Vectors, target: Value, old: Value, new: Value, shift: Value, mask: Value, lanes: Value
) -> None:
    """target = `old`, with the bits under `mask` taken from `new` rotated left by `shift`"""
    with v.blocks(lanes) as loop:
        word, kept = v.read(new, loop), v.read(old, loop)
        change = v.xor(kept, v.llvm("fshl", word, word, v.splat(shift)))
        v.write(target, loop, v.xor(kept, v.and_(change, v.splat(mask))))


class _Tally:
    """Sums bit counts and their squares over the lanes."""

    def __init__(self, v: _Vectors) -> None:
        self._v, self._sums, self._squares = v, v.accumulator(), v.accumulator()

    def add(self, words: Value) -> None:
        count = self._v.llvm("ctpop", words)
        self._sums(self._v.add, count)
        self._squares(self._v.add, self._v.mul(count, count))

    def packed(self) -> Value:
        v = self._v
        both = v.add(self._sums(), v.shl(self._squares(), v.splat(SUM_BITS)))
        return v.zext(v.llvm("vector.reduce.add", both, returns=_I32), _I64)


def _leak(v: _Vectors, target: Value, source: Value, counted: Value, n: Value, both: bool) -> Value:
    change, value = _Tally(v), _Tally(v)
    with v.blocks(n) as loop:
        new, mask = v.read(source, loop), v.read(counted, loop)
        change.add(v.and_(v.xor(new, v.read(target, loop)), mask))
        if both:
            value.add(v.and_(new, mask))
        v.write(target, loop, new)
    return v.or_(change.packed(), v.shl(value.packed(), _I64(32))) if both else change.packed()


@_loop
def leak(v: _Vectors, target: Value, source: Value, counted: Value, lanes: Value) -> Value:
    """Copies `source` over `target`, and gives the packed sums of the Hamming distances."""
    return _leak(v, target, source, counted, lanes, False)


@_loop
def leak_with_value(v: _Vectors, target: Value, source: Value, counted: Value, n: Value) -> Value:
    """As `leak`, with the packed sums of the Hamming weights in the upper 32 bits."""
    return _leak(v, target, source, counted, n, True)


@_loop
def distances(v: _Vectors, samples: Value, a: Value, b: Value, lanes: Value) -> None:
    """Each lane's Hamming distance, as a byte."""
    with v.blocks(lanes) as loop:
        counts = v.llvm("ctpop", v.xor(v.read(a, loop), v.read(b, loop)))
        v.write(samples, loop, v.trunc(counts, ir.VectorType(_I8, BLOCK)))
