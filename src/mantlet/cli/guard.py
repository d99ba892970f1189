from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import mantlet
from mantlet.cli.common import (
    Bounds,
    Data,
    Eps,
    FalseAlarms,
    Json,
    Limit,
    Mean,
    Scale,
    Seed,
    Std,
    save_json,
    say,
    table,
)

if TYPE_CHECKING:
    from mantlet.detection import Guard


def guard(
    model: Path,
    /,
    *,
    data: Data,
    eps: Eps,
    out: Path,
    false_alarms: FalseAlarms = 0.05,
    bounds: Bounds = None,
    limit: Limit = None,
    scale: Scale = 1.0,
    mean: Mean = (0.0,),
    std: Std = (1.0,),
    seed: Seed = 0,
    json: Json = None,
) -> None:
    """Add a detector of adversarial inputs to a model.

    Args:
        model: The model file to guard.
        out: The ONNX file to write, with the outputs logits, score and flag.
    """
    result = mantlet.guard(
        model,
        data,
        eps,
        out,
        false_alarms=false_alarms,
        bounds=bounds,
        limit=limit,
        scale=scale,
        mean=mean,
        std=std,
        seed=seed,
    )
    save_json(json, result)
    show(result)
    say(f"Wrote {out}; the detector adds {result.bytes_added / 1000:,.0f} kB")


def show(result: Guard) -> None:
    rows = [
        ("Test inputs", "Count", "Flagged"),
        ("Clean", f"{result.samples:,}", f"{result.false_alarms:.1%}"),
    ]
    if result.noisy_false_alarms is not None:
        rows.append(("Sensor noise", f"{result.samples:,}", f"{result.noisy_false_alarms:.1%}"))
    for found in result.detection:
        rate = "-" if found.detection_rate is None else f"{found.detection_rate:.1%}"
        rows.append((f"Successful {found.attack}", f"{found.successful:,}", rate))
    table(rows)
    say(*result.limits)
