"""PGD on a running mean of gradients (Dong et al., 2018), and transfer from another model."""

import math

import torch
from torch import Tensor

from mantlet.attacks.loop import Model, Seed, Stop, Walker, misclassified, search, untouched
from mantlet.attacks.losses import Loss, margin
from mantlet.attacks.threat import Region, Threat


class Momentum(Walker):
    """The step falls from `size` times eps to nothing, so that a short run still settles."""

    def __init__(
        self, region: Region, start: Tensor, steps: int, size: float, memory: float
    ) -> None:
        super().__init__(region, start, steps)
        self.size, self.memory = size, memory
        self.mean = torch.zeros_like(start)

    def move(self, step: int, loss: Tensor, gradient: Tensor) -> Tensor:
        self.mean.lerp_(gradient, 1 - self.memory)
        size = self.size * (1 + math.cos(math.pi * step / self.steps)) / 2
        return self.region.project(self.point.add_(self.region.steepest(self.mean), alpha=size))


def transfer(
    model: Model,
    x: Tensor,
    y: Tensor,
    threat: Threat,
    *,
    source: Model,
    steps: int = 50,
    loss: Loss = margin,
    stop: Stop = misclassified,
    seed: Seed = 0,
) -> Tensor:
    """Follows the gradients of `source`. `model` only scores the points."""

    def borrowed(points: Tensor) -> Tensor:
        theirs = source(points)
        with torch.no_grad():
            ours = model(points.detach())
        return ours + (theirs - theirs.detach())

    with untouched(model, seed, x.device) as generator, untouched(source, generator, x.device):
        region = threat.around(x)
        walker = Momentum(region, region.random(generator), steps, size=0.5, memory=0.9)
        return search(borrowed, walker, y, loss, stop).points
