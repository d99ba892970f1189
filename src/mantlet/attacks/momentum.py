"""PGD on a running mean of gradients (Dong et al., 2018), and transfer from another model."""

import math

import torch
from torch import Generator, Tensor

from mantlet.attacks.loop import Model, Seed, Stop, Walker, misclassified, search, untouched
from mantlet.attacks.losses import Loss, margin
from mantlet.attacks.threat import Region, Threat, per_row

_PLACES = 1 << 14
_STEPS_A_SCALE = 8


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


class Annealed(Momentum):
    """Adds noise to each gradient, `heat` times its mean size at first and none at the end.

    Features that the gradient barely cares about then keep moving, out of shallow peaks.
    """

    def __init__(
        self,
        region: Region,
        start: Tensor,
        steps: int,
        size: float,
        memory: float,
        heat: float,
        generator: Generator,
    ) -> None:
        super().__init__(region, start, steps, size, memory)
        self.heat = heat
        # Each step reads the same draws from a new place, which costs nothing.
        pool = start.new_empty(start.numel() + _PLACES).normal_(generator=generator)
        places = torch.randint(_PLACES, (steps,), generator=generator, device=start.device)
        self.noise = [pool[place:] for place in places.tolist()]

    def move(self, step: int, loss: Tensor, gradient: Tensor) -> Tensor:
        if step % _STEPS_A_SCALE == 0:
            per_eps = self.region.radius.reciprocal().nan_to_num(posinf=0)
            mean = (gradient * self.region.radius).abs_().flatten(1).mean(1)
            self.scale = per_row(mean, gradient) * per_eps
        noise = self.noise[step][: gradient.numel()].view_as(gradient)
        gradient.addcmul_(noise, self.scale, value=self.heat * (1 - step / self.steps))
        return super().move(step, loss, gradient)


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
