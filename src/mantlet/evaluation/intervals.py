"""Interval bounds that also cover float32 rounding, ours and that of whatever runs the model."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from types import SimpleNamespace

import torch
from torch import Tensor

from mantlet.attacks.threat import Ball, Region
from mantlet.network import ops
from mantlet.network.graph import INPUT, Network, Node
from mantlet.network.torch_module import Layer, NetworkModule

ROUNDOFF = 2.0**-24
FEW_ROUNDINGS = 16 * ROUNDOFF
"""For a formula of a few steps, and for constants folded at import."""

LAYOUT = ops.Reshape | ops.Transpose | ops.Concat | ops.Slice | ops.Take | ops.Pad
_EXACT = LAYOUT | ops.MaxPool | ops.Relu | ops.Clip | ops.Step | ops.Sign | ops.Floor
_BOUNDED = (
    _EXACT | ops.Linear | ops.Affine | ops.Elementwise | ops.AveragePool | ops.Add | ops.Mul
) | ops.PRelu
_RELATIVE_ERROR = ops.LeakyRelu | ops.HardSwish | ops.Power | ops.Exp | ops.Log | ops.Quantize


def unbounded(network: Network) -> list[str]:
    """The operators for which there is no bound that covers rounding."""
    kinds = (type(node.op).__name__ for node in network.nodes if not isinstance(node.op, _BOUNDED))
    return sorted(set(kinds))


def linear_depths(network: Network) -> dict[str, int]:
    """For each value, the most linear layers on any way to it."""
    depths = {INPUT: 0}
    for node in network.nodes:
        before = max(depths[name] for name in node.inputs)
        depths[node.name] = before + isinstance(node.op, ops.Linear)
    return depths


def magnitude(box: ops.Box) -> Tensor:
    return torch.maximum(-box[0], box[1])


@dataclass
class Bounds:
    """For a batch of regions, and for each value of a network."""

    region: Region
    clean: dict[str, Tensor]
    """The value at the region's centre."""
    boxes: dict[str, ops.Box] = field(default_factory=dict)
    noise: dict[str, Tensor | None] = field(default_factory=dict)
    """How far rounding may move the value, and the clean value, given exact inputs."""


Tighten = Callable[[Bounds, Node], None]
"""May narrow the box of the node's input, before the node reads it."""


def propagate(module: NetworkModule, region: Region, tighten: Tighten | None = None) -> Bounds:
    network, depths = module.network, linear_depths(module.network)
    bounds = Bounds(region, module.activations(region.centre))
    slack = 4 * ROUNDOFF * magnitude((region.low, region.high))
    low, high, radius = (
        t.reshape(-1, *network.input_shape)
        for t in (region.low - slack, region.high + slack, region.radius)
    )
    bounds.boxes[INPUT] = low, high
    # An L2 ball stays one, with other radii, for as long as each feature is only scaled or moved.
    balls = {INPUT: radius} if isinstance(region, Ball) else {}
    for node, layer in zip(network.nodes, module.layers, strict=True):
        if tighten:
            tighten(bounds, node)
        inputs = [bounds.boxes[name] for name in node.inputs]
        low, high = layer.bound(*inputs)
        if node.inputs[0] in balls:
            radius = balls[node.inputs[0]]
            if isinstance(node.op, ops.Reshape | ops.Transpose):
                balls[node.name] = layer(radius)
            elif isinstance(node.op, ops.Affine):
                balls[node.name] = radius * layer.scale.abs()
            elif isinstance(node.op, ops.Linear):
                reach = node.op.apply(radius.square(), layer.weight.square(), None).sqrt()
                reach *= 1 + _sum_error(node.op)
                clean = bounds.clean[node.name]
                low, high = low.maximum(clean - reach), high.minimum(clean + reach)
        noise = _noise(layer, inputs, (low, high))
        if isinstance(node.op, ops.Quantize) and depths[node.name] and noise is not None:
            # Integer runtimes rescale a sum in fixed point, and may land on the next step.
            noise += node.op.scale * max(1, math.ceil(2 * node.op.slack / node.op.scale))
        bounds.noise[node.name] = noise
        bounds.boxes[node.name] = (low, high) if noise is None else (low - noise, high + noise)
    return bounds


def _sum_error(linear: ops.Linear) -> float:
    """A sum of n products errs by at most n roundoffs of their magnitudes, in any order.

    There is the model's own sum, ours for the bound, and ours backwards over the outputs.
    """
    fan_in, fan_out = linear.weight[0].size, linear.weight[:, 0].size
    return 2 * (fan_in + fan_out) * ROUNDOFF + FEW_ROUNDINGS


def _noise(layer: Layer, inputs: list[ops.Box], output: ops.Box) -> Tensor | None:
    op = layer.op
    if isinstance(op, _EXACT):
        return None
    sizes = [magnitude(box) for box in inputs]
    if isinstance(op, ops.Elementwise):
        # Runtimes approximate any other function to an absolute error, not a relative one.
        absolute = 1 + sizes[0] * isinstance(op, ops.Silu | ops.Gelu)
        is_approximated = not isinstance(op, _RELATIVE_ERROR)
        return FEW_ROUNDINGS * (magnitude(output) + absolute * is_approximated)
    share = FEW_ROUNDINGS
    if isinstance(op, ops.Linear):
        share = _sum_error(op)
    elif isinstance(op, ops.AveragePool):
        share += 2 * math.prod(op.kernel) * ROUNDOFF
    elif isinstance(op, ops.PRelu):
        return share * magnitude(output)
    absolutes = SimpleNamespace(**{name: getattr(layer, name).abs() for name in op.arrays()})
    return share * op.run(absolutes, *sizes)
