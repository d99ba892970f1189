"""Harden a small neural network against adversarial inputs and power analysis."""

import os
from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Unless told before it starts, onnxruntime reports usage to its maker. mantlet works offline.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# Resolved on first use, so that `import mantlet` loads no heavy library.
_HOMES = {
    "InputError": "errors",
    "load_data": "data",
    "load": "network",
    "inspect": "pipeline",
    "predict": "pipeline",
    "compile": "masking",
    "leakage": "side_channel",
    "cpa": "side_channel",
    "tvla": "side_channel",
    "evaluate": "evaluation",
    "train": "training",
    "explain": "training",
    "guard": "detection",
    "harden": "pipeline",
    "demo": "pipeline",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'mantlet' has no attribute {name!r}")
    return getattr(import_module(f"mantlet.{_HOMES[name]}"), name)
