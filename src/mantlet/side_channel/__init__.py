"""Leakage tests, on simulated and on measured traces."""

import lazy_loader

# `tvla` does without the simulator.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
