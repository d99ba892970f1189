"""Which of a table's columns is the label, and which are features."""

from collections.abc import Sequence

from mantlet.data.samples import LABEL_NAMES, listed, preferred, words
from mantlet.errors import InputError
from mantlet.progress import log

_ROW_NUMBERS = ("id", "index", "unnamed_0", "index_level_0")
_NEVER_COORDINATES = tuple(name for name in LABEL_NAMES if name != "y")


def named_label(names: Sequence[str]) -> str | None:
    """Beside a column `z`, `y` is an axis of a sensor."""
    return preferred(names, _NEVER_COORDINATES if preferred(names, ["z"]) else LABEL_NAMES)


def feature_columns(names: Sequence[str], origin: object) -> list[str]:
    """Neither row numbers nor a second label may pass as features: they give away the class."""
    if second := preferred(names, _NEVER_COORDINATES):
        raise InputError(f"{origin} has a second column of labels, {second!r}; remove or rename it")
    if dropped := [name for name in names if is_row_number(name)]:
        log.info("%s: the column %s numbers the rows, and is left out.", origin, listed(dropped))
    if len(dropped) == len(names):
        raise InputError(f"{origin} has labels but no features")
    return [name for name in names if name not in dropped]


def is_row_number(name: str) -> bool:
    return not name.strip() or "_".join(words(name)) in _ROW_NUMBERS
