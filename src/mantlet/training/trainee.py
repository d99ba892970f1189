"""A network as the training loop sees it: the layers that learn, and their head."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from mantlet.evaluation.kernels import channels_last, gains_from_bfloat16
from mantlet.network import Network, Node, to_module
from mantlet.network.ops import Affine
from mantlet.network.simplify import simplify
from mantlet.training.heads import Softmax
from mantlet.training.layers import Bottleneck, deployable, learnable


class Judged(NamedTuple):
    scores: Tensor
    loss: Tensor
    """The batch's mean: cross-entropy, or what the head has in its place."""


class Trainee(nn.Module):
    """Gives a score for each class.

    A model that never met an attack is sure of itself when attacked, and wrong. The quickest way
    to lower that loss is to switch off its features, which wrecks a deep model for good. So a
    given model learns `log_gain` too: a factor on its outputs, which changes no label.
    """

    def __init__(self, body: Network, head: Softmax, device: torch.device) -> None:
        super().__init__()
        self.body, self.head = to_module(learnable(body), trainable=True), head
        self.log_gain = nn.Parameter(torch.zeros(()), requires_grad=False)
        self.beta = 0.0
        """The weight of a bottleneck's divergence in the loss."""
        self._is_halved = gains_from_bfloat16(body, device)
        self._latents = [layer for layer in self.body.layers if isinstance(layer.op, Bottleneck)]
        self.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.redraw()

    def redraw(self) -> None:
        """A step's passes share their noise, so that their difference is the attack's doing."""
        for layer in self._latents:
            layer.noise = None

    def forward(self, x: Tensor) -> Tensor:
        return self.head.scores(self.outputs(x))

    def outputs(self, x: Tensor, weights: Mapping[str, Tensor] | None = None) -> Tensor:
        """`weights` stand in for the body's parameters of those names."""
        with self.precision():
            x = _laid_out(x)
            y = torch.func.functional_call(self.body, dict(weights), x) if weights else self.body(x)
        return self._tempered(y)

    def judge(self, x: Tensor, y: Tensor, weights: Mapping[str, Tensor] | None = None) -> Judged:
        outputs = self.outputs(x, weights)
        loss = self.head.loss(outputs, y).mean()
        for layer in self._latents if self.training else ():
            loss = loss + self.beta * layer.divergence.mean() / outputs.shape[1]
        return Judged(self.head.scores(outputs), loss)

    def worst(self, low: Tensor, high: Tensor, y: Tensor) -> Tensor:
        """Outputs at least as bad as any in the box. In training, run the clean batch first."""
        with self.precision():
            return self._tempered(self.head.worst(self.body, _laid_out(low), _laid_out(high), y))

    def features(self, x: Tensor, name: str) -> Tensor:
        with self.precision():
            return self.body.activations(_laid_out(x), [name])[name].float()

    def from_features(self, features: Tensor, name: str) -> Tensor:
        """The outputs, if the named value were `features`."""
        with self.precision():
            return self._tempered(self.body.after(name, features))

    def to_network(self) -> Network:
        """The body, with the gain folded in where it can be."""
        network = deployable(self.body.to_network())
        if not self.log_gain:
            return network
        last, gain = network.nodes[-1], np.array(self.log_gain.exp().item(), np.float32)
        node = Node(
            f"{last.name}.gain", Affine(gain, np.zeros_like(gain)), (last.name,), last.shape
        )
        return simplify(replace(network, nodes=(*network.nodes, node)))

    def _tempered(self, outputs: Tensor) -> Tensor:
        return outputs.float() * self.log_gain.exp()

    def precision(self) -> torch.autocast:
        return torch.autocast(self.log_gain.device.type, torch.bfloat16, self._is_halved)


def _laid_out(x: Tensor) -> Tensor:
    return channels_last(x) if x.ndim == 4 else x
