from pathlib import Path

import mantlet
from mantlet.cli.common import Json, Seed
from mantlet.cli.harden import conclude


def demo(*, out: Path = Path("mantlet-demo"), seed: Seed = 0, json: Json = None) -> int:
    """Harden a digit classifier on bundled data, offline.

    Args:
        out: The folder for the models, the firmware and the report.
    """
    return conclude(mantlet.demo(out, seed=seed), out, json)
