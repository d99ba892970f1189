"""The options that commands share, and printing that keeps users' text as text."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Group, Parameter, Token, validators

from mantlet import workers
from mantlet.output import check_file, write_json
from mantlet.results import aligned, printable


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
    if path is not None and workers.current().is_first:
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
Effort = Annotated[
    Literal["quick", "default", "thorough"],
    Parameter(help="How long to search for adversarial examples and certificates."),
]
Attack = Annotated[
    tuple[str, ...],
    Parameter(
        help="Run this attack in place of the cascade, such as pgd, apgd-ce or square. May be "
        "repeated, and 'cascade' keeps it.",
        show_default=False,
    ),
]
Json = Annotated[
    Path | None, Parameter(help="Also write the result to this JSON file.", validator=_writable)
]
"""Checked as the command line is read, before any long work."""


def _shared(
    *,
    data: Data,
    eps: Eps,
    epochs: Epochs = None,
    minutes: Minutes = None,
    false_alarms: FalseAlarms = 0.05,
    effort: Effort = "default",
    attack: Attack = (),
    bounds: Bounds = None,
    limit: Limit = None,
    scale: Scale = 1.0,
    mean: Mean = (0.0,),
    std: Std = (1.0,),
    seed: Seed = 0,
) -> None:
    """The options that `sharing` gives out, with the defaults that --help shows."""


SHARED = inspect.signature(_shared).parameters
READING = "data", "bounds", "scale", "mean", "std"
"""For a command that reads a model and its data."""


def sharing(*names: str) -> Callable[[Any], Any]:
    """Gives a command these shared options. Those that the user sets arrive in its `**shared`."""

    def place(option: inspect.Parameter) -> tuple[int, bool]:
        return option.kind, option.default is not option.empty

    def decorate(command: Any) -> Any:
        signature = inspect.signature(command)
        *own, _ = signature.parameters.values()
        shared = sorted((SHARED[name] for name in names), key=list(SHARED.values()).index)
        needed = [option for option in shared if option.default is option.empty]
        ordered = sorted([*needed, *own, *shared[len(needed) :]], key=place)
        ordered.sort(key=lambda option: option.name == "json")
        command.__signature__ = signature.replace(parameters=ordered)
        return command

    return decorate


def save_json(path: Path | None, result: Any) -> None:
    if path is not None and workers.current().is_first:
        write_json(path, result)


def say(*lines: object) -> None:
    for line in lines if workers.current().is_first else ():
        print(printable(line))


def table(rows: Iterable[Sequence[object]]) -> None:
    say(*aligned(rows))
