"""Rules that recognise one operator in the several nodes that exporters spell it with."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from mantlet.network import ops
from mantlet.network.graph import INPUT, Network, Node, needed
from mantlet.network.readers.functions import UNLIMITED
from mantlet.network.runner import Runner

if TYPE_CHECKING:
    from mantlet.network.simplify import Graph

_LONGEST_SPELLING = 9
_X = np.concatenate([np.linspace(-8, 8, 65), [-1e6, -1e3, -30, 30, 1e3, 1e6]])
_erf = np.vectorize(math.erf)


def _sigmoid(x: NDArray) -> NDArray:
    return (1 + np.tanh(x / 2)) / 2


_CURVES = [
    (ops.Silu(), _X * _sigmoid(_X)),
    (ops.Gelu(), _X * (1 + _erf(_X / math.sqrt(2))) / 2),
    (ops.Gelu(True), _X * _sigmoid(2 * math.sqrt(2 / math.pi) * (_X + 0.044715 * _X**3))),
    (ops.HardSwish(), _X * np.clip(_X / 6 + 0.5, 0, 1)),
]


def spelt_out_activation(graph: Graph, node: Node) -> Node | None:
    """Spellings vary too much to list, so a candidate is known by the curve that it draws."""
    product = node if isinstance(node.op, ops.Mul) else graph.parent(node, ops.Mul)
    if not product or not isinstance(node.op, ops.Mul | ops.Affine):
        return None
    factors = [graph.nodes.get(name) for name in product.inputs]
    behind = [f.inputs[0] for f in factors if f and isinstance(f.op, ops.Affine)]
    for source in (*product.inputs, *behind):
        drawn = _curve(graph, node, source, _LONGEST_SPELLING)
        for op, curve in _CURVES if drawn is not None else ():
            if np.allclose(drawn, curve, rtol=1e-6, atol=1e-6):  # type: ignore[arg-type]
                return replace(node, op=op, inputs=(source,))
    return None


def _curve(graph: Graph, node: Node, source: str, depth: int) -> NDArray | None:
    """The node's output where `source` is `_X`, if it is a plain function of that alone."""
    x = []
    for name in node.inputs:
        inner = graph.nodes.get(name) if depth else None
        drawn = _X if name == source else None
        if inner and drawn is None:
            drawn = _curve(graph, inner, source, depth - 1)
        if drawn is None:
            return None
        x.append(drawn)
    match node.op:
        case ops.Affine(scale, shift) if scale.ndim == shift.ndim == 0:
            return x[0] * scale + shift
        case ops.Add():
            return x[0] + x[1]
        case ops.Mul():
            return x[0] * x[1]
        case ops.Power(3):
            return x[0] ** 3
        case ops.Clip(low, high):
            return x[0].clip(low, high)
        case ops.Sigmoid():
            return _sigmoid(x[0])
        case ops.Tanh():
            return np.tanh(x[0])
        case ops.Erf():
            return _erf(x[0])
    return None


def spelt_out_rounding(graph: Graph, node: Node) -> Node | None:
    """Divide, round, clip and multiply, which is how `Quantize` is written to a file."""
    clip = graph.parent(node, ops.Clip)
    rounding = _rounding_before(graph, clip)
    if not rounding or not isinstance(node.op, ops.Affine) or node.op.scale.ndim:
        return None
    scale, low, high = float(node.op.scale), clip.op.low, clip.op.high
    if scale <= 0 or node.op.shift.any() or low % 1 or high % 1:
        return None
    divide, exact = _accumulator_before(graph, rounding)
    if not divide or divide.op.shift.any():
        return None
    if not np.allclose(scale * divide.op.scale * (exact.gain if exact else 1), 1, 1e-6, 0):
        return None
    return replace(node, op=ops.Quantize(scale, int(low), int(high), exact), inputs=divide.inputs)


def spelt_out_dynamic_rounding(graph: Graph, node: Node) -> Node | None:
    """How `DynamicQuantize` is written to a file: found by its rounding, and confirmed by a run."""
    steps = node if isinstance(node.op, ops.Mul) else None
    for place in 0, -1, 0, 0, -1:  # back through a minimum, which is read as a - relu(a - b)
        steps = steps and graph.nodes.get(steps.inputs[place])
    divide = graph.parent(_rounding_before(graph, steps), ops.Mul)
    if not divide or graph.shapes[source := divide.inputs[0]] != node.shape:
        return None
    known = {source}
    inner = []
    for other in (*graph.nodes.values(), node):
        if known.issuperset(other.inputs):
            known.add(other.name)
            inputs = tuple(INPUT if name == source else name for name in other.inputs)
            inner.append(replace(other, inputs=inputs))
    if node.name not in known:
        return None
    x = np.random.default_rng(0).normal(0.5, 1, (8, *node.shape))
    found = Runner(Network(node.shape, needed(inner, [node.name])))(x)
    for op in ops.DynamicQuantize(), ops.DynamicQuantize(symmetric=True):
        alone = Network(node.shape, (replace(node, op=op, inputs=(INPUT,)),))
        if np.isclose(found, Runner(alone)(x), atol=1e-5).mean() > 0.99:  # ties may fall either way
            return replace(node, op=op, inputs=(source,))
    return None


def _rounding_before(graph: Graph, node: Node | None) -> Any:
    found = graph.parent(node, ops.Quantize)
    return found if found and (found.op.scale, found.op.high) == (1, UNLIMITED) else None


def _accumulator_before(graph: Graph, rounding: Node) -> tuple[Any, ops.Accumulator | None]:
    """The division that starts the spelling, and what `Accumulator.emit` wrote after it."""
    gain, nudge, pivot = graph.parent(rounding, ops.Affine), None, 0
    if pushed := graph.parent(rounding, ops.Add):
        gain, tie = graph.parent(pushed, ops.Affine), graph.nodes.get(pushed.inputs[1])
        push = graph.parent(tie, ops.Affine)
        centre = graph.parent(graph.parent(push, ops.Sign), ops.Affine)
        if not (gain and tie and centre and centre.inputs == (gain.name,)):
            return None, None
        rest = (tie.op.settings().get("scale"), 1 + push.op.shift, centre.op.scale)
        if any(np.any(one != 1) for one in rest) or np.any(abs(tie.op.arrays()["shift"]) > 1e-12):
            return None, None
        if centre.op.shift.ndim or centre.op.shift % 1 or np.any(push.op.scale < 0):
            return None, None
        nudge, pivot = push.op.scale, -int(centre.op.shift)
    divide = graph.parent(_rounding_before(graph, gain), ops.Affine)
    if not divide:
        return (None if pushed else gain), None
    if gain.op.shift.any() or np.any(gain.op.scale <= 0):
        return None, None
    return divide, ops.Accumulator(np.asarray(1 / divide.op.scale), gain.op.scale, nudge, pivot)
