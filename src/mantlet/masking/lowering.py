"""Turns a float network into an integer program: one rule an operator."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mantlet.errors import InputError
from mantlet.masking import approximations
from mantlet.masking.approximations import Approximation, Curve
from mantlet.masking.coding import InputCoding
from mantlet.masking.curves import approximate
from mantlet.masking.decisions import Margin, Ranking, any_of, is_positive, with_margins
from mantlet.masking.fixed_point import ACTIVATION_BITS, TERM_BITS, FixedPoint, bits_for_fan_in
from mantlet.masking.gadgets import Sum
from mantlet.masking.program import Axis, Grid, Pool, Program
from mantlet.masking.values import (
    EVERYTHING,
    Filter,
    Pending,
    Scaled,
    Shape,
    Span,
    Stored,
    Value,
    is_uniform,
)
from mantlet.network import Guarded, ops
from mantlet.network.graph import INPUT, Network, Node

Model = Network | Guarded

_DETECTOR_BITS = 14
"""A distance is the small difference of large sums."""

CURVES: dict[type[ops.Op], Callable[[Any], Curve]] = {
    ops.Sigmoid: lambda _: approximations.SIGMOID,
    ops.Tanh: lambda _: approximations.TANH,
    ops.Silu: lambda _: approximations.SILU,
    ops.Gelu: lambda op: approximations.GELU_TANH if op.tanh_form else approximations.GELU,
    ops.Elu: lambda op: approximations.elu(op.alpha),
}
_RULES: dict[type[ops.Op], Callable[..., Value]] = {}


def unsupported(network: Network) -> list[str]:
    """The nodes that cannot be compiled, each with its operator."""
    nodes = network.expanded().nodes
    return [
        f"{node.name} ({type(node.op).__name__})" for node in nodes if type(node.op) not in _RULES
    ]


def require_supported(network: Network) -> None:
    if nodes := unsupported(network):
        raise InputError(f"there is no masked form of {', '.join(nodes)}")


def has_curves(network: Network) -> bool:
    return any(type(node.op) in CURVES for node in network.nodes)


def whole(model: Model) -> Network:
    """With its detector, if it has one."""
    return model.joint if isinstance(model, Guarded) else model


def expanded(model: Model) -> Model:
    network = with_margins(whole(model)).expanded()
    return Guarded(network) if isinstance(model, Guarded) else network


def lower(
    model: Model, coding: InputCoding, seen: Mapping[str, Span], approximation: Approximation
) -> Program:
    """`model` is expanded, and `seen` holds each of its values' extremes in calibration."""
    program = Program(math.prod(whole(model).input_shape), coding.levels)
    lowering = _Lowering(program, approximation)
    lowering.seen.update(seen)
    values: dict[str, Value] = {INPUT: Stored(0, coding.order, coding.step, coding.offset)}
    uses, (nodes, logits, alarms), bits = whole(model).uses, _schedule(model), []
    detector = set(model.detector if isinstance(model, Guarded) else ())
    try:
        for node in nodes:
            lowering.bits = _DETECTOR_BITS if node in detector else ACTIVATION_BITS
            value = _RULES[type(node.op)](lowering, node, *(values[name] for name in node.inputs))
            if node.name == logits:
                ranking = lowering.rankings[logits] = Ranking(lowering, value)
                scores = Scaled(ranking.scores.tensor, ranking.scores.scale.flat[0], 0)
                value = Pending(node.shape, (scores,))
            if isinstance(value, Pending):
                value = replace(value, seen=lowering.seen[node.name])
            # Computed now, or each reader would get its own copy of the weights.
            is_shared = uses[node.name] > 1 and node.name != logits
            values[node.name] = lowering.stored(value) if is_shared else value
            if node.name in alarms:
                bits.append(is_positive(lowering, values[node.name]))
        program.scores, program.flag = ranking.scores.tensor, any_of(lowering, bits) if bits else 0
        ranking.label()
    except OverflowError as error:
        raise InputError(f"the model does not fit 32-bit fixed point: {error}") from error
    return program


def _schedule(model: Model) -> tuple[Sequence[Node], str, Sequence[str]]:
    """The nodes in running order, the name of the logits, and the names of the alarms.

    A detector runs as soon as it can, so that it keeps no layer in RAM for longer.
    """
    if not isinstance(model, Guarded):
        return model.nodes, model.nodes[-1].name, ()
    after = {INPUT: -1} | {node.name: n for n, node in enumerate(model.classifier.nodes)}
    for node in model.detector:
        after[node.name] = max(after[name] for name in node.inputs)
    nodes = sorted(model.joint.nodes[:-1], key=lambda node: after[node.name])
    return nodes, model.logits, model.alarms


def _rule(*kinds: type[ops.Op]) -> Callable[[Callable[..., Value]], Callable[..., Value]]:
    def register(method: Callable[..., Value]) -> Callable[..., Value]:
        _RULES.update(dict.fromkeys(kinds, method))
        return method

    return register


def _grid(op: Any, kernel: Shape, shape: Shape, output: Shape) -> Grid:
    dilations = getattr(op, "dilations", (1, 1))
    rows, columns = (
        Axis(shape[i + 1], output[i + 1], kernel[i], op.strides[i], dilations[i], op.pads[i])
        for i in (0, 1)
    )
    return Grid(rows, columns, shape[0])


class _Lowering(FixedPoint):
    """A step is named after the last weighted layer or pool: activations count towards it."""

    def __init__(self, program: Program, approximation: Approximation) -> None:
        super().__init__(program)
        self.approximation = approximation
        self.seen: dict[str, Span] = defaultdict(lambda: EVERYTHING)
        self.rankings: dict[str, Ranking] = {}

    @_rule(ops.Dense)
    def dense(self, node: Any, x: Value) -> Value:
        x = self.stored(x, bits_for_fan_in(x.shape[0]))
        if not np.array_equal(np.sort(x.index), np.arange(self.program.sizes[x.tensor])):
            x = self.arranged(x)
        self.layer = node.name
        weights = (node.op.weight * x.scale)[:, None, np.argsort(x.index)]
        bias = node.op.bias + node.op.weight @ x.offset
        grid = Grid(Axis(), Axis(), x.shape[0])
        return Pending(node.shape, (Filter(node.name, x.tensor, grid, weights, bias),))

    @_rule(ops.Conv)
    def convolution(self, node: Any, x: Value) -> Value:
        outputs, depth, *kernel = node.op.weight.shape
        grid = _grid(node.op, tuple(kernel), x.shape, node.shape)
        bits = bits_for_fan_in(node.op.weight[0].size)
        x = self.stored(x, bits)
        if (padding := self._padding(x, grid)) is None:
            seen = self.seen[node.inputs[0]]
            x, padding = self.stored(replace(self.pending(x), seen=seen), bits), ()
        x = self.arranged(x)
        self.layer = node.name
        scale, offset = (
            np.repeat(a[:, 0, 0].reshape(-1, 1, depth), outputs // node.op.groups, axis=0)
            for a in (x.scale, x.offset)
        )
        weights = node.op.weight.reshape(outputs, depth, -1).transpose(0, 2, 1)
        bias = node.op.bias + (weights * offset).sum((1, 2))
        term = Filter(node.name, x.tensor, grid, weights * scale, bias, padding)
        return Pending(node.shape, (term,))

    def _padding(self, x: Stored, grid: Grid) -> tuple[int, ...] | None:
        """The integers that stand for zero, or None if x must be rescaled before a convolution."""
        if not x.per_channel:
            return None
        scale, offset = x.scale[:, 0, 0], x.offset[:, 0, 0]
        if (grid.taps >= 0).all() or not offset.any():
            return ()
        low, high = self.program.bounds[x.tensor]
        near = (np.abs(offset) < 2 * (high - low) * np.abs(scale)).all()
        # The padding is public, so it may hold preprocessing but no learned batch norm.
        if not near or not (x.tensor == 0 or x.uniform):
            return None
        return tuple(np.rint(-offset / scale).astype(int).tolist())

    @_rule(ops.Affine)
    def affine(self, node: Any, x: Value) -> Value:
        scale, shift = np.asarray(node.op.scale, float), np.asarray(node.op.shift, float)
        if isinstance(x, Pending) and x.is_plain_sum and is_uniform(scale) and is_uniform(shift):
            return x.affine(scale.flat[0], shift.flat[0])
        return self.stored(x).affine(scale, shift)

    @_rule(ops.Add)
    def add(self, node: Node, *parts: Value) -> Value:
        sums = [self.plain_sum(self._broadcast(part, node.shape)) for part in parts]
        return Pending(node.shape, tuple(term for part in sums for term in part.terms))

    @_rule(ops.Mul)
    def multiply(self, node: Node, *parts: Value) -> Value:
        factors = []
        for name, part in zip(node.inputs, parts, strict=True):
            x = self.arranged(self.stored(self._broadcast(part, node.shape)))
            if not x.uniform or x.offset.any():
                x = self.stored(replace(self.pending(x), seen=self.seen[name]))
            factors.append(x)
        return self.pending(self.product(factors[0], factors[1], (15, 15)))

    def _broadcast(self, x: Value, shape: Shape) -> Value:
        if x.shape == shape:
            return x
        return self.stored(x).moved(lambda array: np.broadcast_to(array, shape))

    @_rule(ops.Relu, ops.Clip)
    def clip(self, node: Any, x: Value) -> Value:
        limits = (node.op.low, node.op.high) if isinstance(node.op, ops.Clip) else (0, math.inf)
        return self.pending(x).clipped(*limits)

    @_rule(ops.LeakyRelu)
    def leaky_relu(self, node: Any, x: Value) -> Value:
        x = replace(self.pending(self.stored(x, TERM_BITS)), seen=self.seen[node.inputs[0]])
        positive = self.pending(self.stored(x.clipped(0, math.inf), TERM_BITS))
        slope = node.op.slope
        return Pending(node.shape, x.affine(slope, 0).terms + positive.affine(1 - slope, 0).terms)

    @_rule(*CURVES)
    def curve(self, node: Node, x: Value) -> Value:
        curve = CURVES[type(node.op)](node.op)
        return approximate(self, x, self.seen[node.inputs[0]], curve, self.approximation)

    @_rule(ops.Quantize)
    def quantize(self, node: Any, x: Value) -> Value:
        step, low, high = node.op.scale, node.op.low, node.op.high
        if isinstance(x, Pending) and x.rounding not in (None, step):
            x = self.stored(x)
        if isinstance(x, Stored) and np.allclose(x.scale, step, rtol=1e-5, atol=0):
            first, last = (x.offset / step + end for end in self.program.bounds[x.tensor])
            on_levels = np.allclose(first, np.rint(first), atol=1e-3)
            if on_levels and first.min() > low - 0.5 and last.max() < high + 0.5:
                return x
        return replace(self.pending(x).clipped(low * step, high * step), rounding=step)

    @_rule(ops.DynamicQuantize)
    def unrounded(self, node: Node, x: Value) -> Value:
        """Its scale depends on the secret; the value it stands in for is the better one."""
        return x

    @_rule(ops.MaxPool)
    def max_pool(self, node: Any, x: Value) -> Value:
        """Before the clip, with which it commutes: then there are fewer values to rescale."""
        x, grid = self.pending(x), _grid(node.op, node.op.kernel, x.shape, node.shape)
        return replace(x, shape=node.shape, pools=(*x.pools, grid))

    @_rule(ops.AveragePool)
    def average_pool(self, node: Any, x: Value) -> Value:
        x = self.stored(x)
        if not x.per_channel:
            x = self.stored(replace(self.pending(x), seen=self.seen[node.inputs[0]]))
        x, grid = self.arranged(x), _grid(node.op, node.op.kernel, x.shape, node.shape)
        self.layer = node.name
        total = self.program.append(Pool(self.layer, (x.tensor,), Sum(), grid))
        inside = (grid.taps >= 0).sum(1).reshape(node.shape[1:])
        count = grid.taps.shape[1] if node.op.count_pads else inside
        scale, offset = x.scale[:, :1, :1], x.offset[:, :1, :1]
        return Stored.whole(total, node.shape, scale / count, offset * (inside / count))

    @_rule(ops.Concat)
    def concat(self, node: Any, *parts: Value) -> Value:
        return self.joined([self.stored(part) for part in parts], node.op.axis)

    @_rule(ops.Reshape)
    def reshape(self, node: Node, x: Value) -> Value:
        return self.stored(x).moved(lambda array: array.reshape(node.shape))

    @_rule(ops.Transpose)
    def transpose(self, node: Any, x: Value) -> Value:
        return self.stored(x).moved(lambda array: array.transpose(node.op.axes))

    @_rule(ops.Slice)
    def slice(self, node: Any, x: Value) -> Value:
        kept = np.arange(x.shape[node.op.axis])[node.op.start : node.op.stop : node.op.step]
        return self.stored(x).moved(lambda array: array.take(kept, node.op.axis))

    @_rule(ops.Pad)
    def pad(self, node: Any, x: Value) -> Value:
        """The new elements repeat old ones, at a scale of zero."""
        x, sides = self.stored(x), list(zip(node.op.before, node.op.after, strict=True))
        index = np.pad(x.index, sides, "wrap")
        return Stored(x.tensor, index, np.pad(x.scale, sides), np.pad(x.offset, sides))

    @_rule(Margin)
    def margin(self, node: Node, x: Value) -> Value:
        ranking = self.rankings.get(node.inputs[0]) or Ranking(self, x)
        self.layer = node.name
        return self.pending(ranking.margin(self.seen[node.name][1]))
