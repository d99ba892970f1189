from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import mantlet
from mantlet.cli.common import READING, Json, save_json, say, sharing, table
from mantlet.cli.evaluate import show_guard

if TYPE_CHECKING:
    from mantlet.detection import Guard


@sharing(*READING, "eps", "false_alarms", "limit", "seed")
def guard(
    model: Path,
    /,
    *,
    out: Path,
    method: str = "compact",
    memory: str | None = None,
    latency: float | None = None,
    device: str | None = None,
    json: Json = None,
    **shared: Any,
) -> None:
    """Add a detector of adversarial inputs to a model.

    Args:
        model: The model file to guard.
        out: The ONNX file to write, with the outputs logits, score and flag.
        method: compact, the best small detectors; nic, on the best layers; or full-nic, on all.
        memory: The most that the detector may add to the file, such as 8k. For compact, 32k.
        latency: The most microseconds that it may add at batch 1, as measured on this machine.
        device: The part that the masked firmware of the guarded model must fit.
    """
    result = mantlet.guard(
        model, out=out, method=method, memory=memory, latency=latency, device=device, **shared
    )
    save_json(json, result)
    show(result)
    counts = Counter(part.kind for part in result.detectors)
    kinds = ", ".join(kind if n == 1 else f"{n} {kind}s" for kind, n in counts.items())
    say(f"Wrote {out}; the detector ({kinds}) adds {result.bytes_added / 1000:,.1f} kB")


def show(result: "Guard") -> None:
    rows = [
        ("Test inputs", "Count", "Flagged"),
        ("Clean", f"{result.samples:,}", f"{result.false_alarms:.1%}"),
    ]
    copies = {"Sensor noise": result.noisy_false_alarms, "JPEG": result.jpeg_false_alarms}
    rows += [(k, f"{result.samples:,}", f"{v:.1%}") for k, v in copies.items() if v is not None]
    for found in result.detection:
        rate = "-" if found.detection_rate is None else f"{found.detection_rate:.1%}"
        rows.append((f"Successful {found.attack}", f"{found.successful:,}", rate))
    table(rows)
    show_guard(result.informed)
    say(*result.limits)
