"""Carlini and Wagner's attacks (2017), on the margin between the scores."""

import math

import torch
from torch import Tensor

from mantlet.attacks.closest import Closest, beyond
from mantlet.attacks.loop import Model, Seed, Stop, misclassified, probe, search, untouched
from mantlet.attacks.losses import margin
from mantlet.attacks.pgd import pgd
from mantlet.attacks.threat import Region, Threat, per_row, row_norms

_ROUNDS = 5
_BETAS = 0.9, 0.999
_FIRST_STEP = 0.3  # as a share of the distance to the linearised boundary


class CarliniWagner(Closest):
    """Projected Adam on |offset|^2 - weight * min(margin, 0), with offsets in units of eps."""

    def __init__(self, region: Region, steps: int, weight: Tensor, size: Tensor) -> None:
        super().__init__(region, region.centre, steps)
        self.weight, self.size = weight, size
        self.mean, self.square = torch.zeros_like(self.point), torch.zeros_like(self.point)

    def move(self, step: int, loss: Tensor, gradient: Tensor) -> Tensor:
        radius = self.region.radius
        gradient.mul_(radius).mul_(self.weight * per_row(loss <= 0, gradient))
        gradient.sub_(self.region.offset(self.point), alpha=2)
        self.mean.lerp_(gradient, 1 - _BETAS[0])
        self.square.lerp_(gradient.square_(), 1 - _BETAS[1])
        first, second = (1 - beta ** (step + 1) for beta in _BETAS)
        size = self.size * (1 - step / self.steps) ** 2 * math.sqrt(second) / first
        return self.clip(
            self.point.addcmul(self.mean * size / (self.square.sqrt() + 1e-12), radius)
        )


def cw(
    model: Model,
    x: Tensor,
    y: Tensor,
    threat: Threat,
    *,
    steps: int = 100,
    stop: Stop = misclassified,
    seed: Seed = 0,
) -> Tensor:
    """Under L2, the closest misclassified point that it finds, cut back to eps if need be.

    It takes `steps` for each of five weights on the margin. Under Linf it is PGD on the margin,
    which is what the literature reports as CW; only that form heeds `stop`.
    """
    if threat.norm == "linf":
        return pgd(model, x, y, threat, steps=steps, loss=margin, stop=stop, seed=seed)
    with untouched(model, seed, x.device):
        region = beyond(threat, x)
        _, margins, gradient = probe(model, x, y, margin)
        # For a linear model these would be exact, so the search starts at the right scale.
        slope = row_norms(gradient * region.radius).clamp(min=1e-12)
        distance = (per_row(margins.abs(), x) / slope).clamp(1e-6, 4)
        weight, size = 4 * distance / slope, _FIRST_STEP * distance / math.sqrt(x[0].numel())
        too_low, enough = torch.zeros_like(weight), torch.full_like(weight, torch.inf)
        points, best = x.detach().clone(), torch.full_like(margins, -torch.inf)
        for _ in range(_ROUNDS):
            found = search(model, CarliniWagner(region, steps, weight, size), y, margin, None)
            closer = found.losses > best
            points[closer], best[closer] = found.points[closer], found.losses[closer]
            crossed = per_row(found.losses.isfinite(), x)
            too_low, enough = too_low.where(crossed, weight), weight.where(crossed, enough)
            weight = torch.where(enough.isfinite(), (too_low + enough) / 2, 10 * weight)
            size = size.where(crossed, 2 * size)
        return threat.around(x).project(points)
