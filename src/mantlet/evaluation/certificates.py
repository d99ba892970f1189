"""Proofs that no input within the threat changes a sample's label."""

import math

import torch
from torch import Tensor

from mantlet.attacks.losses import rival_scores, score_of
from mantlet.attacks.threat import Region
from mantlet.evaluation.crown import Crown
from mantlet.evaluation.intervals import FEW_ROUNDINGS, Bounds, linear_depths, propagate
from mantlet.evaluation.kernels import streamlined
from mantlet.evaluation.relaxations import can_relax
from mantlet.network import ops
from mantlet.network.graph import Network, Node
from mantlet.network.torch_module import NetworkModule

_VALUES_A_BATCH = 1 << 20
_FIRST_RIVALS = 9
_TRIAL_SAMPLES = 8
_WORTHWHILE_YIELD = 0.12
_COST_OF_A_VALUE = 40  # in multiplications: the passes over memory that each value takes


class Certifier:
    """For a network with no `unbounded` operator."""

    def __init__(self, network: Network, device: torch.device) -> None:
        self.module = NetworkModule(streamlined(network)).to(device)
        sizes = [math.prod(shape) for shape in network.shapes.values()]
        self._rows_a_batch = max(1, _VALUES_A_BATCH // max(sizes))
        self._row_cost = network.multiplications + _COST_OF_A_VALUE * sum(sizes) // 2
        self._loose = _loose_values(self.module.network)

    @torch.no_grad()
    def margins(self, region: Region, labels: Tensor, work: float = 0) -> Tensor:
        """For each sample and class, a bound from above on its score less the label's.

        A sample is certified if all are negative; the label's own is minus infinity. Hidden values
        get interval bounds first. Then, for the samples nearest to a certificate and for as long
        as it yields well, up to `work` multiplications a sample go into linear bounds on them.
        """
        classes = self.module.network.classes
        samples_a_batch = max(1, self._rows_a_batch // min(classes, _FIRST_RIVALS))
        everyone = torch.arange(len(labels), device=labels.device)
        margins = region.centre.new_empty(len(labels), classes)
        for rows in everyone.split(samples_a_batch):
            margins[rows] = self._bound(region[rows], labels[rows], neurons=0)
        neurons = int(work / self._row_cost / 2 / max(len(self._loose), 1))
        if neurons < 8 or not self._loose:
            return margins
        order = margins.nan_to_num(posinf=0).amax(1).argsort(stable=True)
        waiting, size = order[~(margins[order] < 0).all(1)], min(_TRIAL_SAMPLES, samples_a_batch)
        while len(waiting):
            rows, waiting = waiting[:size], waiting[size:]
            margins[rows] = margins[rows].minimum(self._bound(region[rows], labels[rows], neurons))
            if (margins[rows] < 0).all(1).float().mean() < _WORTHWHILE_YIELD:
                break
            size = min(2 * size, samples_a_batch)
        return margins

    def _bound(self, region: Region, labels: Tensor, neurons: int) -> Tensor:
        def tighten(bounds: Bounds, node: Node) -> None:
            if node.name in self._loose:
                self._tighten(bounds, node, neurons)

        bounds = propagate(self.module, region, tighten if neurons else None)
        last = self.module.network.nodes[-1].name
        scores = bounds.clean[last]
        crown, true = Crown(self.module, bounds), score_of(scores, labels)[:, None]
        margins = torch.full_like(scores, torch.inf).scatter(1, labels[:, None], -torch.inf)
        ranked = rival_scores(scores, labels).argsort(dim=1, descending=True)[:, :-1]
        # Among many classes, the likeliest show whether the rest are worth the work.
        for rivals in ranked.tensor_split([_FIRST_RIVALS], dim=1):
            if not rivals.numel():
                break
            theirs, rise = scores.gather(1, rivals), self._rise(crown, last, rivals, 1, labels)
            leads = theirs - true + rise + FEW_ROUNDINGS * (theirs.abs() + true.abs())
            margins.scatter_(1, rivals, leads.nan_to_num(torch.inf, torch.inf))
            if not (leads < 0).all(1).any():
                break
        return margins

    def _tighten(self, bounds: Bounds, node: Node, neurons: int) -> None:
        """Narrows the inputs of `node` whose relaxation is loosest."""
        name = node.inputs[0]
        low, high, clean = (t.flatten(1) for t in (*bounds.boxes[name], bounds.clean[name]))
        slack = high - low
        if isinstance(node.op, ops.Relu | ops.LeakyRelu):
            slack = (high.relu() * (-low).relu() / slack).nan_to_num(0)
        chosen = slack.topk(min(neurons, int((slack > 0).sum(1).max()))).indices
        if not chosen.numel():
            return
        crown, centre = Crown(self.module, bounds), clean.gather(1, chosen)
        down, up = (
            self._rise(crown, name, chosen, sign) + FEW_ROUNDINGS * centre.abs() for sign in (-1, 1)
        )
        low = low.scatter(1, chosen, low.gather(1, chosen).fmax(centre - down))
        high = high.scatter(1, chosen, high.gather(1, chosen).fmin(centre + up))
        shape = bounds.clean[name].shape
        bounds.boxes[name] = low.view(shape), high.view(shape)

    def _rise(
        self, crown: Crown, name: str, places: Tensor, sign: int, less: Tensor | None = None
    ) -> Tensor:
        """Of `sign` times the value at each place, less the value at the place `less`."""
        clean, rises = crown.bounds.clean[name], []
        for part in places.split(max(1, self._rows_a_batch // len(places)), dim=1):
            weights = clean.new_zeros(*part.shape, clean[0].numel())
            weights.scatter_(2, part[:, :, None], sign)
            if less is not None:
                weights[torch.arange(len(less)), :, less] -= 1
            rises.append(crown.rise(name, weights.unflatten(2, clean.shape[1:])))
        return torch.cat(rises, 1)


def _loose_values(network: Network) -> set[str]:
    """The activations that lie behind two linear layers or more: before that, boxes are exact."""
    depths = linear_depths(network)
    return {node.name for node in network.nodes if can_relax(node.op) and depths[node.name] > 1}
