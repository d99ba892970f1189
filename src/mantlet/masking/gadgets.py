"""Each masked operation, written once.

A gadget takes uniform, mutually independent sharings. Traced with zero for every mask and second
share it is the plain operation, which is how the integer reference and unmasked builds get it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mantlet.masking.boolean import Masked, Random, Shared, conjunction, to_arithmetic, to_boolean
from mantlet.masking.words import Circuit, Role, Word

Bounds = tuple[int, int]
"""The least and the greatest value that a tensor can take, for any input."""

# Each step changes one share, so that generated code reloads as little as it can.
_SHARE_PAIRS = ((0, 0), (0, 1), (1, 1), (1, 0))


def signed_width(bounds: Bounds) -> int:
    """The bits that hold every value in two's complement."""
    return max(bounds[1], ~bounds[0], 0).bit_length() + 1


def refresh(weights: Sequence[Shared], masks: Sequence[Word]) -> list[Shared]:
    """One pass a share, so that a weight's two shares are never handled back to back."""
    first = [weight[0] + mask for weight, mask in zip(weights, masks, strict=True)]
    second = [weight[1] - mask for weight, mask in zip(weights, masks, strict=True)]
    return list(zip(first, second, strict=True))


def multiply_accumulate(
    totals: Sequence[Word], weights: Sequence[Shared], inputs: Sequence[Shared]
) -> list[Word]:
    """totals[row] + weights[row] * inputs[row], where each total is under a mask of its own.

    All four products stay apart: any factored form adds two shares of one secret.
    """
    totals = list(totals)
    for i, j in _SHARE_PAIRS:
        for row, (weight, x) in enumerate(zip(weights, inputs, strict=True)):
            totals[row] = totals[row] + x[j] * weight[i]
    return totals


def partial_sums(sums: Sequence[Word], weight: Shared, x: Shared) -> list[Word]:
    """The four products on four sums, for cores that would stall on one chain of additions.

    Each sum sees one share of every secret, so it needs no mask until `fold` joins them.
    """
    return [total + x[j] * weight[i] for total, (i, j) in zip(sums, _SHARE_PAIRS, strict=True)]


def fold(total: Word, sums: Sequence[Word]) -> Word:
    """Adds partial sums to a masked total, one at a time."""
    for partial in sums:
        total = total + partial
    return total


class Trace(NamedTuple):
    circuit: Circuit
    inputs: list[Shared]
    randoms: list[Word]
    output: Shared


@dataclass(frozen=True)
class Gadget:
    """An element-wise operation. Its fields are public: they end up in the code."""

    fresh: ClassVar[bool] = True
    """Whether the output's sharing is uniform and independent of the inputs' shares."""

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    @property
    def arity(self) -> int:
        return 1

    def apply(self, random: Random, *inputs: Shared) -> Shared:
        raise NotImplementedError

    def bounds(self, *inputs: Bounds) -> Bounds:
        raise NotImplementedError

    def trace(self, secret: tuple[bool, ...], bits: int = 32) -> Trace:
        """`secret` says which inputs are shared. With none, this is the plain operation."""
        circuit = Circuit(bits)
        randoms: list[Word] = []

        def random() -> Word:
            if not any(secret):
                return circuit.constant(0)
            randoms.append(circuit.input(Role.RANDOM))
            return randoms[-1]

        inputs = [
            (circuit.input(Role.SHARE, index), circuit.input(Role.SHARE, index))
            if is_secret
            else (circuit.input(), circuit.constant(0))
            for index, is_secret in enumerate(secret)
        ]
        return Trace(circuit, inputs, randoms, self.apply(random, *inputs))

    def __call__(self, *inputs: NDArray[np.int32]) -> NDArray[np.int32]:
        circuit, words, _, (output, _) = _plain_trace(self)
        given = {word: x.view(np.uint32) for (word, _), x in zip(words, inputs, strict=True)}
        return circuit.run(given, [output])[output].view(np.int32)


@cache
def _plain_trace(gadget: Gadget) -> Trace:
    return gadget.trace((False,) * gadget.arity)


@dataclass(frozen=True)
class Linear(Gadget):
    """The inputs times public factors, plus a constant. By default a copy under a new mask."""

    factors: tuple[int, ...] = (1,)
    constant: int = 0

    @property
    def arity(self) -> int:
        return len(self.factors)

    def apply(self, random: Random, *inputs: Shared) -> Shared:
        zero = inputs[0][0].circuit.constant(0)
        first, second = zero + self.constant, zero
        for x, factor in zip(inputs, self.factors, strict=True):
            first = first + x[0] * factor
        for x, factor in zip(inputs, self.factors, strict=True):
            second = second + x[1] * factor
        return refresh([(first, second)], [random()])[0]

    def bounds(self, *inputs: Bounds) -> Bounds:
        ends = [(low * k, high * k) for (low, high), k in zip(inputs, self.factors, strict=True)]
        return self.constant + sum(map(min, ends)), self.constant + sum(map(max, ends))


@dataclass(frozen=True)
class _Binary(Gadget):
    @property
    def arity(self) -> int:
        return 2


@dataclass(frozen=True)
class Sum(_Binary):
    """Adds to a running total that already has a fresh mask, and that nothing else reads."""

    fresh = False

    def apply(self, random: Random, *inputs: Shared) -> Shared:
        total, x = inputs
        return total[0] + x[0], total[1] + x[1]

    def bounds(self, *inputs: Bounds) -> Bounds:
        return Linear((1, 1)).bounds(*inputs)


@dataclass(frozen=True)
class Product(_Binary):
    square: bool = field(default=False, compare=False)
    """Whether the operands are two sharings of one value. It tightens the bounds, no more."""

    def apply(self, random: Random, *inputs: Shared) -> Shared:
        mask = random()
        return multiply_accumulate([mask], inputs[:1], inputs[1:])[0], -mask

    def bounds(self, *inputs: Bounds) -> Bounds:
        corners = [a * b for a in inputs[0] for b in inputs[1]]
        return 0 if self.square else min(corners), max(corners)


@dataclass(frozen=True)
class Maximum(_Binary):
    """a + relu(b - a)."""

    width: int
    """The signed width of b - a."""

    def apply(self, random: Random, *inputs: Shared) -> Shared:
        a, b = inputs
        gap, s, t, u = to_boolean((b[0] - a[0], b[1] - a[1]), self.width, random)
        positive = gap.inverted().each(lambda word: word.spread(self.width - 1))
        gain = conjunction(gap.under(t), positive, s)
        gain = gain.each(lambda word: word & ((1 << (self.width - 1)) - 1))
        first, second = to_arithmetic(gain.under(t), u)
        return a[0] + first, a[1] + second

    def bounds(self, *inputs: Bounds) -> Bounds:
        return max(low for low, _ in inputs), max(high for _, high in inputs)


@dataclass(frozen=True)
class Rescale(Gadget):
    """low + ((factor * x + constant) >> shift), the shifted value cut to `bits` bits.

    The shift is exact. With `floor`, negative values become 0, which is ReLU; with `ceiling`,
    values too large become 2^bits - 1. Without them the value wraps.
    """

    shift: int
    bits: int
    width: int
    """The signed width of factor * x + constant."""
    floor: bool = False
    ceiling: bool = False
    factor: int = 1
    constant: int = 0
    low: int = 0

    def apply(self, random: Random, *inputs: Shared) -> Shared:
        (x,) = inputs
        scaled = (x[0] * self.factor + self.constant, x[1] * self.factor)
        kept = self.shift + self.bits
        width = max(self.width, kept) if self.floor or self.ceiling else kept
        wide, s, t, u = to_boolean(scaled, width, random)
        y = wide.each(lambda word: word >> self.shift)
        if self.ceiling:
            # Bit width - 2 of `clear` ends up set only if every bit above the kept ones is clear.
            clear, excess, reach = wide.inverted().under(s), width - 1 - kept, 1
            while reach < excess:
                step = min(reach, excess - reach)
                clear = conjunction(clear, Masked(clear.under(t).value << step, t << step), u)
                s, u, reach = u, s, reach + step
            fits = clear.each(lambda word: word.spread(width - 2))
            y = conjunction(y.inverted(), fits, t).inverted()
        elif self.floor:
            y = y.under(t)
        if self.floor:
            y = conjunction(y, wide.inverted().each(lambda word: word.spread(width - 1)), u)
        y = y.each(lambda word: word & ((1 << self.bits) - 1))
        first, second = to_arithmetic(y.under(s), t)
        return first + self.low, second

    def bounds(self, *inputs: Bounds) -> Bounds:
        top = (1 << self.bits) - 1
        least, most = (end >> self.shift for end in self.scaled_bounds(inputs[0]))
        if (least < 0 and not self.floor) or (most > top and not self.ceiling):
            return self.low, self.low + top
        return self.low + min(max(least, 0), top), self.low + min(max(most, 0), top)

    def scaled_bounds(self, x: Bounds) -> Bounds:
        return Linear((self.factor,), self.constant).bounds(x)

    @classmethod
    def clamping(
        cls, x: Bounds, shift: int, low: int, bits: int, factor: int = 1, constant: int = 0
    ) -> "Rescale":
        """round((factor * x + constant) / 2^shift), saturated to 2^bits values from `low`.

        Only the sides that `x` can reach are checked.
        """
        constant += ((1 << shift) >> 1) - (low << shift)
        least, most = Linear((factor,), constant).bounds(x)
        width = signed_width((least, most))
        if max(width, shift + bits) > 32:
            raise OverflowError(f"a rescaled value needs {max(width, shift + bits)} bits")
        return cls(shift, bits, width, least < 0, most >> shift >> bits > 0, factor, constant, low)


KINDS: dict[str, type[Gadget]] = {
    name: kind
    for name, kind in globals().items()
    if isinstance(kind, type) and issubclass(kind, Gadget) and kind.apply is not Gadget.apply
}
"""Every gadget above, by the name that compiled folders store."""
