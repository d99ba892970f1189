"""The options that commands share, and printing that keeps users' text as text."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Group, Parameter, Token, validators

from mantlet.output import check_file, write_json


def number_list(kind: type[int] | type[float]) -> Parameter:
    """An option that takes numbers with commas between them."""

    def convert(_: Any, tokens: Sequence[Token]) -> tuple[float, ...]:
        try:
            return tuple(kind(part) for part in tokens[0].value.split(","))
        except ValueError:
            what = "whole numbers" if kind is int else "numbers"
            raise ValueError(f"{tokens[0].value!r} is not {what} with commas between.") from None

    return Parameter(
        converter=convert,
        n_tokens=1,
        accepts_keys=False,
        allow_leading_hyphen=True,
        allow_repeating=False,
        metavar="N[,N...]",
    )


def _writable(_: Any, path: Path | None) -> None:
    if path is not None:
        check_file(path)


_PREPROCESSING = Group(
    "Preprocessing",
    help="A foreign model gets (pixel * scale - mean) / std, for pixels in [0, 1]. The defaults "
    "are 1, 0 and 1.",
)
_PER_CHANNEL = Parameter(
    help="One value, or one a channel.",
    show_default=False,
    group=_PREPROCESSING,
)

Data = Annotated[str, Parameter(help="Labelled samples: a file, a folder or a data set's name.")]
Eps = Annotated[
    str,
    Parameter(
        help="How far an attacker may move each value, such as 0.1 or 8/255. Pixels span 0 to 1.",
        allow_leading_hyphen=True,
    ),
]
Bounds = Annotated[
    str | None,
    Parameter(
        help="For data other than images. LOW,HIGH keeps eps in the data's units; 'data' takes "
        "each feature's range from the training data, and eps is a fraction of it.",
        allow_leading_hyphen=True,
    ),
]
Limit = Annotated[
    int | None,
    Parameter(help="Use only the first N test samples.", validator=validators.Number(gte=1)),
]
Scale = Annotated[float, Parameter(help="255 for a model that takes bytes.", group=_PREPROCESSING)]
Mean = Annotated[tuple[float, ...], number_list(float), _PER_CHANNEL]
Std = Annotated[tuple[float, ...], number_list(float), _PER_CHANNEL]
Seed = Annotated[
    int, Parameter(help="Seeds every random choice.", validator=validators.Number(gte=0, lt=2**32))
]
Epochs = Annotated[float | None, Parameter(help="Train for this many passes over the data.")]
Minutes = Annotated[float | None, Parameter(help="Fit the whole training schedule into this time.")]
FalseAlarms = Annotated[
    float, Parameter(help="The share of clean inputs that the detector may flag.")
]
Json = Annotated[
    Path | None, Parameter(help="Also write the result to this JSON file.", validator=_writable)
]
"""Checked as the command line is read, before any long work."""


def save_json(path: Path | None, result: Any) -> None:
    if path is not None:
        write_json(path, result)


def printable(text: object) -> str:
    """Control characters, which a terminal would obey, are spelled out."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def say(*lines: object) -> None:
    for line in lines:
        print(printable(line))


def table(rows: Iterable[Sequence[object]]) -> None:
    """Prints rows of equal length in aligned columns."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
