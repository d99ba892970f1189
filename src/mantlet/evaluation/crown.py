"""Linear bounds as in CROWN (Zhang et al., 2018), carried back from a value to the input.

Everything is a change from the clean value. Biases then drop out, and each term that adds to a
bound is positive, so that one relative margin covers the rounding of their sum.
"""

import math
from functools import cached_property

import torch
from torch import Tensor

from mantlet.attacks.threat import Ball
from mantlet.evaluation.intervals import LAYOUT, ROUNDOFF, Bounds
from mantlet.evaluation.kernels import MirroredConv
from mantlet.evaluation.relaxations import Line, can_relax, relax
from mantlet.network import ops
from mantlet.network.graph import INPUT, Node
from mantlet.network.ops.pooling import pad_map
from mantlet.network.torch_module import Layer, NetworkModule

_AFFINE = LAYOUT | ops.Linear | ops.Affine | ops.AveragePool | ops.Add
_FEATUREWISE = ops.Elementwise | ops.Affine | ops.Reshape | ops.Transpose


def _weigh(weights: Tensor, amounts: Tensor) -> Tensor:
    """(samples, rows, ...) by (samples, ...) gives (samples, rows)."""
    if weights.ndim == 5 and weights.stride(2) == 1:  # channels last: flatten with no copy
        weights, amounts = weights.permute(0, 1, 3, 4, 2), amounts.permute(0, 2, 3, 1)
    return torch.bmm(amounts.flatten(1)[:, None], weights.flatten(2).mT)[:, 0]


def _split(weights: Tensor) -> tuple[Tensor, Tensor]:
    positive = weights.relu()
    return positive, positive - weights


class Crown:
    """Answers for one `Bounds`, which may still be growing node by node."""

    def __init__(self, module: NetworkModule, bounds: Bounds) -> None:
        self.module, self.bounds = module, bounds
        self._lines: dict[str, tuple[Line, Line]] = {}

    @cached_property
    def _ends(self) -> set[str]:
        """Values whose box is exact, so that going further back would only loosen the bound."""
        ends = {INPUT}
        for node in () if isinstance(self.bounds.region, Ball) else self.module.network.nodes:
            if isinstance(node.op, _FEATUREWISE) and node.inputs[0] in ends:
                ends.add(node.name)
        return ends

    def rise(self, name: str, weights: Tensor) -> Tensor:
        """For each row of each sample's `weights`: the most that `weights . value` can exceed
        its clean amount. `weights` has shape (samples, rows, *the value's shape)."""
        network = self.module.network
        pending = {name: weights}
        total = weights.new_zeros(weights.shape[:2])
        best = torch.full_like(total, torch.inf)
        for node, layer in zip(network.nodes[::-1], self.module.layers[::-1], strict=True):
            if node.name not in pending or node.name in self._ends:
                continue
            weights = pending.pop(node.name)
            if isinstance(node.op, _AFFINE):
                if (noise := self.bounds.noise[node.name]) is not None:
                    total += _weigh(weights.abs(), noise)
                earlier = self._transposed(node, layer, weights)
            else:
                positive, negative = _split(weights)
                by_box = total + self._within_box(node.name, positive, negative)
                if not pending:  # stopping here gives a bound too, and often the better one
                    best = best.fmin(by_box)
                if not can_relax(node.op) and not isinstance(node.op, ops.MaxPool):
                    total = by_box
                    continue
                lower, upper = self._relaxed(node)
                total += _weigh(positive, upper.gap) + _weigh(negative, lower.gap)
                weights = positive.mul_(upper.slope[:, None])
                earlier = [weights.addcmul_(negative, lower.slope[:, None], value=-1)]
                if isinstance(node.op, ops.MaxPool):
                    earlier = [self._unpooled(node, weights)]
            for source, part in zip(node.inputs, earlier, strict=True):
                pending[source] = pending[source] + part if source in pending else part
        for name, weights in pending.items():
            total += self._within_region(name, weights)
        terms = max(map(math.prod, network.shapes.values())) + 4 * len(network.nodes)
        return best.fmin(total) * (1 + 2 * terms * ROUNDOFF)

    def _within_box(self, name: str, positive: Tensor, negative: Tensor) -> Tensor:
        (low, high), clean = self.bounds.boxes[name], self.bounds.clean[name]
        return _weigh(positive, (high - clean).relu_()) + _weigh(negative, (clean - low).relu_())

    def _within_region(self, name: str, weights: Tensor) -> Tensor:
        by_box, region = self._within_box(name, *_split(weights)), self.bounds.region
        if not isinstance(region, Ball):
            return by_box
        scaled = weights.flatten(2) * region.radius.flatten(1)[:, None]
        return by_box.minimum(torch.linalg.vector_norm(scaled, dim=2))

    def _transposed(self, node: Node, layer: Layer, weights: Tensor) -> list[Tensor]:
        shapes = [self.bounds.clean[name].shape[1:] for name in node.inputs]
        rows = weights.flatten(0, 1)
        if isinstance(node.op, MirroredConv):
            parts = [node.op.transposed(layer, rows, shapes[0])]
        elif isinstance(node.op, ops.Dense):
            parts = [rows @ layer.get_parameter("weight")]
        elif isinstance(node.op, ops.Reshape):
            parts = [rows.reshape(-1, *shapes[0])]
        else:  # the gradient of an affine function, anywhere, is its transpose
            with torch.enable_grad():
                inputs = [rows.new_zeros((), requires_grad=True) for _ in shapes]
                inputs = [x.expand(len(rows), *s) for x, s in zip(inputs, shapes, strict=True)]
                # A sum, since passing `rows` as the outputs' gradient makes PyTorch load SymPy.
                parts = list(torch.autograd.grad((layer(*inputs) * rows).sum(), inputs))
        return [part.unflatten(0, weights.shape[:2]) for part in parts]

    def _relaxed(self, node: Node) -> tuple[Line, Line]:
        if node.name not in self._lines:
            source, bounds = node.inputs[0], self.bounds
            self._lines[node.name] = (
                self._pool_lines(node)
                if isinstance(node.op, ops.MaxPool)
                else relax(
                    node.op, bounds.clean[source], bounds.boxes[source], bounds.noise[node.name]
                )
            )
        return self._lines[node.name]

    def _windows(self, node: Node, x: Tensor) -> Tensor:
        pool = node.op
        assert isinstance(pool, ops.MaxPool)
        x = pad_map(x, pool.pads, -math.inf)
        for axis in (0, 1):
            x = x.unfold(2 + axis, pool.kernel[axis], pool.strides[axis])
        return x.flatten(4)

    def _leaders(self, node: Node) -> Tensor:
        """In each window, the place that wins on the clean input."""
        return self._windows(node, self.bounds.clean[node.inputs[0]]).argmax(4, keepdim=True)

    def _pool_lines(self, node: Node) -> tuple[Line, Line]:
        """In terms of the leader: the maximum is no less, and more only by another's lead on it."""
        leaders, clean = self._leaders(node), self.bounds.clean[node.name]
        low, high = (self._windows(node, end) for end in self.bounds.boxes[node.inputs[0]])
        rivals = high.scatter(4, leaders, -torch.inf).amax(4)
        lead = (rivals - low.gather(4, leaders)[..., 0]).relu()
        headroom = high.amax(4) - clean
        follows = (lead < headroom).to(clean.dtype)
        lower = Line(torch.ones_like(clean), torch.zeros_like(clean))
        return lower, Line(follows, lead.minimum(headroom))

    def _unpooled(self, node: Node, weights: Tensor) -> Tensor:
        source = self.bounds.clean[node.inputs[0]]
        places = torch.arange(source[0].numel(), dtype=torch.float64, device=source.device)
        windows = self._windows(node, places.view(1, *source.shape[1:]))
        leaders = windows.expand(len(source), -1, -1, -1, -1).gather(4, self._leaders(node))
        index = leaders.long().flatten(1)[:, None].expand(-1, weights.shape[1], -1)
        spread = weights.new_zeros(*weights.shape[:2], len(places))
        return spread.scatter_add_(2, index, weights.flatten(2)).unflatten(2, source.shape[1:])
