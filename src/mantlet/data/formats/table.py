"""Which of a table's columns is the label, and which are features."""

from collections.abc import Sequence

from mantlet.data.samples import LABEL_NAMES, listed, preferred, words
from mantlet.errors import InputError
from mantlet.progress import log

_ROW_NUMBERS = ("", "id", "index", "unnamed_0", "index_level_0")


def label_column(names: Sequence[str], origin: object) -> str:
    if (label := preferred(names, LABEL_NAMES)) is None:
        raise InputError(f"{origin} has no column named 'label'; its columns are {listed(names)}")
    return label


def feature_columns(names: Sequence[str], origin: object) -> list[str]:
    """Leaves out row numbers, which give away the class wherever a table is sorted by it."""
    if dropped := [name for name in names if is_row_number(name)]:
        log.info("%s: the column %s numbers the rows, and is left out.", origin, listed(dropped))
    if len(dropped) == len(names):
        raise InputError(f"{origin} has labels but no features")
    return [name for name in names if name not in dropped]


def is_row_number(name: str) -> bool:
    return not name.strip() or (name.isascii() and "_".join(words(name)) in _ROW_NUMBERS[1:])
