from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

import mantlet
from mantlet.cli.common import (
    Bounds,
    Data,
    Epochs,
    Json,
    Mean,
    Minutes,
    Scale,
    Seed,
    Std,
    number_list,
    save_json,
    say,
    table,
)


def train(
    *,
    data: Data,
    out: Path,
    eps: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None,
    from_model: Annotated[Path | None, Parameter(name="--from")] = None,
    arch: str | None = None,
    widths: Annotated[tuple[int, ...] | None, number_list(int)] = None,
    activation: str | None = None,
    defence: str = "adv",
    epochs: Epochs = None,
    minutes: Minutes = None,
    bounds: Bounds = None,
    scale: Scale = 1.0,
    mean: Mean = (0.0,),
    std: Std = (1.0,),
    seed: Seed = 0,
    json: Json = None,
) -> None:
    """Train a robust model, or make one of yours robust.

    Args:
        out: The ONNX file to write.
        eps: The attack to train against, such as 0.1 or 8/255. Pixels span 0 to 1.
        from_model: Start from this model's layers and weights.
        arch: mlp, the default: dense layers whose masked firmware fits an STM32F407.
        widths: Hidden layers of these widths, such as 128,64, on the input at full size.
        activation: relu (the default), sigmoid or tanh.
        defence: adv trains on PGD examples; none trains on clean data.
    """
    result = mantlet.train(
        data,
        eps,
        out,
        from_model=from_model,
        arch=arch,
        widths=widths,
        activation=activation,
        defence=defence,
        epochs=epochs,
        minutes=minutes,
        bounds=bounds,
        scale=scale,
        mean=mean,
        std=std,
        seed=seed,
    )
    save_json(json, result)
    say(
        f"Trained {result.parameters:,} parameters for {round(result.epochs, 2):g} epochs "
        f"in {result.seconds:.0f} s"
    )
    rows = [(f"{result.validation.samples:,} validation samples", "Clean", "Under PGD")]
    for name, point in ("Before", result.given), ("Trained", result.validation):
        if point:
            robust = "-" if point.robust_accuracy is None else f"{point.robust_accuracy:.1%}"
            rows.append((name, f"{point.clean_accuracy:.1%}", robust))
    table(rows)
    say(f"Wrote {out}; `mantlet evaluate` measures it on test data")
