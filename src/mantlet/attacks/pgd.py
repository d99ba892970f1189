"""Steps along the gradient: FGSM (Goodfellow et al.) and PGD (Madry et al.)."""

from torch import Tensor

from mantlet.attacks.loop import Model, Seed, Stop, Walker, misclassified, probe, search, untouched
from mantlet.attacks.losses import Loss, cross_entropy
from mantlet.attacks.threat import Region, Threat


class Pgd(Walker):
    def __init__(self, region: Region, start: Tensor, steps: int, size: float | None) -> None:
        super().__init__(region, start, steps)
        self.size = 2.5 / max(steps, 1) if size is None else size

    def move(self, step: int, loss: Tensor, gradient: Tensor) -> Tensor:
        ahead = self.point.add(self.region.steepest(gradient), alpha=self.size)
        return self.region.project(ahead)


def fgsm(
    model: Model,
    x: Tensor,
    y: Tensor,
    threat: Threat,
    *,
    loss: Loss = cross_entropy,
    seed: Seed = 0,
) -> Tensor:
    """One step of length eps from each sample."""
    return perturb(model, x, y, threat, steps=1, step_size=1, start=x, loss=loss, seed=seed)


def pgd(
    model: Model,
    x: Tensor,
    y: Tensor,
    threat: Threat,
    *,
    steps: int = 40,
    step_size: float | None = None,
    loss: Loss = cross_entropy,
    stop: Stop = misclassified,
    seed: Seed = 0,
) -> Tensor:
    """From a random start: each sample's first misclassified point, else its highest loss.

    `step_size` is a share of eps, by default 2.5 / steps.
    """
    with untouched(model, seed, x.device) as generator:
        region = threat.around(x)
        walker = Pgd(region, region.random(generator), steps, step_size)
        return search(model, walker, y, loss, stop).points


def perturb(
    model: Model,
    x: Tensor,
    y: Tensor,
    threat: Threat,
    *,
    steps: int,
    step_size: float | None = None,
    start: Tensor | None = None,
    loss: Loss = cross_entropy,
    seed: Seed = 0,
) -> Tensor:
    """PGD for training: every sample takes every step, and the last point is returned.

    `y` goes to `loss` unread, so it may hold anything, such as the clean probabilities. Pass a
    `torch.Generator` as `seed` for a new random start at each call.
    """
    with untouched(model, seed, x.device) as generator:
        region = threat.around(x)
        start = (
            region.random(generator) if start is None else region.project(start.detach().clone())
        )
        walker = Pgd(region, start, steps, step_size)
        for step in range(steps):
            _, losses, gradient = probe(model, walker.point, y, loss)
            walker.point = walker.move(step, losses, gradient)
        return walker.point
