"""Compiles a network to fixed point on two shares, as C and Thumb assembly."""

from mantlet.masking.compiler import build, compile
from mantlet.masking.costs import LayerCost, layer_costs
from mantlet.masking.devices import DEVICES, find_device
from mantlet.masking.fitting import Footprint, footprint
from mantlet.masking.folder import Compiled, Firmware, open_compiled
from mantlet.masking.integer_model import Fidelity, IntegerModel, quantise
from mantlet.masking.lowering import unsupported

__all__ = [
    "DEVICES",
    "Compiled",
    "Fidelity",
    "Firmware",
    "Footprint",
    "IntegerModel",
    "LayerCost",
    "build",
    "compile",
    "find_device",
    "footprint",
    "layer_costs",
    "open_compiled",
    "quantise",
    "unsupported",
]
