"""The commands that span stages."""

import lazy_loader

# `harden` and `demo` load PyTorch, which `predict` and `inspect` do without.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
