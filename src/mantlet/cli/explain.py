from pathlib import Path
from typing import Any

import mantlet
from mantlet.cli.common import READING, Json, save_json, say, sharing, table


@sharing(*READING, "eps", "epochs", "minutes", "limit", "seed")
def explain(model: Path, /, *, out: Path | None = None, json: Json = None, **shared: Any) -> None:
    """Estimate a model's causal features, classify them under attack, and draw them.

    Args:
        model: A model file. It is not changed.
        out: A folder for the chart and the features' pictures.
    """
    result = mantlet.explain(model, out=out, **shared)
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
