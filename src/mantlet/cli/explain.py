from pathlib import Path

import mantlet
from mantlet.cli.common import (
    Bounds,
    Data,
    Epochs,
    Eps,
    Json,
    Limit,
    Mean,
    Minutes,
    Scale,
    Seed,
    Std,
    save_json,
    say,
    table,
)


def explain(
    model: Path,
    /,
    *,
    data: Data,
    eps: Eps,
    out: Path | None = None,
    epochs: Epochs = None,
    minutes: Minutes = None,
    bounds: Bounds = None,
    limit: Limit = None,
    scale: Scale = 1.0,
    mean: Mean = (0.0,),
    std: Std = (1.0,),
    seed: Seed = 0,
    json: Json = None,
) -> None:
    """Estimate a model's causal features, classify them under attack, and draw them.

    Args:
        model: A model file. It is not changed.
        out: A folder for the chart and the features' pictures.
    """
    options = {name: value for name, value in locals().items() if name != "json"}
    result = mantlet.explain(**options)
    save_json(json, result)
    say(f"Features of {result.layer}, on {result.samples:,} test samples")
    rows = [
        (name, *(f"{share:.1%}" for share in of.values())) for name, of in result.accuracy.items()
    ]
    table([("Attack", *result.accuracy["PGD"]), *rows])
    say(
        f"The order CF < Adv < CC < AC {'holds' if result.order_holds else 'does not hold'}.",
        "Only Adv is a robust accuracy. The others start from the clean sample's features, which "
        f"alone give {result.clean_accuracy:.1%}.",
        f"Wrote {out}" if out else "Give --out for the pictures.",
    )
