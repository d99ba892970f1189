"""Harden a small neural network against adversarial inputs and power analysis."""

import os

import lazy_loader

__version__ = "0.1.0"

# Unless told before it starts, onnxruntime reports usage to its maker. mantlet works offline.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# The names in __init__.pyi are imported on first use, so that this loads no heavy library.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
