"""An attack on a classifier and its detector together.

A fixed weight on the detector's score fails in one way or the other for most samples, so each
sample has its own weight for each alarm, which rises while that alarm alone stands in the way.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from mantlet.attacks.loop import Walker, copy_rows
from mantlet.attacks.losses import margin, rival_scores, score_of
from mantlet.attacks.threat import Ball, Region, per_row, unit_rows

_SLACK = 0.1  # an alarm is pushed this far below zero, so that rounding does not bring it back
_GROWTH = 1.4
_WEIGHTS = 1e-3, 1e4
_BETAS = 0.7, 0.95
_LEAP = 0.5  # in an alarm, from one step to the next
_RECOVERY = 1.08


class Gait(NamedTuple):
    size: float
    """The longest step, as a share of eps."""
    blur: bool = False
    """Keeps to grey, smooth changes of an image, which look least like noise."""


class Evading(Walker):
    """Adam, for a model that gives `rivals` scores first and `alarms` last.

    Goals are (label, target). Adam's steps are short for the features that the detector watches
    closely. A step that makes an alarm leap is taken back and halved: a detector in full cry is
    saturated, and has no gradient to follow out again.
    """

    def __init__(
        self, region: Region, start: Tensor, steps: int, gait: Gait, rivals: int, alarms: int
    ) -> None:
        super().__init__(region, start, steps)
        self.gait, self.rivals = gait, rivals
        self.weights = start.new_ones(len(start), alarms)
        self.mean, self.square = torch.zeros_like(start), torch.zeros_like(start)
        self.size = torch.full_like(self.best_loss, gait.size)
        self.foothold, self.loudness = start.clone(), torch.full_like(self.best_loss, torch.inf)

    def loss(self, scores: Tensor, goal: Tensor) -> Tensor:
        """The target's lead over every other class, less the weighted alarms."""
        classes, alarms = scores[:, : self.rivals], scores[:, -self.weights.shape[1] :]
        lead = score_of(classes, goal[:, 1]) - rival_scores(classes, goal[:, 1]).amax(1)
        self.fooled, self.alarms = margin(classes.detach(), goal) > 0, alarms.detach()
        return lead - (self.weights * (alarms + _SLACK).relu()).sum(1)

    def move(self, step: int, loss: Tensor, gradient: Tensor) -> Tensor:
        in_the_way = self.fooled[:, None] & (self.alarms > -_SLACK / 2)
        growth = torch.where(in_the_way, _GROWTH, _GROWTH**-0.5)
        self.weights = (self.weights * growth).clamp_(*_WEIGHTS)
        loudness = self.alarms.amax(1).relu()
        holds = loudness <= self.loudness + _LEAP
        copy_rows(self.foothold, self.point, holds)
        self.loudness = loudness.where(holds, self.loudness)
        self.size = (self.size * torch.where(holds, _RECOVERY, 0.5)).clamp_(max=self.gait.size)
        size = self.size * (1.05 + math.cos(math.pi * step / self.steps)) / 2
        move = self._direction(step, gradient).mul_(self.region.radius)
        return self.region.project(self.foothold.addcmul(move, per_row(size, move)))

    def _direction(self, step: int, gradient: Tensor) -> Tensor:
        if self.gait.blur and gradient.ndim == 4:
            gradient = _blurred(gradient)
        gradient = unit_rows(gradient * self.region.radius)
        self.mean.lerp_(gradient, 1 - _BETAS[0])
        if isinstance(self.region, Ball):
            return unit_rows(self.mean)
        self.square.lerp_(gradient.square_(), 1 - _BETAS[1])
        first, second = (1 - beta ** (step + 1) for beta in _BETAS)
        return self.mean * (math.sqrt(second) / first) / self.square.sqrt().add_(1e-12)


def _blurred(x: Tensor) -> Tensor:
    taps = x.new_tensor([0.25, 0.5, 0.25])
    grey = F.conv2d(x.mean(1, keepdim=True), torch.outer(taps, taps)[None, None], padding=1)
    return grey.expand_as(x).contiguous()
