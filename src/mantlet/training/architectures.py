"""Networks to train from scratch. An architecture is a function in `ARCHITECTURES`."""

import math
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mantlet.data import Dataset, Domain
from mantlet.errors import InputError
from mantlet.masking import footprint
from mantlet.network import Builder, Network
from mantlet.network.ops import Affine, AveragePool, Dense, Op, Relu, Reshape, Sigmoid, Tanh
from mantlet.progress import log
from mantlet.training.holdout import hold_out

DEFAULT_DEVICE = "stm32f407"
ACTIVATIONS: dict[str, type[Op]] = {"relu": Relu, "sigmoid": Sigmoid, "tanh": Tanh}

_POOLED_VALUES = 256
_WIDTHS = range(128, 7, -4)
_MOST_PARAMETERS = 100_000_000
_VALUES_FOR_STATISTICS = 2_000_000


@dataclass(frozen=True)
class Design:
    """What the user asked of an architecture."""

    widths: Sequence[int] | None = None
    """None leaves the size to the architecture, which then fits `device`."""
    activation: str = "relu"
    device: str = DEFAULT_DEVICE
    firmware: Mapping[str, Any] = field(default_factory=dict)
    """Options of `compile` that change what fits."""
    seed: int = 0


def mlp(dataset: Dataset, design: Design) -> Network:
    """Dense layers. Left to size itself, it pools images and takes the widest pair that fits.

    With RAM for some 23,000 weights, depth and width are worth more than resolution.
    """
    if design.widths is not None:
        return _dense(_stem(dataset, pool=False), design.widths, dataset, design)

    stem = _stem(dataset, pool=True)

    def of_width(width: int) -> Network:
        return _dense(deepcopy(stem), (width, max(width * 3 // 16 * 4, 8)), dataset, design)

    place = bisect_left(_WIDTHS, True, key=lambda w: _fits(of_width(w), dataset.domain, design))
    if place == len(_WIDTHS):
        log.warning("On samples of this size, no masked network fits the %s.", design.device)
        return of_width(_WIDTHS[0])
    return of_width(_WIDTHS[place])


ARCHITECTURES: dict[str, Callable[[Dataset, Design], Network]] = {"mlp": mlp}


def without_standardiser(network: Network) -> Network:
    """Folds the scaling of an image into the dense layer that follows, once training is over."""
    nodes: list[Any] = list(network.nodes)
    kinds = [type(node.op) for node in nodes]
    at = kinds.index(Affine) if Affine in kinds else len(kinds)
    if kinds[at : at + 3] != [Affine, Reshape, Dense]:
        return network
    affine, flat, dense = nodes[at : at + 3]
    scale, shift = (np.broadcast_to(a, affine.shape).ravel() for a in affine.op.arrays().values())
    folded = Dense(dense.op.weight * scale, dense.op.bias + dense.op.weight @ shift)
    nodes[at : at + 3] = replace(flat, inputs=affine.inputs), replace(dense, op=folded)
    return replace(network, nodes=tuple(nodes))


def _fits(network: Network, domain: Domain, design: Design) -> bool:
    try:
        footprint(network, None, design.device, domain, **design.firmware)
    except InputError:
        return False
    return True


def _stem(dataset: Dataset, pool: bool) -> Builder:
    """Brings a sample to a flat vector of about unit size."""
    builder, is_image = Builder(dataset.shape), dataset.domain.is_image
    side = math.ceil(math.sqrt(math.prod(dataset.shape) / _POOLED_VALUES))
    if pool and is_image and side > 1:
        window = min(side, dataset.shape[1]), min(side, dataset.shape[2])
        builder.add(AveragePool(window, window))
    seen, _ = hold_out(dataset.train, max(_VALUES_FOR_STATISTICS // math.prod(dataset.shape), 100))
    builder.add(_standardiser(seen.x, (0, 2, 3) if is_image else (0,)))
    if len(builder.shape()) > 1:
        builder.add(Reshape((math.prod(builder.shape()),)))
    return builder


def _standardiser(x: NDArray, axes: tuple[int, ...]) -> Affine:
    x = x.astype(np.float64)
    # The floor keeps a feature that is seldom anything but zero from becoming huge.
    spread = np.maximum(x.std(axes, keepdims=True), np.ptp(x, axes, keepdims=True) / 10)[0]
    scale = np.divide(1, spread, out=np.zeros_like(spread), where=spread > 0)
    shift = -x.mean(axes, keepdims=True)[0] * scale
    return Affine(scale.astype(np.float32), shift.astype(np.float32))


def _dense(builder: Builder, widths: Sequence[int], dataset: Dataset, design: Design) -> Network:
    if min(widths, default=1) < 1:
        raise InputError(f"--widths must each be 1 or more, and are {list(widths)}")
    sizes = [*builder.shape(), *widths, dataset.classes]
    layers = list(pairwise(sizes))
    if (count := sum(math.prod(layer) for layer in layers)) > _MOST_PARAMETERS:
        raise InputError(f"--widths gives {count:,} weights; the limit is {_MOST_PARAMETERS:,}")
    random = np.random.default_rng(design.seed)
    for place, (inputs, outputs) in enumerate(layers):
        if place:
            builder.add(ACTIVATIONS[design.activation]())
        weight = random.standard_normal((outputs, inputs), np.float32) / np.float32(inputs**0.5)
        builder.add(Dense(weight, np.zeros(outputs, np.float32)))
    return builder.network(dataset.class_names)
