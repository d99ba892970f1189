"""The interpreter of the row machine: the one function that numba compiles."""

import numba
from numpy.typing import NDArray

from mantlet.side_channel.simulator import vectors
from mantlet.side_channel.simulator.micro import (
    COUNTED,
    NONE,
    SPARE,
    ZERO,
    Channel,
    Kind,
    Stop,
)

_WORD = 0xFFFF_FFFF
_SUM = (1 << vectors.SUM_BITS) - 1
_COMPUTE, _MOVE, _ADDRESS, _LOAD, _STORE, _JUMP, _ONLY_IF = map(int, Kind)
_STEPS_DONE, _NO_CODE, _UNDECODED, _BRANCH_DIFFERS, _ADDRESS_DIFFERS, _BAD_ACCESS = map(int, Stop)
_MEMORY_OVERWRITE = int(Channel.MEMORY_OVERWRITE)


@numba.njit(nogil=True, cache=True, error_model="numpy")
def run(
    code_start: int,
    spans: NDArray,
    micros: NDArray,
    rows: NDArray,
    regions: NDArray,
    constants: NDArray,
    muted: tuple[int, int],
    record: bool,
    path: NDArray,
    starts: NDArray,
    channels: NDArray,
    sums: NDArray,
    squares: NDArray,
    samples: NDArray,
    pc: int,
    step: int,
    point: int,
    steps: int,
) -> tuple[int, int, int, int, int]:
    """Runs from `step` up to `steps`; gives why it stopped, pc, step, point and the last address.

    `spans[halfword]` is an instruction's first micro-operation, its last plus one, and its size.
    A region is a start, an end, and either the first of its `rows`, which hold a word each, or
    NONE and its place in the bytes of `constants`. Stores between the `muted` addresses write zero.

    With `record`, each step's address and first point go to `path` and `starts`, and each point's
    channel and sums to the arrays after them. If `samples` has rows, they get each lane's value.
    """
    lanes = rows.shape[1]
    stride = 4 * lanes
    origin = numba.int64(rows.ctypes.data)
    zero, counted, spare = (
        origin + ZERO * stride,
        origin + COUNTED * stride,
        origin + SPARE * stride,
    )
    sampled = numba.int64(samples.ctypes.data) if len(samples) else 0
    base = address = 0
    while step < steps:
        slot = (pc - code_start) >> 1
        if not 0 <= slot < len(spans):
            return _NO_CODE, pc, step, point, pc
        if spans[slot, 2] == 0 or spans[slot, 1] > len(micros):
            return _UNDECODED, pc, step, point, pc
        if record:
            path[step], starts[step] = pc, point
        following = pc + spans[slot, 2]
        for index in range(numba.uint32(spans[slot, 0]), numba.uint32(spans[slot, 1])):
            kind, op, b = micros[index, 0], micros[index, 1], micros[index, 4]
            target, a = origin + micros[index, 2] * stride, origin + micros[index, 3] * stride
            constant = micros[index, 5]
            at = numba.uint64(point)  # unsigned, which spares the check for a negative index
            if kind == _MOVE:
                if b == NONE:
                    if sampled:
                        vectors.distances(sampled + point * lanes, target, a, lanes)
                    packed = vectors.leak(target, a, counted, lanes)
                else:
                    if sampled:
                        vectors.distances(sampled + point * lanes, zero, a, lanes)
                        vectors.distances(sampled + (point + 1) * lanes, target, a, lanes)
                    packed = vectors.leak_with_value(target, a, counted, lanes)
                    channels[at], sums[at] = b, (packed >> 32) & _SUM
                    squares[at] = packed >> (32 + vectors.SUM_BITS)
                    point += 1
                    at = numba.uint64(point)
                if op != NONE:
                    channels[at], sums[at] = op, packed & _SUM
                    squares[at] = (packed & _WORD) >> vectors.SUM_BITS
                    point += 1
            elif kind == _COMPUTE:
                if b == NONE:
                    vectors.compute_with(op, target, a, constant, lanes)
                else:
                    vectors.compute(op, target, a, origin + b * stride, lanes)
            elif kind in (_LOAD, _STORE):
                address = (base + constant) & _WORD
                region = 0
                while not regions[region, 0] <= address <= regions[region, 1] - op:
                    region += 1
                    if region == len(regions):
                        return _BAD_ACCESS, pc, step, point, address
                offset = address - regions[region, 0]
                if regions[region, 2] == NONE:
                    if kind == _STORE:
                        return _BAD_ACCESS, pc, step, point, address
                    word = 0
                    for byte in range(op):
                        word |= constants[regions[region, 3] + offset + byte] << (8 * byte)
                    vectors.fill(target, word, lanes)
                    continue
                cell = origin + (regions[region, 2] + (offset >> 2)) * stride
                shift, mask = 8 * (offset & 3), (1 << (8 * op)) - 1
                if kind == _LOAD:
                    high = cell + stride if mask << shift >> 32 else cell
                    vectors.extract(target, cell, high, shift, mask, lanes)
                    continue
                if muted[0] <= address < muted[1]:
                    a = zero
                mask <<= shift
                while mask:  # twice for an unaligned store that spans two words
                    new = a
                    if mask != _WORD or not record:
                        new = spare if record else cell
                        vectors.insert(new, cell, a, shift, mask, lanes)
                    if record:
                        if sampled:
                            vectors.distances(sampled + point * lanes, cell, new, lanes)
                        packed = vectors.leak(cell, new, counted, lanes)
                        channels[point], sums[point] = _MEMORY_OVERWRITE, packed & _SUM
                        squares[point] = packed >> vectors.SUM_BITS
                        point += 1
                    mask >>= 32
                    cell += stride
            elif a < origin:  # a jump to a constant
                following = constant & _WORD
            else:
                word = vectors.common_word(a, lanes)
                if word < 0:
                    stop = _ADDRESS_DIFFERS if kind == _ADDRESS else _BRANCH_DIFFERS
                    return stop, pc, step, point, pc
                if kind == _ADDRESS:
                    base = word
                elif kind == _JUMP:
                    following = word & ~1
                elif word != constant:
                    break
        pc = following
        step += 1
    return _STEPS_DONE, pc, step, point, address
