"""What the attacks that seek the closest adversarial example share."""

from dataclasses import replace

import torch
from torch import Tensor

from mantlet.attacks.loop import Walker
from mantlet.attacks.threat import Region, Threat

_REACH = 16


def beyond(threat: Threat, x: Tensor) -> Region:
    """Room to walk outside the threat. Distances stay in units of the threat's eps."""
    wide = replace(threat, eps=threat.eps * _REACH).around(x)
    return replace(wide, radius=wide.radius / _REACH)


class Closest(Walker):
    """Its best point is the closest whose loss, a margin, was positive."""

    def observe(self, loss: Tensor) -> None:
        super().observe(torch.where(loss > 0, -self.region.distance(self.point), -torch.inf))

    def clip(self, point: Tensor) -> Tensor:
        return point.clamp_(self.region.low, self.region.high)
