"""Writes the steps that decide: the label, the lead of the best score, and a guard's flag."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np

from mantlet.masking.fixed_point import HEADROOM, TERM_BITS, Accumulator, FixedPoint
from mantlet.masking.gadgets import Linear, Rescale
from mantlet.masking.program import Axis, Convolution, Elementwise, Grid
from mantlet.masking.values import EVERYTHING, Shape, Stored, Value
from mantlet.network import Network, Node, ops
from mantlet.network.graph import needed


class Margin(ops.Op):
    """The best score less the second best: exact on shares, where each alone is rounded."""

    def output_shape(self, *shapes: Shape) -> Shape:
        return (1,)

    def emit(self, g: Any, x: str) -> str:
        return g.node("MatMul", ops.Largest(2).emit(g, x), [[1], [-1]])


def with_margins(network: Network) -> Network:
    """A dense layer that reads only the gap between the two largest values gets a `Margin`."""
    nodes: dict[str, Node] = {}
    for node in network.nodes:
        pair = nodes.get(node.inputs[0])
        is_pair = pair and isinstance(pair.op, ops.Largest) and pair.op.count == 2
        if pair and is_pair and isinstance(node.op, ops.Dense) and not node.op.weight.sum(1).any():
            margin = nodes[f"{node.name} margin"] = Node(
                f"{node.name} margin", Margin(), pair.inputs, (1,)
            )
            node = replace(
                node, op=replace(node.op, weight=node.op.weight[:, :1]), inputs=(margin.name,)
            )
        nodes[node.name] = node
    return replace(network, nodes=needed(nodes.values(), [network.nodes[-1].name]))


class Ranking:
    """Packs minus its label under each score, so no two are equal and the first of a tie wins."""

    def __init__(self, fixed: FixedPoint, logits: Value) -> None:
        self._fixed, count = fixed, logits.shape[0]
        self._label_bits = max(count - 1, 1).bit_length()
        # The whole reachable range: saturated scores would tie.
        logits = replace(fixed.pending(logits), seen=EVERYTHING)
        self.scores = fixed.stored(logits, min(22, 29 - self._label_bits))
        fixed.layer = "argmax"
        weights, grid = np.full((count, 1, 1), 1 << self._label_bits), Grid(Axis(), Axis(), count)
        packing = Convolution(fixed.layer, (self.scores.tensor,), grid, weights, -np.arange(count))
        self._packed = fixed.program.append(packing)
        self._best = _largest(fixed, self._packed)

    def label(self) -> int:
        self._fixed.layer = "argmax"
        return self._fixed.apply(Rescale(0, self._label_bits, width=32, factor=-1), self._best)

    def margin(self, longest: float) -> Stored:
        """The best score less the second best. `longest` is the most seen in calibration.

        Each score less the best is taken modulo 2^bits. The best itself gives 0 and every other
        2^bits less its distance, so the largest of these is the runner-up's.
        """
        fixed = self._fixed
        everywhere = np.zeros(self.scores.shape, np.intp)
        best = fixed.arranged(replace(self.scores, tensor=self._best, index=everywhere))
        behind = fixed.apply(Linear((1, -1)), self._packed, best.tensor)
        bits = (-fixed.program.bounds[behind][0]).bit_length()
        nearest = _largest(fixed, fixed.apply(Rescale(0, bits, width=32), behind))
        unit = self.scores.scale.flat[0] / 2**self._label_bits
        needed = math.ceil(math.log2(max(HEADROOM * longest / unit, 1)))
        step = unit * 2 ** max(min(needed, bits) - TERM_BITS, self._label_bits)
        margin = fixed.cut(Accumulator(nearest, -1, 1 << bits, unit), step, 0, TERM_BITS)
        return Stored.whole(margin, (1,), step)


def is_positive(fixed: FixedPoint, alarm: Value) -> int:
    """1 or 0, from the sum itself at its full precision."""
    value = fixed.plain_sum(alarm)
    total = fixed.accumulate(value, step=max(map(abs, fixed.reachable(value))) or 1, levels=1)
    return fixed.cut(total, total.unit, 0, 1)


def any_of(fixed: FixedPoint, bits: Sequence[int]) -> int:
    fixed.layer = "flag"
    count = reduce(partial(fixed.apply, Linear((1, 1))), bits)
    return count if len(bits) == 1 else fixed.cut(Accumulator(count, 1, 0, 1), 1, 0, 1)


def _largest(fixed: FixedPoint, tensor: int) -> int:
    gadget, count = fixed.maximum_of(tensor), fixed.program.sizes[tensor]
    while count > 1:
        half = (count + 1) // 2
        step = Elementwise(fixed.layer, (tensor, tensor), gadget, half, (0, count - half))
        tensor, count = fixed.program.append(step), half
    return tensor
