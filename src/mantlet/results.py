"""Results are frozen dataclasses; this turns them into JSON to store and text to print."""

import dataclasses
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import PurePath
from typing import Any

from mantlet.errors import InputError

JSON_FORMAT = 1
NOT_IN_JSON = {"json": False}
"""Field metadata for what only Python callers get, such as a model or a batch of images."""


def plain(value: Any) -> Any:
    """`value` as dicts, lists, strings and numbers. JSON has no NaN or infinity: they are null."""
    if dataclasses.is_dataclass(value):
        fields = (f for f in dataclasses.fields(value) if f.metadata.get("json", True))
        return {f.name: plain(getattr(value, f.name)) for f in fields}
    if hasattr(value, "tolist"):
        return plain(value.tolist())
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return str(value) if isinstance(value, PurePath) else value


def to_json(result: Any) -> str:
    """The first key marks the file as mantlet's and gives its format version."""
    return json.dumps({"mantlet_format": JSON_FORMAT, **plain(result)}, indent=1) + "\n"


def printable(text: object) -> str:
    """Control characters, which a terminal would obey, are spelled out."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def aligned(rows: Iterable[Sequence[object]]) -> list[str]:
    """Rows of equal length, as the lines of a table."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def check_format(what: object, found: object, supported: int) -> None:
    if not isinstance(found, int) or isinstance(found, bool) or found < 1:
        raise InputError(f"{what} is damaged: its mantlet_format must be a whole number, from 1")
    if found > supported:
        raise InputError(
            f"{what} has format version {found}, and this mantlet reads up to {supported}: "
            "upgrade mantlet"
        )
