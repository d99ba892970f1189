"""Every choice that shapes a training run, from options or from a TOML file."""

import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from difflib import get_close_matches
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from mantlet.errors import InputError
from mantlet.evaluation.chosen import name_of
from mantlet.output import MARK
from mantlet.results import check_format
from mantlet.training.architectures import ARCHITECTURES
from mantlet.training.augmentation import AUGMENTATIONS
from mantlet.training.causal import REGRESSIONS
from mantlet.training.defences import DEFENCES, Defence, defence_of
from mantlet.training.heads import HEADS
from mantlet.training.inputs import chosen
from mantlet.training.layers import ACTIVATIONS
from mantlet.training.optimisers import OPTIMISERS

RECIPE_FORMAT = 1
LAYER_SETTINGS = "arch", "width", "widths", "activation", "threshold"

_LARGEST = 1_000_000
_NAMES: dict[str, Mapping[str, Any]] = {
    "arch": ARCHITECTURES,
    "activation": ACTIVATIONS,
    "head": HEADS,
    "defence": DEFENCES,
    "regression": REGRESSIONS,
    "augment": AUGMENTATIONS,
    "optimiser": OPTIMISERS,
}
_LISTS = "widths", "beta", "augment"
_SWITCHES = "threshold", "cafe"
_WHOLE = "widths", "attack_steps", "batch_size", "seed"
_MAY_BE_ZERO = "beta", "tradeoff", "decay", "eps_warm_up", "seed"


@dataclass(frozen=True)
class Recipe:
    """None leaves a choice to mantlet. docs/train.md explains each."""

    arch: str | None = None
    width: float | None = None
    widths: tuple[int, ...] | None = None
    activation: str | None = None
    threshold: bool | None = None
    head: str | None = None
    beta: tuple[float, ...] | None = None
    defence: str | Callable[..., Any] | None = None
    tradeoff: float | None = None
    attack_steps: int | None = None
    step_size: float | None = None
    overshoot: float | None = None
    eps_warm_up: float | None = None
    cafe: bool = False
    regression: str | None = None
    augment: tuple[str, ...] | None = None
    optimiser: str | None = None
    rate: float | None = None
    decay: float | None = None
    batch_size: int | None = None
    epochs: float | None = None
    minutes: float | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        for name, value in self.given().items():
            if name in _LISTS:
                items = tuple(value) if isinstance(value, list | tuple) else (value,)
                object.__setattr__(self, name, () if items == ("none",) else items)
            for item in getattr(self, name) if name in _LISTS else [value]:
                _check(name, item)
        if self.epochs is not None and self.minutes is not None:
            raise InputError("give --epochs or --minutes, not both")
        if self.regression and not self.cafe:
            raise InputError("--regression is a part of --cafe")
        if self.beta == ():
            raise InputError("--beta needs a value")

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> "Recipe":
        known = [field.name for field in fields(cls)]
        for name in settings.keys() - set(known):
            hint = "".join(f"; did you mean {near}?" for near in get_close_matches(name, known, 1))
            raise InputError(f"training has no setting {name!r}{hint}")
        return cls(**{name: value for name, value in settings.items() if value is not None})

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def described(self) -> dict[str, Any]:
        """As JSON can hold it."""
        own = {"defence": name_of(self.defence)} if callable(self.defence) else {}
        return self.given() | own

    @property
    def method(self) -> type[Defence]:
        if not callable(self.defence):
            return DEFENCES[self.defence or "adv"]
        return self.defence if isinstance(self.defence, type) else defence_of(self.defence)


def option(name: str) -> str:
    return "--" + name.replace("_", "-")


def _check(name: str, value: Any) -> None:
    if name == "defence" and callable(value):
        if isinstance(value, type) and not issubclass(value, Defence):
            raise InputError(f"the class {value.__name__} must derive from training.Defence")
        return
    if name in _NAMES:
        chosen(option(name), value if isinstance(value, str) else repr(value), _NAMES[name])
    elif name in _SWITCHES:
        if not isinstance(value, bool):
            raise InputError(f"{name} must be true or false, not {value!r}")
    else:
        kind, noun = (Integral, "a whole number") if name in _WHOLE else (Real, "a number")
        most = {"seed": 2**32 - 1, "eps_warm_up": 0.7}.get(name, _LARGEST)
        is_number = isinstance(value, kind) and not isinstance(value, bool)
        if not is_number or not 0 <= value <= most or not (value or name in _MAY_BE_ZERO):
            least = "0 or more" if name in _MAY_BE_ZERO else "above 0"
            raise InputError(
                f"{option(name)} must be {noun}, {least} and at most {most:,}, not {value!r}"
            )


def read_recipe(path: str | Path) -> dict[str, Any]:
    """The file's settings, under the names of `train`'s arguments. Paths start at its folder."""
    path = Path(path)
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"{path}: the recipe cannot be opened: {error.strerror}") from error
    except ValueError as error:
        raise InputError(f"{path} is not a TOML recipe in UTF-8: {error}") from error
    settings = {name.replace("-", "_"): value for name, value in table.items()}
    check_format(path, settings.pop(MARK, RECIPE_FORMAT), RECIPE_FORMAT)
    for name in "data", "from", "out":
        if not isinstance(text := settings.get(name, ""), str):
            raise InputError(f"{path}: {name} must be text in quotes, not {text!r}")
        # A data set's name stays a name, unless a file beside the recipe has it.
        if text and (name != "data" or (path.parent / text).exists()):
            settings[name] = path.parent / text
    if "from" in settings:
        settings["from_model"] = settings.pop("from")
    return settings
