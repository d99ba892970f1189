from pathlib import Path

import mantlet
from mantlet.cli.common import Bounds, Data, Json, Limit, Mean, Scale, Std, save_json, say


def predict(
    model: Path,
    /,
    *,
    data: Data,
    bounds: Bounds = None,
    limit: Limit = None,
    scale: Scale = 1.0,
    mean: Mean = (0.0,),
    std: Std = (1.0,),
    json: Json = None,
) -> None:
    """Run a model file or a compiled folder on the test data.

    Args:
        model: A model file, or a folder that compile wrote.
    """
    result = mantlet.predict(
        model, data, bounds=bounds, limit=limit, scale=scale, mean=mean, std=std
    )
    save_json(json, result)
    say(f"Accuracy {result.accuracy:.2%} on {result.samples:,} test samples")
    if result.flags is not None:
        say(f"The detector flags {result.flags.mean():.2%} of them")
