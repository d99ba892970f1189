"""Finds what hides a network's gradients, and rewrites the network so that they show."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mantlet.attacks.threat import Region
from mantlet.evaluation.intervals import LAYOUT
from mantlet.network import ops
from mantlet.network.graph import INPUT, Builder, Network, Node
from mantlet.network.ops.base import op
from mantlet.network.torch_module import Layer, NetworkModule

_MOVES = ops.Reshape | ops.Transpose
_FLAT_TOLERANCE = 1e-5  # of a gate's whole rise: less than this counts as none
_BISECTIONS = 16


def _squashes(layer: ops.Op) -> bool:
    """Whether it keeps the order of its inputs but may flatten their differences."""
    return isinstance(layer, ops.Elementwise) and isinstance(layer, ops.Monotone)


@op
class Softened(ops.Op):
    """`inner`'s value, with its mean slope over `width` to either side; with none, a slope of 1."""

    inner: ops.Op
    width: float | None = None

    def run(self, w: Any, x: Tensor) -> Tensor:
        return _SoftGradient.apply(x, self.inner, self.width)


class _SoftGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, inner: ops.Op, width: float | None) -> Tensor:
        ctx.save_for_backward(x)
        ctx.inner, ctx.width = inner, width
        return inner.run(None, x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (x,), inner, width = ctx.saved_tensors, ctx.inner, ctx.width
        if width is None:
            return gradient, None, None
        if isinstance(inner, ops.Relu):  # the same slope, in fewer passes
            return x.mul(0.5 / width).add_(0.5).clamp_(0, 1).mul_(gradient), None, None
        rise = inner.run(None, x + width) - inner.run(None, x - width)
        return rise.mul_(0.5 / width).mul_(gradient), None, None


def gate_of(network: Network) -> tuple[Node, ...]:
    """The first nodes, if they squash each feature on its own: a threshold, or rounding."""
    uses, chain, source = network.uses, [], INPUT
    for node in network.nodes[:-1]:
        fits = _squashes(node.op) or isinstance(node.op, ops.Affine | _MOVES)
        if not fits or node.inputs != (source,) or uses[source] > 1:
            break
        chain.append(node)
        source = node.name
    while chain and not _squashes(chain[-1].op):
        chain.pop()
    return tuple(chain)


@dataclass(frozen=True)
class Window:
    """For each feature, the inputs over which the gate's output changes."""

    low: Tensor
    high: Tensor

    @classmethod
    def of(cls, network: Network, floor: Tensor, ceiling: Tensor) -> "Window":
        nodes = gate_of(network)
        gate = NetworkModule(replace(network, nodes=nodes)).to(floor.device)
        places = torch.arange(floor.numel(), device=floor.device).view(1, *network.input_shape)
        for node in nodes:
            places = node.op.run(None, places) if isinstance(node.op, _MOVES) else places
        order = places.flatten().argsort()

        def output(x: Tensor) -> Tensor:
            return gate(x).flatten()[order].view_as(x)

        def end_of_flat(start: Tensor, end: Tensor) -> Tensor:
            level = output(start)
            tolerance = _FLAT_TOLERANCE * (output(end) - level).abs()
            for _ in range(_BISECTIONS):
                middle = (start + end) / 2
                is_flat = (output(middle) - level).abs() <= tolerance.nan_to_num(0, 0)
                start, end = middle.where(is_flat, start), end.where(is_flat, middle)
            return start

        # The spare keeps the ends clear of a step's edge, and of any later rounding to bytes.
        low, high = end_of_flat(floor, ceiling), end_of_flat(ceiling, floor)
        spare = (ceiling - floor) / 255
        return cls(low.minimum(high) - spare, high.maximum(low) + spare)

    def narrow(self, box: Region) -> Region:
        """The part of a box that matters: the same outputs of the gate, with no flats to cross."""
        low, high = (end.clamp(box.low, box.high) for end in (self.low, self.high))
        radius = (high - low).minimum(box.radius)
        return Region(box.centre.clamp(low, high), low, high, radius)


@dataclass(frozen=True)
class Exposed:
    network: Network
    """Gives `rivals` exposed scores, whose first are the classes'. If those are not the true
    scores, the true ones follow."""
    rivals: int
    ceiling: float
    """No true score is higher, so a rival gains nothing beyond it."""
    findings: tuple[str, ...]
    names: dict[str, str]
    """What each of the original's values is now called."""


def expose(network: Network) -> Exposed:
    """Gradients pass the input gate, and scores are read before whatever flattens them."""
    gate = {node.name for node in gate_of(network) if _squashes(node.op)}
    dropped, findings = _final_squashes(network, gate)
    builder, names = Builder(network.input_shape), {INPUT: INPUT}
    exposed: dict[str, str] = {}
    for node in network.nodes:
        layer = Softened(node.op) if node.name in gate else node.op
        names[node.name] = builder.add(layer, *(names[name] for name in node.inputs))
        sources = [exposed.get(name, names[name]) for name in node.inputs]
        if node.name in dropped:
            exposed[node.name] = sources[0]
        elif any(name in exposed for name in node.inputs):
            exposed[node.name] = builder.add(layer, *sources)
    last, rivals = network.nodes[-1], network.classes
    floor, ceiling = _score_limits(network)
    if dropped:
        parts = [exposed[last.name], names[last.name]]
        if floor > -math.inf:
            # Sinking the label's score to the floor ties it with the rest: one more rival.
            level = ops.Dense(np.zeros((1, rivals), "f4"), np.full(1, floor, "f4"))
            parts.insert(1, builder.add(level, parts[0]))
            rivals += 1
        builder.add(ops.Concat(0), *parts)
    return Exposed(builder.network(), rivals, ceiling, findings, names)


def _score_limits(network: Network) -> tuple[float, float]:
    """The floor and the ceiling that the last nodes put on every score; infinite if none."""
    nodes, tail = {node.name: node for node in network.nodes}, list[ops.Op]()
    name = network.nodes[-1].name
    while name in nodes and (_squashes(nodes[name].op) or isinstance(nodes[name].op, ops.Affine)):
        tail.insert(0, nodes[name].op)
        name = nodes[name].inputs[0]
    limits = torch.tensor([[-math.inf], [math.inf]]).expand(2, network.classes)
    for layer in tail:
        limits = Layer(layer, trainable=False)(limits)
    return float(limits.min()), float(limits.max().nan_to_num(math.inf, math.inf))


def _final_squashes(network: Network, gate: set[str]) -> tuple[set[str], tuple[str, ...]]:
    """Those on the scores themselves, and those on the bits of a code just before its decoder."""
    nodes = {node.name: node for node in network.nodes if node.name not in gate}
    on_scores: list[Node] = []
    on_bits: list[Node] = []
    waiting, seen = [(network.nodes[-1].name, False)], set()
    while waiting:
        name, is_bit = waiting.pop()
        if name not in nodes or name in seen:
            continue
        seen.add(name)
        node = nodes[name]
        if _squashes(node.op):
            if is_bit and isinstance(node.op, ops.Relu | ops.Elu):
                continue  # a hidden layer, ahead of binary or ternary weights
            (on_bits if is_bit else on_scores).append(node)
        elif not is_bit and isinstance(node.op, ops.Dense) and _is_code(node.op.weight):
            is_bit = True
        elif not isinstance(node.op, ops.Affine | LAYOUT):
            continue
        waiting += [(source, is_bit) for source in node.inputs]
    findings = []
    if on_scores:
        findings.append(f"The scores pass through {_kinds(on_scores)}: attacked before that.")
    if on_bits:
        findings.append(f"A code is decoded from bits: attacked before their {_kinds(on_bits)}.")
    return {node.name for node in on_scores + on_bits}, tuple(findings)


def _is_code(weight: np.ndarray) -> bool:
    return len(np.unique(weight)) <= 3


def _kinds(nodes: list[Node]) -> str:
    return " and ".join(sorted({type(node.op).__name__ for node in nodes}))


def soften(network: Network, region: Region, probes: Tensor, share: float) -> Network:
    """Each activation's gradient becomes its mean slope over a `share` of the distance that its
    input moves between the region's centres and `probes`."""
    module = NetworkModule(network).to(probes.device)
    bent = [node for node in network.nodes if isinstance(node.op, ops.Elementwise)]
    sources = [node.inputs[0] for node in bent]
    before, after = (module.activations(x, sources) for x in (region.centre, probes))
    widths = {
        node.name: share * float((after[source] - before[source]).square().mean().sqrt())
        for node, source in zip(bent, sources, strict=True)
        if not isinstance(node.op, ops.Quantize | ops.Log | ops.Power | ops.Exp)
    }
    nodes = (
        replace(node, op=Softened(node.op, widths[node.name]))
        if widths.get(node.name, 0) > 0
        else node
        for node in network.nodes
    )
    return replace(network, nodes=tuple(nodes))
