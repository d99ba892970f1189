"""Under L2, a threshold makes small moves worthless, so eps goes on flipping a few features."""

import torch
from torch import Tensor

from mantlet.attacks.loop import Walker
from mantlet.attacks.threat import Region
from mantlet.evaluation.exposure import Window

_MEMORY = 0.75


class Flips(Walker):
    """Fills eps, as a knapsack, with the crossings that gain most for their length."""

    def __init__(self, region: Region, start: Tensor, steps: int, window: Window) -> None:
        super().__init__(region, start, steps)
        self.window, self.mean = window, torch.zeros_like(start)

    def move(self, step: int, loss: Tensor, gradient: Tensor) -> Tensor:
        region, low, high = self.region, self.window.low, self.window.high
        self.mean.lerp_(gradient, 1 - _MEMORY)
        across = torch.where(self.mean > 0, high, low).clamp(region.low, region.high)
        gains = self.mean * (across.clamp(low, high) - region.centre.clamp(low, high))
        costs = region.offset(across).square_().flatten(1)
        worth, order = (gains.flatten(1) / (costs + 1e-12)).sort(descending=True)
        fits = (costs.gather(1, order).cumsum(1) <= 1) & (worth > 0)
        return across.where(fits.scatter(1, order, fits).view_as(across), region.centre)
