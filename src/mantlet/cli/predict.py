from pathlib import Path
from typing import Any

import mantlet
from mantlet.cli.common import READING, Json, save_json, say, sharing


@sharing(*READING, "limit")
def predict(model: Path, /, *, json: Json = None, **shared: Any) -> None:
    """Run a model file or a compiled folder on the test data.

    Args:
        model: A model file, or a folder that compile wrote.
    """
    result = mantlet.predict(model, **shared)
    save_json(json, result)
    say(f"Accuracy {result.accuracy:.2%} on {result.samples:,} test samples")
    if result.flags is not None:
        say(f"The detector flags {result.flags.mean():.2%} of them")
