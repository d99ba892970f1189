"""The commands that span stages."""

from typing import Any

from mantlet.pipeline.inspection import Inspection, inspect
from mantlet.pipeline.prediction import Prediction, predict

__all__ = ["Inspection", "Prediction", "demo", "harden", "inspect", "predict"]


def __getattr__(name: str) -> Any:
    """`harden` and `demo` load PyTorch, which `predict` and `inspect` do without."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import mantlet.pipeline.hardening as hardening

    return getattr(hardening, name)
