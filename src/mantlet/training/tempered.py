"""A network whose confidence is one more thing to learn.

A model that never met an attack is sure of itself when attacked, and wrong. The quickest way to
lower that loss is to switch off its features, which wrecks a deep model for good. One factor on
the scores offers a quicker way, and changes no label.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from mantlet.network import Network, Node, to_module
from mantlet.network.ops import Affine
from mantlet.network.simplify import simplify


class Tempered(nn.Module):
    def __init__(self, network: Network, trainable: bool) -> None:
        super().__init__()
        self.body = to_module(network, trainable)
        self.log_gain = nn.Parameter(torch.zeros(()), requires_grad=trainable)

    def forward(self, x: Tensor) -> Tensor:
        return self.body(x) * self.log_gain.exp()

    def scaled(self, network: Network) -> Network:
        """`network` with this factor on its scores, folded into the last layer where it can be."""
        if not self.log_gain:
            return network
        last, gain = network.nodes[-1], np.array(self.log_gain.exp().item(), np.float32)
        node = Node(
            f"{last.name}.gain", Affine(gain, np.zeros_like(gain)), (last.name,), last.shape
        )
        return simplify(replace(network, nodes=(*network.nodes, node)))
