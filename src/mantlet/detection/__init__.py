"""A detector of adversarial inputs: fused into the model's ONNX graph, or run beside it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mantlet.detection.runtime import Monitor, Verdict

if TYPE_CHECKING:
    from mantlet.detection.calibration import check_false_alarms
    from mantlet.detection.fit import FALSE_ALARMS, guard
    from mantlet.detection.result import Guard

__all__ = ["FALSE_ALARMS", "Guard", "Monitor", "Verdict", "check_false_alarms", "guard"]

# Resolved on first use: fitting needs PyTorch, and a device that only runs a `Monitor` does not.
_HOMES = {
    "FALSE_ALARMS": "fit",
    "guard": "fit",
    "Guard": "result",
    "check_false_alarms": "calibration",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
