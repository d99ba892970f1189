"""What detectors are fitted to: training samples, and the network's layers on them."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from mantlet.data import Split
from mantlet.detection.budget import Budget
from mantlet.detection.examples import Attacker
from mantlet.detection.graph import Extension
from mantlet.network import INPUT, Network, Runner, ops

_MOST_LAYERS = 5
_MOST_FEATURES = 256
_SAMPLES = 2000


@dataclass(frozen=True)
class Summary:
    """One value of the network as a short vector."""

    name: str
    steps: tuple[ops.Op, ...]
    """From the value to the vector."""
    clean: NDArray
    """For the first samples."""

    def features(self, extension: Extension, *more: ops.Op) -> str:
        return extension.chain(self.name, *self.steps, *more)


@dataclass(frozen=True)
class Evidence:
    clean: Split
    attacker: Attacker
    budget: Budget

    @property
    def network(self) -> Network:
        return self.attacker.network

    @cached_property
    def summaries(self) -> list[Summary]:
        """Of a few layers spread over the network's depth, the logits last."""
        shapes = self.network.shapes
        steps = {name: _shortening(shapes[name]) for name in layers(self.network)}
        names = [name for name in steps if _size(shapes[name], steps[name]) <= _MOST_FEATURES]
        if not names:
            return []
        places = np.linspace(len(names) - 1, 0, min(len(names), _MOST_LAYERS)).round()[::-1]
        names, extension = [names[int(place)] for place in places], Extension(self.network)
        vectors = [extension.chain(name, *steps[name]) for name in names]
        extended = replace(self.network, nodes=tuple(extension.nodes.values()))
        found = Runner(extended, vectors)(self.clean.x[:_SAMPLES])
        return [Summary(n, steps[n], found[v]) for n, v in zip(names, vectors, strict=True)]


def layers(network: Network) -> list[str]:
    """What each activation and each pooling gives, and last the logits."""
    *hidden, last = network.nodes
    bent = {node.inputs[0] for node in hidden if isinstance(node.op, ops.Elementwise)}
    kinds = ops.Elementwise | ops.PRelu | ops.Pool
    names = [node.name for node in hidden if isinstance(node.op, kinds) and node.name not in bent]
    return [*(names or [node.name for node in hidden[-1:] if node.inputs != (INPUT,)]), last.name]


def flattening(shape: ops.Shape) -> tuple[ops.Op, ...]:
    return (ops.Reshape((math.prod(shape),)),) if len(shape) > 1 else ()


def _shortening(shape: ops.Shape) -> tuple[ops.Op, ...]:
    """A small value whole; of a large map, each channel's mean."""
    if len(shape) == 3 and math.prod(shape) > _MOST_FEATURES:
        return ops.AveragePool((shape[1], shape[2]), (1, 1)), ops.Reshape(shape[:1])
    return flattening(shape)


def _size(shape: ops.Shape, steps: tuple[ops.Op, ...]) -> int:
    for step in steps:
        shape = step.output_shape(shape)
    return math.prod(shape)
