from pathlib import Path

import mantlet
from mantlet.cli.common import Json, Seed, save_json, say, table


def cpa(folder: Path, /, *, traces: int = 1_000, seed: Seed = 0, json: Json = None) -> int:
    """Try to recover first-layer weights from simulated power traces.

    Args:
        folder: A folder that compile wrote for cortex-m4 or cortex-m0.
        traces: How many the attacker gets.
    """
    result = mantlet.cpa(folder, traces, seed=seed)
    save_json(json, result)
    say(
        f"The attack recovered {result.recovered} of {len(result.weights)} weights of layer "
        f"{result.layer} from {result.traces:,} traces (correlation {result.correlation:.2f})."
    )
    table([("Weights", *result.weights), ("Guesses", *result.guesses)])
    return 1 if result.recovered else 0
