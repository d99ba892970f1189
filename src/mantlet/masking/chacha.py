"""ChaCha8 (Bernstein, 2008) over words, for both back ends. Keys are used once, with no nonce."""

from collections.abc import Sequence

from mantlet.masking.words import Word

CONSTANTS = (0x61707865, 0x3320646E, 0x79622D32, 0x6B206574)
KEY_WORDS = 8
COUNTER = 12
BLOCKS_A_KEY = 8
"""On a Cortex-M. The generator is not masked, so a key must be gone before it can be measured."""

_COLUMNS = ((0, 4, 8, 12), (1, 5, 9, 13), (2, 6, 10, 14), (3, 7, 11, 15))
_DIAGONALS = ((0, 5, 10, 15), (1, 6, 11, 12), (2, 7, 8, 13), (3, 4, 9, 14))
_SCHEDULE = (_COLUMNS + _DIAGONALS) * 4


def counter_free_part(state: Sequence[Word]) -> list[Word]:
    """The three quarter rounds that are the same for every block of a key."""
    return _quarter_rounds(state, _SCHEDULE[1:4])


def remaining_rounds(state: Sequence[Word]) -> list[Word]:
    """A block is the result plus the first state, word by word."""
    return _quarter_rounds(state, _SCHEDULE[:1] + _SCHEDULE[4:])


def _quarter_rounds(state: Sequence[Word], schedule: Sequence[tuple[int, ...]]) -> list[Word]:
    x = list(state)
    for a, b, c, d in schedule:
        for first, second in ((16, 12), (8, 7)):
            x[a] = x[a] + x[b]
            x[d] = (x[a] ^ x[d]).rotated_left(first)
            x[c] = x[c] + x[d]
            x[b] = (x[c] ^ x[b]).rotated_left(second)
    return x
