"""A detector exists only as a network's nodes: what is fitted and calibrated is what ships."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mantlet.network import Builder, Guarded, Network, Runner, ops


class Extension(Builder):
    """Adds nodes to a network. An operator that detectors share is computed once."""

    def __init__(self, network: Network) -> None:
        super().__init__(network.input_shape)
        self.nodes.update((node.name, node) for node in network.nodes)
        self.stem = "guard"
        self._made: dict[tuple[ops.Op, str], str] = {}

    def chain(self, name: str, *steps: ops.Op) -> str:
        for step in steps:
            if (step, name) not in self._made:
                self._made[step, name] = self.add(step, name)
            name = self._made[step, name]
        return name


@dataclass(frozen=True, eq=False)
class Detector:
    """Its score, higher for a more suspicious input, is `weights . features + bias`."""

    kind: str
    layers: tuple[str, ...]
    features: Callable[[Extension], str]
    weights: NDArray
    bias: float = 0.0

    def scaled(self, zero: float, unit: float) -> "Detector":
        return replace(self, weights=self.weights / unit, bias=(self.bias - zero) / unit)


def dense(weight: ArrayLike, bias: ArrayLike = 0) -> ops.Dense:
    weight = np.atleast_2d(np.asarray(weight, np.float32, order="C"))
    return ops.Dense(weight, np.full(len(weight), bias, np.float32))


def attach(network: Network, detectors: Sequence[Detector]) -> Guarded:
    """Each detector's score becomes an alarm."""
    extension = Extension(network)
    alarms = [extension.add(dense(d.weights, d.bias), d.features(extension)) for d in detectors]
    return Guarded.of(network, list(extension.nodes.values())[len(network.nodes) :], alarms)


def scorer(network: Network, detectors: Sequence[Detector]) -> Callable[[Any], NDArray]:
    """From samples to a column of scores for each detector."""
    run = Runner(attach(network, detectors).joint)
    return lambda x: run(x)[:, network.classes :]
