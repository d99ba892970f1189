"""The inner loop of `tvla`, compiled for this processor.

It is written for LLVM itself, which is ready in a tenth of the time that numba takes to load.
"""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numpy.typing import NDArray

_ROWS = 8
"""Summed in registers before the sums in memory are touched."""
_LANES = 8
_COLUMNS = 4096
"""Their sums stay in cache while the rows stream past."""
_INDEX, _DOUBLE = ir.IntType(64), ir.DoubleType()
_FUSED = {"flags": ["contract"]}


@cache
def compiled(dtype: np.dtype) -> Callable[..., None]:
    """`sums._add_powers` for contiguous arrays: a block of `dtype`, and int64 `rows`."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    host = {"cpu": binding.get_host_cpu_name()}
    with suppress(RuntimeError):  # not every system lists them
        host["features"] = binding.get_host_cpu_features().flatten()
    machine = binding.Target.from_default_triple().create_target_machine(**host, jit=True)
    engine = binding.create_mcjit_compiler(binding.parse_assembly(str(_module(dtype))), machine)
    engine.finalize_object()
    signature = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4, *[ctypes.c_int64] * 4)
    function: Any = signature(engine.get_function_address("add_powers"))
    function.engine = engine  # it owns the machine code

    def add_powers(
        block: NDArray, rows: NDArray, origin: NDArray, sums: NDArray, begin: int, end: int
    ) -> None:
        assert block.shape[1:] == origin.shape == sums.shape[1:]
        addresses = [array.ctypes.data for array in (block, rows, origin, sums)]
        for left in range(begin, end, _COLUMNS):
            function(*addresses, len(rows), block.shape[1], left, min(left + _COLUMNS, end))

    return add_powers


def _module(dtype: np.dtype) -> ir.Module:
    floats = {"f4": ir.FloatType(), "f8": _DOUBLE}
    sample = floats.get(dtype.str[1:], ir.IntType(8 * dtype.itemsize))
    pointers = [kind.as_pointer() for kind in (sample, _INDEX, _DOUBLE, _DOUBLE)]
    module = ir.Module()
    signature = ir.FunctionType(ir.VoidType(), pointers + [_INDEX] * 4)
    function = ir.Function(module, signature, "add_powers")
    block, rows, origin, sums, count, samples, left, right = function.args
    b = ir.IRBuilder(function.append_basic_block())
    to_double = {"i": b.sitofp, "u": b.uitofp, "f": b.fpext}[dtype.kind]

    def add(lines: Sequence[ir.Value], column: ir.Value, lanes: int) -> None:
        def vector(array: ir.Value, kind: ir.Type = _DOUBLE) -> ir.Value:
            return b.bitcast(b.gep(array, [column]), ir.VectorType(kind, lanes).as_pointer())

        centre, places = b.load(vector(origin), align=1), list(map(vector, sums_by_power))
        totals = [b.load(place, align=1) for place in places]
        for line in lines:
            value = to_double(b.load(vector(line, sample), align=1), centre.type)
            x = b.fsub(value, centre)
            square = b.fmul(x, x)
            powers = x, square, b.fmul(square, x, **_FUSED), b.fmul(square, square, **_FUSED)
            totals = [b.fadd(*pair, **_FUSED) for pair in zip(totals, powers, strict=True)]
        for total, place in zip(totals, places, strict=True):
            b.store(total, place, align=1)

    sums_by_power = [b.gep(sums, [b.mul(samples, _INDEX(power))]) for power in range(4)]
    for height, top, bottom in _bulk_and_rest(b, _INDEX(0), count, _ROWS):
        with _loop(b, top, bottom, height) as first:
            numbers = [b.load(b.gep(rows, [b.add(first, _INDEX(n))])) for n in range(height)]
            lines = [b.gep(block, [b.mul(number, samples)]) for number in numbers]
            for lanes, start, stop in _bulk_and_rest(b, left, right, _LANES):
                with _loop(b, start, stop, lanes) as column:
                    add(lines, column, lanes)
    b.ret_void()
    return module


def _bulk_and_rest(b: ir.IRBuilder, start: Any, stop: Any, step: int) -> list[tuple[int, Any, Any]]:
    """A range as whole steps and then single ones: the step, start and stop of each part."""
    middle = b.sub(stop, b.urem(b.sub(stop, start), _INDEX(step)))
    return [(step, start, middle), (1, middle, stop)]


@contextmanager
def _loop(b: ir.IRBuilder, start: Any, stop: Any, step: int) -> Iterator[ir.Value]:
    before, (test, body, after) = b.block, (b.append_basic_block() for _ in range(3))
    b.branch(test)
    b.position_at_end(test)
    index = b.phi(_INDEX)
    index.add_incoming(start, before)
    b.cbranch(b.icmp_signed("<", index, stop), body, after)
    b.position_at_end(body)
    yield index
    index.add_incoming(b.add(index, _INDEX(step)), b.block)
    b.branch(test)
    b.position_at_end(after)
