"""An attack on a classifier and its detector together.

A fixed weight on the detector's score fails in one way or the other for most samples, so each
sample has its own weight for each alarm, which rises while that alarm alone stands in the way.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from mantlet.attacks.loop import Walker
from mantlet.attacks.losses import margin, rival_scores, score_of
from mantlet.attacks.threat import Ball, Region, unit_rows

_SLACK = 0.1  # an alarm is pushed this far below zero, so that rounding does not bring it back
_GROWTH = 1.4
_MEMORY = 0.7
_WEIGHTS = 1e-3, 1e4
_LONGEST_MOVE = 3  # of one feature, in multiples of the typical move


class Gait(NamedTuple):
    size: float
    """The first step, as a share of eps."""
    blur: bool = False
    """Keeps to grey, smooth changes of an image, which look least like noise."""


class Evading(Walker):
    """For a model that gives `rivals` scores first and `alarms` last. Goals are (label, target).

    Its steps follow the gradient itself. Signs of it would leave noise on every feature.
    """

    def __init__(
        self, region: Region, start: Tensor, steps: int, gait: Gait, rivals: int, alarms: int
    ) -> None:
        super().__init__(region, start, steps)
        self.gait, self.rivals = gait, rivals
        self.weights = start.new_ones(len(start), alarms)
        self.mean = torch.zeros_like(start)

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
        if self.gait.blur and gradient.ndim == 4:
            gradient = _blurred(gradient)
        region, point = self.region, self.point
        blocked = torch.where(gradient > 0, point >= region.high, point <= region.low)
        self.mean.lerp_(unit_rows(gradient.masked_fill_(blocked, 0) * region.radius), 1 - _MEMORY)
        direction = unit_rows(self.mean)
        if not isinstance(region, Ball):
            direction.mul_(math.sqrt(point[0].numel())).clamp_(-_LONGEST_MOVE, _LONGEST_MOVE)
        size = self.gait.size * (1.05 + math.cos(math.pi * step / self.steps)) / 2
        return region.project(point.addcmul(direction, region.radius, value=size))


def _blurred(x: Tensor) -> Tensor:
    taps = x.new_tensor([0.25, 0.5, 0.25])
    grey = F.conv2d(x.mean(1, keepdim=True), torch.outer(taps, taps)[None, None], padding=1)
    return grey.expand_as(x).contiguous()
