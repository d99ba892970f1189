"""Faster ways to run a node in PyTorch, for when only the scores are wanted."""

from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.nn import functional as F

from mantlet.network import ops
from mantlet.network.graph import Network, Node, needed
from mantlet.network.simplify import Graph


class _ReluInPlace(ops.Op):
    def run(self, w: Any, x: Tensor) -> Tensor:
        return x.relu_()


_RELU = (ops.Relu, _ReluInPlace)


class _Attention(ops.Op):
    def __init__(self, scale: float) -> None:
        self.scale = scale

    def run(self, w: Any, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(query, keys.mT, values, scale=self.scale)


def with_shortcuts(network: Network) -> tuple[Node, ...]:
    """The nodes keep their names; those whose work another took over are left out."""
    graph = Graph(network)
    for node in network.nodes:
        # Neither a linear layer nor a sum needs its own output for its gradient.
        if isinstance(node.op, ops.Relu) and graph.parent(node, ops.Linear | ops.Add, alone=True):
            node = replace(node, op=_ReluInPlace())
        if isinstance(node.op, ops.MaxPool) and (relu := graph.parent(node, _RELU, alone=True)):
            # The two commute, and after pooling there is less to rectify.
            graph.nodes[relu.name] = replace(node, name=relu.name, inputs=relu.inputs)
            node = replace(node, op=ops.Relu())
        graph.nodes[node.name] = _attention(graph, node) or node
    return needed(graph.nodes.values(), [network.nodes[-1].name])


def _attention(graph: Graph, node: Node) -> Node | None:
    softmax = graph.parent(node, ops.Softmax) if isinstance(node.op, ops.MatMul) else None
    if not softmax:
        return None
    scores, scale = _unscaled(graph, softmax.inputs[0])
    product = graph.nodes.get(scores)
    if not product or not isinstance(product.op, ops.MatMul):
        return None
    (query, first), (keys, second) = (_unscaled(graph, name) for name in product.inputs)
    return replace(
        node, op=_Attention(scale * first * second), inputs=(query, keys, node.inputs[1])
    )


def _unscaled(graph: Graph, name: str) -> tuple[str, float]:
    match node := graph.nodes.get(name):
        case Node(op=ops.Affine(scale, shift)) if scale.size == 1 and not shift.any():
            return node.inputs[0], scale.item()
    return name, 1.0
