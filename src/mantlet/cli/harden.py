from pathlib import Path
from textwrap import wrap
from typing import TYPE_CHECKING, Literal

import mantlet
from mantlet.cli.common import (
    Bounds,
    Data,
    Epochs,
    Eps,
    FalseAlarms,
    Json,
    Limit,
    Mean,
    Minutes,
    Scale,
    Seed,
    Std,
    save_json,
    say,
)

if TYPE_CHECKING:
    from mantlet.report import Hardening


def harden(
    model: Path | None = None,
    /,
    *,
    data: Data,
    eps: Eps,
    out: Path,
    device: str | None = None,
    public_input: bool = False,
    weights: Literal["ram", "flash"] = "ram",
    epochs: Epochs = None,
    minutes: Minutes = None,
    false_alarms: FalseAlarms = 0.05,
    max_loss: float | None = None,
    traces: int | None = None,
    bounds: Bounds = None,
    limit: Limit = None,
    scale: Scale = 1.0,
    mean: Mean = (0.0,),
    std: Std = (1.0,),
    seed: Seed = 0,
    json: Json = None,
) -> int:
    """Run every stage: train, compile, evaluate, guard, test for leaks, report.

    Args:
        model: Start from this model. Without one, a new network is trained.
        out: The folder for the models, the firmware and the report.
        device: The part that the firmware must fit. For a new network, stm32f407 unless given.
        public_input: Handle the input in the clear. Its leak test is waived.
        weights: With flash they take no RAM, and leak. Their leak test is waived.
        max_loss: The points of accuracy that fixed point may cost, as for compile.
        traces: For each leak test, as for leakage. Lifts its time budget.
    """
    result = mantlet.harden(
        model,
        data=data,
        eps=eps,
        out=out,
        device=device,
        public_input=public_input,
        weights=weights,
        epochs=epochs,
        minutes=minutes,
        false_alarms=false_alarms,
        max_loss=max_loss,
        traces=traces,
        bounds=bounds,
        limit=limit,
        scale=scale,
        mean=mean,
        std=std,
        seed=seed,
    )
    return conclude(result, out, json)


def conclude(result: "Hardening", out: Path, json: Path | None) -> int:
    save_json(json, result)
    for verdict in result.verdicts:
        say("", f"{verdict.topic}: {verdict.headline}")
        say(*(f"  {line}" for line in wrap(verdict.detail, 78)))
    say("", f"Wrote {out}. Open {out / 'report.html'} for the evidence and its limits.")
    return 0 if result.leakage.leaks is False else 1
