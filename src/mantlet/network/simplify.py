"""Rewrites a traced graph into its normal form: fewer nodes, the same function.

A rule looks at one node and what feeds it. It returns a node to take its place, the name of a
value that already equals it, or None.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mantlet.network import ops
from mantlet.network.graph import INPUT, Network, Node, needed
from mantlet.network.readers.value import compact
from mantlet.network.spelt_out import (
    spelt_out_activation,
    spelt_out_dynamic_rounding,
    spelt_out_rounding,
)

_SELECTING = (ops.Reshape, ops.Transpose, ops.Slice, ops.Take, ops.MaxPool)


class Graph:
    def __init__(self, network: Network) -> None:
        self.nodes: dict[str, Node] = {}
        self.shapes, self.uses = network.shapes, network.uses

    def parent(self, node: Node | None, kind: Any, *, alone: bool = False) -> Any:
        """The node's first input if it is of this kind (and, with `alone`, feeds nothing else)."""
        found = node and self.nodes.get(node.inputs[0])
        if found and isinstance(found.op, kind) and not (alone and self.uses[found.name] > 1):
            return found
        return None

    def rewire(self, old: Sequence[str], new: Sequence[str]) -> None:
        """Keep the counts of readers true, dropping nodes that have none left."""
        self.uses.update(new)
        released = list(old)
        while released:
            name = released.pop()
            self.uses[name] -= 1
            if not self.uses[name] and name in self.nodes:
                released += self.nodes.pop(name).inputs


Rule = Callable[[Graph, Any], Node | str | None]


def simplify(network: Network) -> Network:
    # Patterns first, while their constants are still where the exporter put them.
    network = _sweep(
        network, [spelt_out_rounding, spelt_out_dynamic_rounding, spelt_out_activation]
    )
    network = _sweep(network, [_nothing, _repeat, _into_previous, _past_selection])
    later = [_into_next, _flatten_order, _padding, _rounded_twice, _dense_of_one]
    network = _sweep(network, [_nothing, _repeat, _into_previous, *later])
    return replace(network, nodes=tuple(map(_as_float32, network.nodes)))


def _sweep(network: Network, rules: Sequence[Rule]) -> Network:
    graph, same_as = Graph(network), {INPUT: INPUT}
    for node in network.nodes:
        node = replace(node, inputs=tuple(same_as[name] for name in node.inputs))
        while isinstance(result := _first_result(rules, graph, node), Node):
            graph.rewire(node.inputs, result.inputs)
            node = result
        if result is None or (result == INPUT and node.name == network.nodes[-1].name):
            graph.nodes[node.name] = node
            same_as[node.name] = node.name
        else:
            graph.uses[result] += graph.uses[node.name] or 1
            graph.rewire(node.inputs, ())
            same_as[node.name] = result
    return replace(network, nodes=needed(graph.nodes.values(), [same_as[network.nodes[-1].name]]))


def _first_result(rules: Sequence[Rule], graph: Graph, node: Node) -> Node | str | None:
    return next((result for rule in rules if (result := rule(graph, node)) is not None), None)


def _as_float32(node: Node) -> Node:
    arrays = {name: np.asarray(a, np.float32, order="C") for name, a in node.op.arrays().items()}
    return replace(node, op=replace(node.op, **arrays))  # type: ignore[type-var]


def _nothing(graph: Graph, node: Node) -> Node | str | None:
    match node.op:
        case ops.Reshape() | ops.Pad() if graph.shapes[node.inputs[0]] == node.shape:
            return node.inputs[0]
        case ops.Transpose(axes) if axes == tuple(sorted(axes)):
            return node.inputs[0]
        case ops.Affine(scale, shift) if np.all(abs(scale - 1) < 1e-7) and not np.any(shift):
            return node.inputs[0]
        case ops.MaxPool((1, 1), (1, 1)) | ops.AveragePool((1, 1), (1, 1)) | ops.Power(1):
            return node.inputs[0]
        case ops.Clip(0, high) if high > 3e38:
            return replace(node, op=ops.Relu())
    return None


def _repeat(graph: Graph, node: Node) -> Node | None:
    """Two nodes of a kind in a row."""
    if not (first := graph.parent(node, ops.Op)):
        return None
    merged: ops.Op
    match first.op, node.op:
        case ops.Reshape(), ops.Reshape():
            merged = node.op
        case ops.Transpose(a), ops.Transpose(b):
            merged = ops.Transpose(tuple(a[axis] for axis in b))
        case ops.Affine() as a, ops.Affine() as b:
            shift = a.shift * b.scale + b.shift
            cancelled = abs(shift) <= 1e-12 * abs(b.shift)  # a zero point, added and taken away
            merged = ops.Affine(np.asarray(a.scale * b.scale), np.where(cancelled, 0, shift))
        case ops.Pad() as a, ops.Pad() as b:
            merged = ops.Pad(_sum(a.before, b.before), _sum(a.after, b.after))
        case ops.Clip() | ops.Relu() as a, ops.Clip(low, high):
            ends = (a.low, a.high) if isinstance(a, ops.Clip) else (0.0, math.inf)
            merged = ops.Clip(*(min(max(end, low), high) for end in ends))
        case _:
            return None
    return replace(node, op=merged, inputs=first.inputs)


def _sum(a: Sequence[int], b: Sequence[int]) -> Any:
    return tuple(map(sum, zip(a, b, strict=True)))


def _by_channel(affine: Node, axis: int) -> list[Any] | None:
    """The scale and shift for each index of `axis`, if they vary along no other."""
    rank, found = len(affine.shape), []
    for array in affine.op.arrays().values():
        array = compact(array.reshape((1,) * (rank - array.ndim) + array.shape))
        if array.size > 1 and array.size != array.shape[axis]:
            return None
        found.append(np.broadcast_to(array.ravel(), affine.shape[axis]))
    return found


def _into_previous(graph: Graph, node: Node) -> str | None:
    """A scale and shift, such as batch normalisation, joins the layer before it."""
    layer = graph.parent(node, ops.Linear | ops.LayerNorm, alone=True)
    if not layer or not isinstance(node.op, ops.Affine):
        return None
    if not (found := _by_channel(node, 0 if isinstance(layer.op, ops.Conv) else -1)):
        return None
    scale, shift = found
    (gain_name, gain), (bias_name, bias) = layer.op.arrays().items()
    if np.any(scale != 1):
        gain = gain * scale.astype(np.float32).reshape(-1, *[1] * (gain.ndim - 1))
    op = replace(layer.op, **{gain_name: gain, bias_name: bias * scale + shift})
    graph.nodes[layer.name] = replace(layer, op=op)
    return layer.name


def _is_preprocessing(graph: Graph, affine: Node) -> bool:
    while before := graph.parent(affine, ops.Reshape | ops.Transpose):
        affine = before
    return affine.inputs == (INPUT,)


def _past_selection(graph: Graph, node: Node) -> Node | None:
    """Scaling into integer codes moves on, to meet the scaling back."""
    affine = graph.parent(node, ops.Affine, alone=True)
    if not affine or not isinstance(node.op, _SELECTING) or _is_preprocessing(graph, affine):
        return None
    if affine.op.scale.ndim or affine.op.shift.ndim or affine.op.scale <= 0:
        return None
    graph.nodes[affine.name] = replace(node, name=affine.name, inputs=affine.inputs)
    graph.shapes[affine.name] = node.shape
    return replace(node, op=affine.op)


def _into_next(graph: Graph, node: Node) -> Node | None:
    """A scale and shift that had no layer before it joins the one after. Preprocessing stays."""
    op: Any = node.op
    view = graph.parent(node, ops.Reshape, alone=True) if isinstance(op, ops.Dense) else None
    affine = graph.parent(view or node, ops.Affine)
    if not affine or not isinstance(op, ops.Linear) or _is_preprocessing(graph, affine):
        return None
    if isinstance(op, ops.Dense):
        found = [np.broadcast_to(a, affine.shape).ravel() for a in affine.op.arrays().values()]
    else:
        found = _by_channel(affine, 0 if isinstance(op, ops.Conv) else -1) or []
    if not found or (any(getattr(op, "pads", ())) and found[1].any()):
        return None
    groups = getattr(op, "groups", 1)
    scale, shift = (array.astype(np.float32).reshape(groups, 1, -1, 1) for array in found)
    weight = op.weight.reshape(groups, len(op.weight) // groups, op.weight.shape[1], -1)
    bias = op.bias + (weight * shift).sum((2, 3), np.float64).ravel()
    op = replace(op, weight=(weight * scale).reshape(op.weight.shape), bias=bias)  # type: ignore[type-var]
    return _skipping(graph, replace(node, op=op), view, affine)


def _skipping(graph: Graph, node: Node, view: Node | None, skipped: Node) -> Node:
    """`node`, no longer reading through `skipped`. `view` is the reshape between them, if any."""
    if view is None:
        return replace(node, inputs=skipped.inputs)
    graph.nodes[view.name] = replace(view, inputs=skipped.inputs)
    graph.rewire(view.inputs, skipped.inputs)
    if before := graph.parent(graph.nodes[view.name], ops.Reshape):
        return _skipping(graph, node, graph.nodes[view.name], before)
    return node


def _flatten_order(graph: Graph, node: Node) -> Node | None:
    """A transposition before flattening becomes the order of the dense layer's columns."""
    view = graph.parent(node, ops.Reshape, alone=True)
    moved = graph.parent(view, ops.Transpose)
    if not moved or not isinstance(node.op, ops.Dense):
        return None
    columns = node.op.weight.reshape(-1, *moved.shape).transpose(0, *np.argsort(moved.op.axes) + 1)
    dense = replace(node.op, weight=columns.reshape(len(columns), -1))
    return _skipping(graph, replace(node, op=dense), view, moved)


def _padding(graph: Graph, node: Node) -> Node | None:
    op, pad = node.op, graph.parent(node, ops.Pad)
    if not pad or not isinstance(op, ops.Conv | ops.MaxPool | ops.AveragePool):
        return None
    if pad.op.before[0] or pad.op.after[0]:
        return None
    padded = replace(op, pads=_sum(op.pads, pad.op.before[1:] + pad.op.after[1:]))
    if not isinstance(padded, ops.Conv) and np.any(np.array(padded.pads) >= padded.kernel * 2):
        return None
    if isinstance(padded, ops.AveragePool):
        if any(op.pads):
            return None
        padded = replace(padded, count_pads=True)
    if isinstance(op, ops.MaxPool) and not graph.parent(pad, ops.Relu):
        return None  # zeros lose to real values only if those are not negative
    return replace(node, op=padded, inputs=pad.inputs)


def _rounded_twice(graph: Graph, node: Node) -> str | None:
    if not isinstance(node.op, ops.Quantize):
        return None
    last = node
    while before := graph.parent(last, (*_SELECTING, ops.Pad)):
        last = before
    first = graph.parent(last, ops.Quantize)
    if not first or first.op.scale != node.op.scale or not first.op.low <= 0 <= first.op.high:
        return None
    return node.inputs[0] if node.op.low <= first.op.low <= first.op.high <= node.op.high else None


def _dense_of_one(graph: Graph, node: Node) -> Node | None:
    """A two-class model's pair of scores comes straight from its last layer."""
    first = graph.parent(node, ops.Dense, alone=True)
    if not first or first.shape != (1,) or not isinstance(node.op, ops.Dense) or node.shape != (2,):
        return None
    weight, bias = node.op.weight, node.op.bias
    op = ops.Dense(weight @ first.op.weight, weight @ first.op.bias + bias)
    return replace(node, op=op, inputs=first.inputs)
