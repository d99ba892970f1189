"""How a network's last outputs stand for classes: one score each, or the bits of a code word."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional as F

from mantlet.network import Network, ops
from mantlet.network.torch_module import NetworkModule
from mantlet.training.layers import Layers

_LATENT = 16  # values a bit
_CHANNELS_A_BIT = 4
_SHORTEST_CODE = 8


class Softmax(nn.Module):
    """The usual head. Each method takes the body's outputs, and a loss is one value a sample."""

    is_code = False

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.classes = classes

    def attach(self, layers: Layers, trunks: int, bit_widths: Sequence[int]) -> None:
        layers.linear(self.classes)

    def scores(self, outputs: Tensor) -> Tensor:
        """Log-probabilities, up to a constant. Attacks in training follow these."""
        return outputs

    def labels(self, outputs: Tensor) -> Tensor:
        """As the exported network gives them."""
        return outputs.argmax(1)

    def loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy(outputs, y, reduction="none")

    def worst(self, body: NetworkModule, low: Tensor, high: Tensor, y: Tensor) -> Tensor:
        """Outputs at least as bad for `y` as any that an input in the box can give."""
        last, layer = body.network.nodes[-1], body.layers[-1]
        if not isinstance(last.op, ops.Dense):
            low, high = body.bounds(low, high, [last.name])[last.name]
            return high.scatter(1, y[:, None], low.gather(1, y[:, None]))
        # Differences of the last layer's rows are bounded more tightly than the rows.
        low, high = (end.float() for end in body.bounds(low, high, last.inputs)[last.inputs[0]])
        with torch.autocast(low.device.type, enabled=False):
            reach = (layer.weight - layer.weight[y, None]).abs() @ ((high - low) / 2)[:, :, None]
            return layer((low + high) / 2) + reach[:, :, 0]

    def decoding(self, network: Network) -> Network:
        """`network`, continued to one score a class."""
        return network


class Ecoc(Softmax):
    """Error-correcting output codes, as in Verma and Swami (2019)."""

    is_code = True
    has_bottleneck = False
    code: Tensor

    def __init__(self, classes: int) -> None:
        super().__init__(classes)
        self.register_buffer("code", torch.from_numpy(hadamard_code(classes)))
        self.bits = self.code.shape[1]

    def attach(self, layers: Layers, trunks: int, bit_widths: Sequence[int]) -> None:
        """Each trunk's share of the features feeds its share of the bits, and no other."""
        groups = trunks
        if math.prod(layers.shape()[1:]) > 1:
            layers.grouped(_CHANNELS_A_BIT * self.bits, trunks, kernel=2)
            layers.activate()
            groups = self.bits
        layers.reshape(math.prod(layers.shape()), 1, 1)
        layers.grouped(_LATENT * self.bits, groups, latent=self.has_bottleneck)
        if not self.has_bottleneck:
            layers.activate()
        for size in bit_widths:
            layers.grouped(size * self.bits, self.bits)
            layers.activate()
        layers.grouped(self.bits, self.bits)
        layers.reshape(self.bits)

    def scores(self, outputs: Tensor) -> Tensor:
        # Ahead of the tanh, where nothing saturates. Bits of size one give a usual lead, of four.
        return outputs @ self.code.T * (4 / self.bits)

    def labels(self, outputs: Tensor) -> Tensor:
        return self.scores(outputs.tanh()).argmax(1)

    def loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        return (1 - outputs * self.code[y]).relu().mean(1)

    def worst(self, body: NetworkModule, low: Tensor, high: Tensor, y: Tensor) -> Tensor:
        last = body.network.nodes[-1].name
        low, high = body.bounds(low, high, [last])[last]
        return low.where(self.code[y] > 0, high).float()

    def decoding(self, network: Network) -> Network:
        """The paper then floors at zero and normalises, which keeps the order of the classes."""
        layers = Layers.after(network)
        layers.add(ops.Tanh())
        layers.add(ops.Dense(hadamard_code(self.classes), np.zeros(self.classes, "f4")))
        return layers.network(network.class_names)


class EcocVib(Ecoc):
    """Each bit passes a variational information bottleneck (Jang and Park, 2025)."""

    has_bottleneck = True

    def loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        """The negative log-likelihood of the label's code word, for each bit."""
        return F.softplus(-2 * outputs * self.code[y]).mean(1)


HEADS: dict[str, type[Softmax]] = {"softmax": Softmax, "ecoc": Ecoc, "ecoc-vib": EcocVib}


def without_decoder(network: Network) -> Network | None:
    """Up to the bits, if it ends in a code. Import may have moved a reshape behind their tanh."""
    tail = [node for node in network.nodes[-3:] if not isinstance(node.op, ops.Reshape)][-2:]
    if [type(node.op) for node in tail] != [ops.Tanh, ops.Dense]:
        return None
    layers = Layers.after(network.up_to(tail[0].inputs[0]))
    layers.reshape(math.prod(layers.shape()))
    return layers.network(network.class_names, network.provenance)


def hadamard_code(classes: int) -> NDArray[np.float32]:
    """The first rows of Sylvester's matrix: any two differ in half of their bits."""
    bits = max(1 << (classes - 1).bit_length(), _SHORTEST_CODE)
    shared = np.bitwise_count(np.arange(classes)[:, None] & np.arange(bits))
    return np.where(shared % 2, -1, 1).astype(np.float32)
