"""Attacks during training start behind a network's fixed first layers.

Scaling, thresholds, reshaping and pooling without overlap turn a box of inputs into exactly a box.
Attacking within that box is the same attack, with no gradient through those layers to hide.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from mantlet.attacks import Threat
from mantlet.attacks.threat import Region
from mantlet.network import INPUT, Network, Node, to_module
from mantlet.network.ops import Affine, AveragePool, Clip, Op, Reshape, Transpose


@dataclass(frozen=True, kw_only=True)
class _Within(Threat):
    """A threat whose region, for one batch, is already worked out."""

    region: Region

    def around(self, x: Tensor) -> Region:
        return self.region


class Stem:
    """Splits a network into its fixed first layers and the `body` that learns."""

    def __init__(self, network: Network, device: torch.device) -> None:
        self.device = device
        self._network, self._length, self._end = network, 0, INPUT
        uses = network.uses
        for node in network.nodes[:-1]:
            if node.inputs != (self._end,) or uses[self._end] > 1 or not _keeps_boxes(node.op):
                break
            self._length, self._end = self._length + 1, node.name
        self._module = to_module(network).to(device)
        nodes = _reading(network.nodes[self._length :], self._end, INPUT)
        self.body = Network(network.shapes[self._end], nodes)

    @torch.no_grad()
    def __call__(self, x: Tensor, threat: Threat) -> tuple[Tensor, Threat]:
        """The samples and the threat, as the body sees them."""
        centre = self._module.activations(x, [self._end])[self._end]
        low = high = centre
        if threat.eps:
            box = threat.around(x)
            low, high = self._module.bounds(box.low, box.high, [self._end])[self._end]
        reach = (high - centre).maximum(centre - low)
        return centre, _Within(threat.eps, region=Region(centre, low, high, reach))

    def joined(self, body: Network) -> Network:
        """The whole network, with the weights of `body`."""
        fixed = self._network.nodes[: self._length]
        return replace(self._network, nodes=(*fixed, *_reading(body.nodes, INPUT, self._end)))


def _reading(nodes: Sequence[Node], old: str, new: str) -> tuple[Node, ...]:
    return tuple(
        replace(node, inputs=tuple(new if name == old else name for name in node.inputs))
        for node in nodes
    )


def _keeps_boxes(op: Op) -> bool:
    if isinstance(op, AveragePool):
        return op.kernel == op.strides and not any(op.pads)
    return isinstance(op, Affine | Clip | Reshape | Transpose)
