"""A tiny model around each gadget, so that each can be leak-tested over many traces."""

import numpy as np

from mantlet.data.dataset import Domain
from mantlet.masking.coding import InputCoding
from mantlet.masking.gadgets import Gadget, Linear, Maximum, Product, Rescale, Sum
from mantlet.masking.integer_model import Fidelity, IntegerModel
from mantlet.masking.program import Axis, Convolution, Elementwise, Grid, Program
from mantlet.network import Builder, ops

_INPUTS = 6
_SUMS = (-(1 << 29), 1 << 29)

_GADGETS: dict[str, Gadget] = {
    "linear": Linear((3, -1), 5),
    "sum": Sum(),
    "product": Product(),
    "maximum": Maximum(32),
    "truncate": Rescale.clamping(_SUMS, shift=14, low=-(1 << 16), bits=17),
    "relu": Rescale.clamping(_SUMS, shift=14, low=0, bits=16),
    "clamp": Rescale.clamping(_SUMS, shift=10, low=-(1 << 11), bits=12),
    "label": Rescale(shift=0, bits=4, width=32, factor=-1),
}
SPECIMENS = ("dense", "depthwise", *_GADGETS)


def specimen(name: str) -> IntegerModel:
    """Six inputs and a layer of weights, then the gadget. The "label" is its first result.

    Every specimen also refreshes its weights, and has a whole tile of rows and a short one.
    """
    rng, program = np.random.default_rng(0), Program(_INPUTS, levels=1 << 8)
    largest = 1 << (7 if name == "product" else 18)
    shape = (_INPUTS, 1, 1 if name in ("depthwise", "product") else _INPUTS)
    weights = rng.integers(-largest, largest, shape, endpoint=True)
    bias = -weights.sum((1, 2)) << 7
    last = program.append(Convolution(name, (0,), Grid(Axis(), Axis(), _INPUTS), weights, bias))
    if gadget := _GADGETS.get(name):
        sources, starts = (last,) * gadget.arity, (0, _INPUTS // 2)[: gadget.arity]
        last = program.append(Elementwise(name, sources, gadget, _INPUTS // 2, starts))
    program.scores = last
    not_negative = Linear(constant=-program.bounds[last][0])
    program.append(Elementwise("result", (last,), not_negative, 1, (0,)))
    coding = InputCoding(Domain.pixels((1, 1, _INPUTS)))
    stand_in = Builder((1, 1, _INPUTS))
    stand_in.add(ops.Reshape((_INPUTS,)))
    examples = rng.integers(0, coding.levels, (2, _INPUTS), np.int32)
    return IntegerModel(
        stand_in.network, coding, program, None, None, Fidelity(0, 0, 0, 0, 0), examples
    )
