"""A detector of adversarial inputs: fused into the model's ONNX graph, or run beside it."""

import lazy_loader

# Fitting needs PyTorch, and a device that only runs a `Monitor` does not.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
