"""Words under a Boolean mask, and the conversions between them and additive shares.

The conversion in is the masked Kogge-Stone adder of Coron, Großschädl, Tibouchi and Vadnala
(FSE 2015); the conversion out is Goubin's (CHES 2001).
"""

from collections.abc import Callable
from typing import NamedTuple

from mantlet.masking.words import Word

Shared = tuple[Word, Word]
"""Two words that add up to a secret, modulo the word size."""
Random = Callable[[], Word]
"""Each call gives a fresh uniform word."""


class Masked(NamedTuple):
    """The secret is `value ^ mask`."""

    value: Word
    mask: Word

    def each(self, linear: Callable[[Word], Word]) -> "Masked":
        return Masked(linear(self.value), linear(self.mask))

    def inverted(self) -> "Masked":
        return Masked(~self.value, self.mask)

    def under(self, mask: Word) -> "Masked":
        """The same secret under `mask`, which must be independent of the present one."""
        return Masked(self.value ^ mask ^ self.mask, mask)


def _add_and(total: Word, a: Masked, b: Masked) -> Word:
    """total ^ (a & b). The two masks, and one that hides `total`, must be independent."""
    for left, right in ((a.value, b.value), (a.value, b.mask), (a.mask, b.value), (a.mask, b.mask)):
        total = total ^ (left & right)
    return total


def conjunction(a: Masked, b: Masked, mask: Word) -> Masked:
    return Masked(_add_and(mask, a, b), mask)


def to_boolean(x: Shared, width: int, random: Random) -> tuple[Masked, Word, Word, Word]:
    """The secret, right in its low `width` bits, and three spare masks.

    The spares are independent of each other and of the result's mask.
    """
    s, t, u = random(), random(), random()
    propagate = Masked(x[0], x[1]).under(s)
    generate = Masked(t ^ ((x[0] ^ u) & x[1]) ^ (u & x[1]), t)
    reach = 1
    while reach < width - 1:
        # Here propagate is under s, generate under t, and u is free.
        shifted_t = t << reach
        carried = Masked(generate.value << reach, shifted_t)
        generate = Masked(_add_and(generate.value ^ u, propagate, carried), t ^ u)
        below = Masked(propagate.under(t).value << reach, shifted_t)
        propagate = conjunction(propagate, below, u)
        s, t, u = u, generate.mask, s
        reach *= 2
    return Masked(x[0] ^ (generate.value << 1) ^ (t << 1), x[1]), s, t, u


def to_arithmetic(x: Masked, spare: Word) -> Shared:
    """Shares whose second is x's mask, which must be uniform and independent of `spare`."""
    blinded = ((x.value ^ spare) - spare) ^ x.value
    other = spare ^ x.mask
    return ((x.value ^ other) - other) ^ blinded, x.mask
