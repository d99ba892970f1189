"""The inner loop of `tvla`, compiled. Importing numba takes a while, so small jobs never do."""

import numpy as np
from numba import njit
from numpy.typing import NDArray

_ROWS = 8
"""Summed in registers before the sums in memory are touched."""
_COLUMNS = 4096
"""Their sums stay in cache while the rows stream past."""


@njit(nogil=True, cache=True, fastmath={"contract"})
def add_powers(
    block: NDArray, rows: NDArray, origin: NDArray, sums: NDArray, begin: int, end: int
) -> None:
    """Adds (x - origin)^k to `sums[k - 1]`, for k to 4, over `rows` and columns `begin:end`."""
    bulk = len(rows) - len(rows) % _ROWS
    for left in range(begin, end, _COLUMNS):
        right = min(left + _COLUMNS, end)
        centre = origin[left:right]
        first, second = sums[0, left:right], sums[1, left:right]
        third, fourth = sums[2, left:right], sums[3, left:right]
        for at in range(0, bulk, _ROWS):
            lines = (
                block[rows[at], left:right],
                block[rows[at + 1], left:right],
                block[rows[at + 2], left:right],
                block[rows[at + 3], left:right],
                block[rows[at + 4], left:right],
                block[rows[at + 5], left:right],
                block[rows[at + 6], left:right],
                block[rows[at + 7], left:right],
            )
            _add_lines(lines, centre, first, second, third, fourth)
        for at in range(bulk, len(rows)):
            _add_lines((block[rows[at], left:right],), centre, first, second, third, fourth)


@njit(nogil=True, cache=True, fastmath={"contract"})
def _add_lines(
    lines: tuple[NDArray, ...],
    centre: NDArray,
    first: NDArray,
    second: NDArray,
    third: NDArray,
    fourth: NDArray,
) -> None:
    for column in range(len(centre)):
        a, b, c, d = first[column], second[column], third[column], fourth[column]
        for line in lines:
            x = np.float64(line[column]) - centre[column]
            square = x * x
            a += x
            b += square
            c += square * x
            d += square * square
        first[column], second[column], third[column], fourth[column] = a, b, c, d
