"""Attacks that the caller names. They meet the model as it is, as in the papers that use them."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Generator, Tensor

from mantlet import attacks
from mantlet.attacks.loop import Model
from mantlet.attacks.threat import Threat, per_row
from mantlet.errors import InputError
from mantlet.evaluation.ledger import Ledger

Attack = Callable[[Model, Tensor, Tensor, Threat], Tensor]

CASCADE = "cascade"
"""The name of the default search, for running it ahead of other attacks."""

ATTACKS: dict[str, Callable[..., Tensor]] = {
    "fgsm": lambda *problem, stop, seed: attacks.fgsm(*problem, seed=seed),
    "pgd": attacks.pgd,
    "cw": attacks.cw,
    "apgd-ce": attacks.apgd,
    "apgd-dlr": partial(attacks.apgd, loss=attacks.dlr),
    "apgd-t": attacks.apgd_targeted,
    "fab": attacks.fab,
    "square": attacks.square,
    "transfer": attacks.transfer,
}


def listed(attack: str | Attack | Sequence[str | Attack]) -> list[str | Attack]:
    return [attack] if isinstance(attack, str) or callable(attack) else list(attack) or [CASCADE]


def choose(
    chosen: Sequence[str | Attack], source: Model | None
) -> dict[str, Callable[..., Tensor]]:
    """By name; each takes `(model, x, goal, threat, stop=, seed=)`. A source implies transfer."""
    table: dict[str, Callable[..., Tensor]] = {}
    for attack in chosen:
        if callable(attack):
            check_arguments(attack, "an attack", "model", "x", "y", "threat")
            name = name_of(attack)
            table[f"{name} {len(table) + 1}" if name in table else name] = partial(_own, attack)
        elif attack in ATTACKS:
            table[attack] = ATTACKS[attack]
        elif attack != CASCADE:
            names = ", ".join([CASCADE, *ATTACKS])
            raise InputError(f"there is no attack {attack!r}; choose from {names}")
    if source is not None:
        table["transfer"] = partial(attacks.transfer, source=source)
    elif "transfer" in chosen:
        raise InputError("the transfer attack needs a model to take gradients from: give --source")
    return table


def name_of(function: Any) -> str:
    """Of a user's function, `partial`, class or callable object."""
    function = function.func if isinstance(function, partial) else function
    return getattr(function, "__name__", type(function).__name__).strip("<>")


def check_arguments(function: Callable[..., Any], role: str, *names: str) -> None:
    try:
        inspect.signature(function).bind(*names)
    except TypeError as error:
        raise InputError(
            f"{role} is a function of ({', '.join(names)}), and {name_of(function)} is not: {error}"
        ) from None


def _own(attack: Attack, model: Model, x: Tensor, goal: Tensor, threat: Threat, **_: Any) -> Tensor:
    points = attack(model, x.clone(), goal[:, 0].clone(), threat)
    if not isinstance(points, Tensor) or points.shape != x.shape:
        raise InputError(f"an attack must return a tensor of its input's shape, {tuple(x.shape)}")
    return points


def run_attack(
    attack: Callable[..., Tensor],
    model: Model,
    ledger: Ledger,
    rows_a_batch: int,
    generator: Generator,
    tick: Callable[[float], None],
) -> None:
    """On every unbroken sample."""
    samples = torch.from_numpy((~ledger.broken).nonzero()[0])
    for start in range(0, len(samples), rows_a_batch):
        rows = samples[start : start + rows_a_batch]
        x = torch.from_numpy(ledger.x[rows.numpy()]).to(generator.device)
        goal = torch.stack([torch.from_numpy(ledger.y)[rows], rows], 1).to(generator.device)
        points = attack(model, x, goal, ledger.threat, stop=ledger.stop, seed=generator).detach()
        # A closest example lies on the boundary, where rounding may undo it: try it at full
        # length too. A user's attack gets no such help, since they may be measuring it.
        if getattr(attack, "func", None) is not _own:
            length = per_row(ledger.threat.around(x).distance(points), x).clamp(min=1e-6)
            ledger.offer(rows, x + (points - x) / length)
        ledger.offer(rows, points)
        tick(len(rows) / len(samples))
