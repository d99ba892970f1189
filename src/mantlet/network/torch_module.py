"""Runs a Network in PyTorch: scores, activations, gradients and interval bounds."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mantlet.data.dataset import Domain
from mantlet.network.graph import INPUT, Network, Node
from mantlet.network.ops import Box, Op, show_shape
from mantlet.network.runner import as_batch
from mantlet.network.shortcuts import with_shortcuts


class Layer(nn.Module):
    """One operator, with its arrays as tensors under the same names."""

    def __init__(self, op: Op, trainable: bool) -> None:
        super().__init__()
        self.op = op
        for name, array in op.arrays().items():
            tensor = torch.from_numpy(np.array(array, np.float32, order="C"))
            if op.learned and name not in op.statistics:
                self.register_parameter(name, nn.Parameter(tensor, requires_grad=trainable))
            else:
                self.register_buffer(name, tensor)

    def forward(self, *x: Tensor) -> Tensor:
        return self.op.run(self, *x)

    def bound(self, *x: Box) -> Box:
        return self.op.bound(self, *x)

    def current_op(self) -> Op:
        arrays = {
            name: np.array(getattr(self, name).detach().float().cpu().numpy(), order="C")
            for name in self.op.arrays()
        }
        return replace(self.op, **arrays)  # type: ignore[type-var]

    def extra_repr(self) -> str:
        return self.op.describe()


class NetworkModule(nn.Module):
    """`layers[i]` runs `network.nodes[i]`. `network` keeps the weights that it was made with."""

    is_random = False

    def __init__(self, network: Network, trainable: bool = False) -> None:
        super().__init__()
        self.network = network
        self.layers: Any = nn.ModuleList(Layer(node.op, trainable) for node in network.nodes)
        self._quickest = self._plan(with_shortcuts(network))
        self._every_node = self._plan(network.nodes)
        self.train(trainable)

    def forward(self, x: Tensor) -> Tensor:
        values = {INPUT: self._batch(x)}
        for node, layer, spent in self._quickest:
            values[node.name] = x = node.op.run(layer, *[values[name] for name in node.inputs])
            for name in spent:
                del values[name]
        return x

    def activations(self, x: Tensor, names: Iterable[str] | None = None) -> dict[str, Tensor]:
        """The named values (by default, all). Runs no further than it must."""
        return self._walk(Layer.forward, self._batch(x), self._names(names))

    def after(self, name: str, x: Tensor) -> Tensor:
        """The scores, if the named value were `x`. Every path must pass that value."""
        values = {name: x}
        for node, layer, _ in self._every_node:
            if all(source in values for source in node.inputs):
                values[node.name] = x = layer(*[values[source] for source in node.inputs])
        return x

    def bounds(
        self, low: Tensor, high: Tensor, names: Iterable[str] | None = None
    ) -> dict[str, Box]:
        """Interval bounds of the named values (by default, all) for inputs in [low, high]."""
        return self._walk(Layer.bound, (self._batch(low), self._batch(high)), self._names(names))

    def to_network(self) -> Network:
        """With the current weights."""
        pairs = zip(self.network.nodes, self.layers, strict=True)
        nodes = tuple(replace(node, op=layer.current_op()) for node, layer in pairs)
        return replace(self.network, nodes=nodes)

    def _plan(self, nodes: Sequence[Node]) -> list[tuple[Node, Layer, set[str]]]:
        """Each node with its layer, and the values that nothing needs after it."""
        layers = dict(zip((node.name for node in self.network.nodes), self.layers, strict=True))
        last_reader = {name: node for node in nodes for name in node.inputs}
        return [
            (node, layers[node.name], {name for name in node.inputs if last_reader[name] is node})
            for node in nodes
        ]

    def _names(self, names: Iterable[str] | None) -> Collection[str]:
        return self.network.shapes if names is None else dict.fromkeys(names)

    def _batch(self, x: Tensor) -> Tensor:
        shape = self.network.input_shape
        return x if x.shape[1:] == shape else as_batch(x, shape)

    def _walk(self, apply: Callable[..., Any], x: Any, names: Collection[str]) -> dict[str, Any]:
        values, missing = {INPUT: x}, len(names) - (INPUT in names)
        for node, layer, spent in self._every_node:
            if not missing:
                break
            values[node.name] = apply(layer, *[values[name] for name in node.inputs])
            missing -= node.name in names
            for name in spent:
                if name not in names:
                    del values[name]
        return {name: values[name] for name in names}


class AnySizeModule(nn.Module):
    """A model that leaves its input's size open: imported for each size as it arrives."""

    def __init__(self, read: Callable[[Domain], Network]) -> None:
        super().__init__()
        self.read, self.sizes = read, nn.ModuleDict()
        self.eval()

    def forward(self, x: Tensor) -> Tensor:
        size = show_shape(x.shape[1:])
        if size not in self.sizes:
            self.sizes[size] = NetworkModule(self.read(Domain.pixels(tuple(x.shape[1:])))).to(x)
        return self.sizes[size](x)
