"""Auto-PGD (Croce and Hein, 2020): momentum, and a step that halves when progress stalls."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from mantlet.attacks.loop import (
    Found,
    Model,
    Seed,
    Stop,
    Walker,
    copy_rows,
    misclassified,
    search,
    untouched,
)
from mantlet.attacks.losses import Loss, cross_entropy, labels_of, rival_scores, targeted_dlr
from mantlet.attacks.threat import Region, Threat, per_row

_NEW_STEP_WEIGHT = 0.75
_SHARE_THAT_MUST_RISE = 0.75


class Apgd(Walker):
    def __init__(self, region: Region, start: Tensor, steps: int) -> None:
        super().__init__(region, start, steps)
        self.windows = _checkpoints(steps)
        self.previous = start
        self.best_gradient = torch.zeros_like(start)
        self.size = torch.full_like(self.best_loss, 2.0)
        self.rises = torch.zeros_like(self.best_loss)
        self.last_loss = torch.full_like(self.best_loss, torch.inf)
        self.checked_loss = self.best_loss
        self.halved = torch.ones_like(self.improved)

    def move(self, step: int, loss: Tensor, gradient: Tensor) -> Tensor:
        copy_rows(self.best_gradient, gradient, self.improved)
        self.rises += loss > self.last_loss
        self.last_loss = loss
        if step in self.windows:
            self._halve_where_stalled(self.windows[step], gradient)
        point, region = self.point, self.region
        ahead = region.project(point.addcmul(region.steepest(gradient), per_row(self.size, point)))
        if step:
            coasting = point.lerp(self.previous, -1.0)  # the last move, made again
            ahead = region.project(coasting.lerp_(ahead, _NEW_STEP_WEIGHT))
        self.previous = point
        return ahead

    def _halve_where_stalled(self, window: int, gradient: Tensor) -> None:
        """Such rows also go back to their best point."""
        swinging = self.rises <= _SHARE_THAT_MUST_RISE * window
        self.halved = swinging | (~self.halved & (self.best_loss <= self.checked_loss))
        self.size = torch.where(self.halved, self.size / 2, self.size)
        copy_rows(self.point, self.best, self.halved)
        copy_rows(gradient, self.best_gradient, self.halved)
        self.checked_loss = self.best_loss
        self.rises.zero_()


def _checkpoints(steps: int) -> dict[int, int]:
    """The steps at which progress is reviewed, each with the number of steps since the last."""
    windows, step, share = {}, 0, 0.22
    while step < steps:
        window = math.ceil(share * steps)
        step += window
        windows[step] = window
        share = max(share - 0.03, 0.06)
    return windows


def apgd(
    model: Model,
    x: Tensor,
    y: Tensor,
    threat: Threat,
    *,
    steps: int = 100,
    loss: Loss = cross_entropy,
    stop: Stop = misclassified,
    seed: Seed = 0,
) -> Tensor:
    """Each sample's first misclassified point, else its highest loss. Try `loss=dlr` too."""
    with untouched(model, seed, x.device) as generator:
        region = threat.around(x)
        return search(model, Apgd(region, region.random(generator), steps), y, loss, stop).points


def apgd_targeted(
    model: Model,
    x: Tensor,
    y: Tensor,
    threat: Threat,
    *,
    steps: int = 100,
    targets: int = 9,
    loss: Loss = targeted_dlr,
    stop: Stop = misclassified,
    seed: Seed = 0,
) -> Tensor:
    """APGD towards each of the likeliest wrong classes in turn."""
    with untouched(model, seed, x.device) as generator:

        def towards(region: Region, goal: Tensor) -> Found:
            return search(model, Apgd(region, region.random(generator), steps), goal, loss, stop)

        return each_target(model, threat.around(x), y, targets, towards)


def each_target(
    model: Model, region: Region, y: Tensor, targets: int, attack: Callable[[Region, Tensor], Found]
) -> Tensor:
    """Runs a targeted attack on the unbroken samples, for one wrong class after another."""
    with torch.no_grad():
        scores = model(region.centre)
    labels, extra = labels_of(y), y.view(len(y), -1)[:, 1:]
    ranked = rival_scores(scores, labels).topk(min(targets, scores.shape[1] - 1)).indices
    points = region.centre.clone()
    best = points.new_full((len(y),), -torch.inf)
    rows = (scores.argmax(1) == labels).nonzero()[:, 0]
    for target in ranked.T:
        found = attack(region[rows], torch.column_stack([labels, target, extra])[rows])
        better = found.stopped | (found.losses > best[rows])
        points[rows[better]], best[rows[better]] = found.points[better], found.losses[better]
        rows = rows[~found.stopped]
    return points
