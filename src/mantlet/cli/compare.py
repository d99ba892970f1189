from pathlib import Path
from typing import Any

import mantlet
from mantlet.cli.common import READING, Json, save_json, say, sharing


@sharing(*READING, "eps", "epochs", "minutes", "effort", "attack", "limit", "seed")
def compare(
    model: Path | None = None,
    /,
    *,
    defences: str = "none,adv,trades",
    out: Path | None = None,
    runs: int = 3,
    arch: str | None = None,
    width: float | None = None,
    json: Json = None,
    **shared: Any,
) -> None:
    """Train one model under several defences, and show which differences are noise.

    Args:
        model: Every run starts from this model. Without one, a new network is trained.
        defences: Names as for train, with commas between.
        out: A folder that keeps every finished run. Repeating the command does only the rest.
        runs: How many seeds each defence is trained from.
        arch: The new network, as for train.
        width: A factor on the size of its layers.
    """
    names = [name.strip() for name in defences.split(",")]
    result = mantlet.compare(
        model, defences=names, out=out, runs=runs, arch=arch, width=width, **shared
    )
    save_json(json, result)
    say(*str(result).split("\n"))
