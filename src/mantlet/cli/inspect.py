from json import dumps
from pathlib import Path

import mantlet
from mantlet.cli.common import Bounds, Json, save_json, say, table


def inspect(
    model: Path, /, *, data: str | None = None, bounds: Bounds = None, json: Json = None
) -> None:
    """Show a model's layers and size, and what each stage can do with it.

    Args:
        model: A model file, or a folder that compile wrote.
        data: Samples that give the input's shape, for a model that leaves it open.
    """
    from mantlet.network.ops import show_shape

    result = mantlet.inspect(model, data, bounds=bounds)
    save_json(json, result)
    rows = [("Layer", "Operator", "Output", "Parameters")]
    rows.append(("input", "", show_shape(result.input_shape), ""))
    for layer in result.layers:
        count = f"{layer.parameters:,}" if layer.parameters else ""
        rows.append((layer.name, layer.operator, show_shape(layer.shape), count))
    table(rows)
    say(
        "",
        f"{result.classes:,} classes, {result.parameters:,} parameters, "
        f"{result.multiplications:,} multiplications an inference",
    )
    if result.provenance:
        say(f"Made by mantlet: {dumps(result.provenance, ensure_ascii=False)}")
    say("")
    table(result.stages.items())
