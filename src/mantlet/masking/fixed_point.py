"""Chooses scales, and writes the steps that turn real values into integers of a given width."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from mantlet.masking.gadgets import Gadget, Linear, Maximum, Product, Rescale, signed_width
from mantlet.masking.program import (
    Axis,
    Convolution,
    Elementwise,
    Gather,
    Grid,
    Pool,
    Program,
    reach,
    sum_bounds,
)
from mantlet.masking.values import Filter, Pending, Scaled, Span, Stored, Value, storage_order

ACTIVATION_BITS = 12
TERM_BITS = 16
"""For a value that is only scaled and added: it leaves 14 bits for its factor."""
HEADROOM = 2.0
"""Activations saturate at this multiple of the largest seen in calibration."""
_SUM_BITS = 30
"""Sums stay under 2^30, so that the difference of two, or one plus an offset, cannot wrap."""


def bits_for_fan_in(fan_in: int) -> int:
    """Inputs and weights share a sum's bits; this balances their rounding errors."""
    return max(8, min(14, (34 - fan_in.bit_length()) // 2))


@dataclass(frozen=True)
class Accumulator:
    """A real value is unit * (factor * tensor + constant)."""

    tensor: int
    factor: int
    constant: int
    unit: float


class FixedPoint:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.layer = "input"
        """What new steps are named after."""
        self.bits = ACTIVATION_BITS
        """Of a value whose reader asks for no width of its own."""

    def apply(self, gadget: Gadget, *tensors: int) -> int:
        size, starts = self.program.sizes[tensors[0]], (0,) * len(tensors)
        return self.program.append(Elementwise(self.layer, tensors, gadget, size, starts))

    def stored(self, value: Value, bits: int | None = None) -> Stored:
        """The value as integers of about `bits` bits."""
        bits = bits or self.bits
        if isinstance(value, Pending):
            return self._settle(value, bits)
        low, high = self.program.bounds[value.tensor]
        if max(-low, high).bit_length() <= bits + 2:
            return value
        tensor, shift = self._shorten(value.tensor, 0, bits + 1)
        return replace(value, tensor=tensor, scale=value.scale * 2**shift)

    def arranged(self, x: Stored) -> Stored:
        """The value as the whole of a tensor, in storage order."""
        whole = x.index.size == self.program.sizes[x.tensor]
        if whole and np.array_equal(x.index, storage_order(x.shape)):
            return x
        return self.joined([x], axis=0)

    def joined(self, parts: Sequence[Stored], axis: int) -> Stored:
        which = np.concatenate([np.full(x.shape, n) for n, x in enumerate(parts)], axis)
        index = np.concatenate([x.index for x in parts], axis)
        order = np.argsort(storage_order(index.shape), axis=None)
        source, position = which.ravel()[order], index.ravel()[order]
        breaks = (np.diff(source, prepend=-1) != 0) | (np.diff(position, prepend=0) != 1)
        starts = np.flatnonzero(breaks)
        runs = np.stack([source[starts], position[starts], np.diff(starts, append=index.size)], 1)
        tensor = self.program.append(Gather(self.layer, tuple(x.tensor for x in parts), runs))
        scale = np.concatenate([x.scale for x in parts], axis)
        offset = np.concatenate([x.offset for x in parts], axis)
        return Stored.whole(tensor, index.shape, scale, offset)

    def pending(self, value: Value) -> Pending:
        if isinstance(value, Pending):
            return value
        x = self.arranged(self.stored(value, TERM_BITS - 1))
        if x.uniform:
            return Pending(x.shape, (Scaled(x.tensor, x.scale.flat[0], x.offset.flat[0]),))
        if x.per_channel:
            channels, height, width = x.shape
            grid = Grid(Axis(height, height), Axis(width, width), channels)
            scale, offset = x.scale[:, 0, 0], x.offset[:, 0, 0]
        else:
            grid, order = Grid(Axis(), Axis(), x.index.size), np.argsort(x.index, axis=None)
            scale, offset = x.scale.ravel()[order], x.offset.ravel()[order]
        term = Filter(self.layer, x.tensor, grid, scale.reshape(-1, 1, 1), offset)
        return Pending(x.shape, (term,))

    def plain_sum(self, value: Value) -> Pending:
        """The value as terms that can be scaled, shifted and added to."""
        if isinstance(value, Pending) and not value.is_plain_sum:
            value = self.stored(value, TERM_BITS - 2)
        return self.pending(value)

    def product(self, a: Stored, b: Stored, bits: tuple[int, int]) -> Stored:
        """Of two arranged, uniform values, first cut to these signed widths."""
        a, b = self.without_offset(a, bits[0]), self.without_offset(b, bits[1])
        # A product needs independent sharings, even for a square.
        square = a.tensor == b.tensor
        second = self.apply(Linear(), b.tensor) if square else b.tensor
        tensor = self.apply(Product(square), a.tensor, second)
        return Stored.whole(tensor, a.shape, a.scale * b.scale)

    def without_offset(self, x: Stored, bits: int) -> Stored:
        scale = x.scale.flat[0]
        tensor, shift = self._shorten(x.tensor, round(x.offset.flat[0] / scale), bits - 1)
        return Stored.whole(tensor, x.shape, scale * 2**shift)

    def accumulate(self, value: Pending, step: float, levels: int) -> Accumulator:
        """Computes the sum and its pools, in the finest unit step / 2^n that cannot overflow.

        The result will be cut to integer multiples of `step`, none beyond ±`levels`.
        """
        extreme = sum(max(map(abs, self._term_span(term))) for term in value.terms)
        room = math.log2(0.95 * 2**_SUM_BITS * step / max(extreme, step))
        shift = min(math.floor(room), _SUM_BITS - levels.bit_length())
        if shift < 0:
            raise OverflowError(f"{self.layer} can reach {extreme:.3g}, too far for its precision")
        unit = step / 2**shift
        factors: dict[int, int] = {}
        constant = 0
        for term in value.terms:
            if isinstance(term, Filter):
                factors[self._convolve(term, unit)] = 1
            else:
                factors[term.tensor] = factors.get(term.tensor, 0) + round(term.factor / unit)
                constant += round(term.constant / unit)
        (tensor, factor), *rest = factors.items()
        for other, its_factor in rest:
            tensor, factor = self.apply(Linear((factor, its_factor)), tensor, other), 1
        if value.pools and factor < 0:
            tensor, factor = self.apply(Linear((factor,)), tensor), 1
        for grid in value.pools:
            pool = Pool(self.layer, (tensor,), self.maximum_of(tensor), grid)
            tensor = self.program.append(pool)
        return Accumulator(tensor, factor, constant, unit)

    def cut(self, total: Accumulator, step: float, low: int, bits: int, origin: float = 0) -> int:
        """round((total - origin) / step), saturated; `step` is a power of two times the unit."""
        shift = round(math.log2(step / total.unit))
        constant = total.constant - round(origin / total.unit)
        bounds = self.program.bounds[total.tensor]
        gadget = Rescale.clamping(bounds, shift, low, bits, total.factor, constant)
        return self.apply(gadget, total.tensor)

    def maximum_of(self, tensor: int) -> Maximum:
        low, high = self.program.bounds[tensor]
        return Maximum(max(2, signed_width((low - high, high - low))))

    def reachable(self, value: Pending) -> Span:
        """The extremes of the sum over all inputs, before its clip."""
        lows, highs = zip(*map(self._term_span, value.terms), strict=True)
        return sum(lows), sum(highs)

    def span(self, value: Pending) -> Span:
        """What the integers must cover: zero and what was seen, with headroom, where reachable."""
        lowest, highest = self.reachable(value)
        low = min(0, max(HEADROOM * value.seen[0], lowest))
        high = max(0, min(HEADROOM * value.seen[1], highest))
        low, high = (min(max(end, value.clip[0]), value.clip[1]) for end in (low, high))
        if high > low:
            return low, high
        # Constant in calibration: other inputs may still move it.
        return max(low - 1, value.clip[0]), min(high + 1, value.clip[1])

    def _settle(self, value: Pending, bits: int) -> Stored:
        if (rounded := _rounded_levels(value)) is not None:
            step, low, bits = rounded
        else:
            least, most = self.span(value)
            if most == least:
                raise OverflowError(f"{self.layer} is clipped to the one value {least:g}")
            step = (most - least) / (2**bits - 1)
            low = round(least / step)
        total = self.accumulate(value, step, max(-low, low + 2**bits - 1))
        return Stored.whole(self.cut(total, step, low, bits), value.shape, step)

    def _shorten(self, tensor: int, constant: int, bits: int) -> tuple[int, int]:
        """(tensor + constant) / 2^shift, with the least shift that keeps it within ±2^bits."""
        low, high = (end + constant for end in self.program.bounds[tensor])
        shift = (max(-low, high, 1) - 1 >> bits).bit_length()
        if shift == 0:
            return self.apply(Linear(constant=constant), tensor) if constant else tensor, 0
        least, most = (end + (1 << shift - 1) >> shift for end in (low, high))
        width = max(most - least, 1).bit_length()
        bounds = self.program.bounds[tensor]
        return self.apply(Rescale.clamping(bounds, shift, least, width, 1, constant), tensor), shift

    def _convolve(self, term: Filter, unit: float) -> int:
        weights, bias = (np.rint(a / unit).astype(np.int64) for a in (term.weights, term.bias))
        step = Convolution(term.layer, (term.tensor,), term.grid, weights, bias, term.padding)
        return self.program.append(step)

    def _term_span(self, term: Filter | Scaled) -> Span:
        bounds = self.program.bounds[term.tensor]
        if isinstance(term, Filter):
            return sum_bounds(term.weights, term.bias, reach(term.grid, bounds, term.padding))
        ends = [term.factor * end + term.constant for end in bounds]
        return min(ends), max(ends)


def _rounded_levels(value: Pending) -> tuple[float, int, int] | None:
    """An int8 model's own step, lowest level and bits, where one saturating shift can give them."""
    if value.rounding is None:
        return None
    low, high = (round(end / value.rounding) for end in value.clip)
    bits = (high - low).bit_length()
    return (value.rounding, low, bits) if 0 < bits <= 16 and high - low + 1 == 2**bits else None
