"""Finds the scores behind a model's final squashing, where attacks have gradients to follow."""

import math

import numpy as np

from mantlet.network import ops
from mantlet.network.graph import Builder, Node, needed

_SQUASHING = (ops.Softmax, ops.LogSoftmax, ops.Sigmoid, ops.Tanh, ops.Exp, ops.Log, ops.Softplus)
_NOT_NEGATIVE = (ops.Softmax, ops.Sigmoid, ops.Exp, ops.Softplus, ops.Relu)


def unsquashed(nodes: dict[str, Node], output: str) -> str:
    """The value that ranks the classes as `output` does, before anything that squashes it.

    A ReLU or rounding that acts on the scores themselves stays: its ties decide labels.
    """
    scores = name = output
    while node := nodes.get(name):
        on_all = isinstance(node.op, ops.Elementwise) or math.prod(node.shape) == node.shape[-1]
        if isinstance(node.op, _SQUASHING) and on_all:
            scores = name = node.inputs[0]
        elif before := _before_normalising(nodes, node) or _before_complement(nodes, node):
            scores = name = before
        elif keeps_order(node.op):
            name = node.inputs[0]
        else:
            break
    return scores


def keeps_order(op: ops.Op) -> bool:
    if isinstance(op, ops.Affine):
        return bool(op.scale.size == op.shift.size == 1 and op.scale > 0)
    if isinstance(op, ops.Clip):  # as Keras guards a logarithm
        return op.low <= 1e-3 and op.high >= 1 - 1e-3
    return isinstance(op, ops.Reshape | ops.Quantize)


def _behind_views(nodes: dict[str, Node], name: str, *also: type) -> Node | None:
    while name in nodes and isinstance(nodes[name].op, (ops.Reshape, *also)):
        name = nodes[name].inputs[0]
    return nodes.get(name)


def _before_normalising(nodes: dict[str, Node], node: Node) -> str | None:
    """x, in x / sum(x) where x is not negative. Either side may have a guard against zero."""
    factor = _behind_views(nodes, node.inputs[-1])
    if not (isinstance(node.op, ops.Mul) and factor and math.prod(factor.shape) == 1):
        return None
    name = node.inputs[0]
    x = _behind_views(nodes, name)
    if x and isinstance(x.op, ops.Add) and x.inputs[1] in nodes:
        name = x.inputs[0] if math.prod(nodes[x.inputs[1]].shape) == 1 else name
    x = _behind_views(nodes, name, ops.Affine)
    divides = isinstance(factor.op, ops.Power) and factor.op.exponent == -1
    if not (x and isinstance(x.op, _NOT_NEGATIVE) and divides):
        return None
    denominator = needed(nodes.values(), [factor.name])
    return name if x in denominator else None


def _before_complement(nodes: dict[str, Node], node: Node) -> str | None:
    """p, in the pair (1 - p, p) of a two-class model."""
    if not isinstance(node.op, ops.Concat) or len(node.inputs) != 2 or math.prod(node.shape) != 2:
        return None
    rest, p = (_behind_views(nodes, name) for name in node.inputs)
    if rest and p and isinstance(rest.op, ops.Affine) and isinstance(p.op, ops.Sigmoid):
        complements = (rest.op.scale, rest.op.shift) == (-1, 1)
        return p.name if complements and _behind_views(nodes, rest.inputs[0]) is p else None
    return None


def add_second_class(builder: Builder, name: str) -> None:
    """A lone score z becomes the scores (0, z), whose softmax is z's sigmoid."""
    builder.add(ops.Dense(np.array([[0], [1]], "f4"), np.zeros(2, "f4")), name, name="two_classes")
