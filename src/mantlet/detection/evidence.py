"""What detectors are fitted to: clean samples, and the network's layers on them."""

import math
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from numpy.typing import NDArray

from mantlet.data import Domain, Split
from mantlet.detection.graph import values
from mantlet.network import INPUT, Network
from mantlet.network.onnx_writer import Emitter
from mantlet.network.ops import Elementwise

SENSOR_NOISE = 1 / 255
_MOST_LAYERS = 6
_MOST_FEATURES = 256


@dataclass(frozen=True)
class Layer:
    """One value of the network as a vector of features, brought to about unit size."""

    name: str
    centre: NDArray
    gain: NDArray
    clean: NDArray
    """The standardised features of the clean samples."""

    def features(self, g: Emitter) -> str:
        return g.node("Mul", g.node("Sub", _summary(self.name, g), self.centre), self.gain)


@dataclass(frozen=True)
class Evidence:
    network: Network
    domain: Domain
    clean: Split

    @cached_property
    def layers(self) -> list[Layer]:
        """A few activations spread over the network's depth, and last the logits."""
        *hidden, last = self.network.nodes
        names = [node.name for node in hidden if isinstance(node.op, Elementwise)] or [INPUT]
        places = np.linspace(len(names) - 1, 0, min(len(names), _MOST_LAYERS)).round()
        names = [*(names[int(place)] for place in places[::-1]), last.name]
        found = values(self.network, [partial(_summary, name) for name in names], self.clean.x)
        return list(map(_standardised, names, found))


def with_noise(images: NDArray, random: np.random.Generator) -> NDArray:
    """As an ordinary sensor would give them."""
    noise = random.standard_normal(images.shape, np.float32) * np.float32(SENSOR_NOISE)
    return np.clip(images + noise, 0, 1)


def _summary(name: str, g: Emitter) -> str:
    """A small value whole; of a large map, each channel's mean."""
    shape = g.shape(name)
    if len(shape) > 1 and math.prod(shape) > _MOST_FEATURES:
        return g.node("ReduceMean", name, axes=list(range(2, len(shape) + 1)), keepdims=0)
    return g.node("Flatten", name)


def _standardised(name: str, features: NDArray) -> Layer:
    centre, spread = features.mean(0), features.std(0)
    # The floor keeps a unit that is almost never active from drowning out the others.
    gain = 1 / np.maximum(spread, 0.3 * np.median(spread[spread > 0]) if spread.any() else 1)
    return Layer(name, centre, gain, (features - centre) * gain)
