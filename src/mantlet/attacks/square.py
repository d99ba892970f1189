"""Square attack (Andriushchenko et al., 2020): random search over windows, with no gradients."""

import bisect
import math

import torch
from torch import Generator, Tensor

from mantlet.attacks.loop import Model, Seed, Stop, Walker, misclassified, search, untouched
from mantlet.attacks.losses import Loss, margin
from mantlet.attacks.threat import Ball, Region, Threat, unit_rows

_HALVE_WINDOW_AFTER = (0.002, 0.01, 0.04, 0.1, 0.2, 0.4, 0.8)  # shares of the queries

Window = tuple[slice, slice, slice, slice]


def _planes(x: Tensor) -> Tensor:
    """A view as (rows, channels, height, width). A vector is one line of one plane."""
    height, width = (1, *x.shape[1:])[-2:]
    return x.view(len(x), -1, height, width)


class Square(Walker):
    """`share` is the first window's part of a plane. Without a `start`, it begins from stripes."""

    uses_gradient = False

    def __init__(
        self,
        region: Region,
        steps: int,
        generator: Generator,
        start: Tensor | None = None,
        share: float = 0.8,
    ) -> None:
        self.region, self.generator, self.share = region, generator, share
        super().__init__(region, self._stripes() if start is None else start, steps)

    def move(self, step: int, loss: Tensor, gradient: Tensor) -> Tensor:
        share = self.share / 2 ** bisect.bisect(_HALVE_WINDOW_AFTER, step / self.steps)
        if isinstance(self.region, Ball):
            return self._move_mass(self._window(share, least=3), self._window(share, least=3))
        return self._move_to_corner(self._window(share, least=1))

    def _move_to_corner(self, window: Window) -> Tensor:
        point = self.best.clone()
        part, low, high = (_planes(t)[window] for t in (point, self.region.low, self.region.high))
        upward = self._coins(*part.shape[:2], 1, 1)
        # A query that changes nothing is wasted, so such rows go the other way.
        idle = (torch.where(upward, high, low) == part).flatten(1).all(1)
        part.copy_(torch.where(upward ^ idle[:, None, None, None], high, low))
        return point

    def _move_mass(self, into: Window, out_of: Window) -> Tensor:
        """Spends on one window whatever the two held, and what was left of eps."""
        offset = self.region.offset(self.best)
        planes = _planes(offset)
        old = unit_rows(planes[into])
        planes[into] = planes[out_of] = 0
        spare = (1 - offset.flatten(1).square().sum(1)).clamp(min=0).sqrt()
        signs = self._coins(*old.shape[:2], 1, 1) * 2.0 - 1
        new = unit_rows(signs * self._bumps(*old.shape[2:]))
        planes[into] = unit_rows(old + new) * spare[:, None, None, None]
        return self.region.project(self.region.centre.addcmul(offset, self.region.radius))

    def _bumps(self, height: int, width: int) -> Tensor:
        """A peak beside a trough, one way round or the other."""
        down, across = (
            (torch.arange(size, device=self.best.device) + 0.5) * math.pi / size
            for size in (height, width)
        )
        waves = (2, 1) if width == 1 or (height > 1 and self._below(2)) else (1, 2)
        return torch.outer(torch.sin(waves[0] * down), torch.sin(waves[1] * across)) ** 3

    def _stripes(self) -> Tensor:
        region = self.region
        planes = _planes(region.centre)
        signs = self._coins(*planes.shape[:2], 1, planes.shape[3]) * 2.0 - 1
        direction = signs.expand_as(planes).reshape(region.centre.shape)
        return region.project(region.centre + region.steepest(direction))

    def _window(self, share: float, least: int) -> Window:
        """One place for all rows, so that a query is a slice."""
        height, width = _planes(self.best).shape[2:]
        area = share * height * width
        tall = min(max(round(math.sqrt(area)), least), height)
        wide = min(max(round(max(math.sqrt(area), area / height)), least), width)
        top, left = self._below(height - tall + 1), self._below(width - wide + 1)
        return slice(None), slice(None), slice(top, top + tall), slice(left, left + wide)

    def _coins(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.generator, device=self.generator.device) < 0.5

    def _below(self, limit: int) -> int:
        return int(torch.randint(limit, (), generator=self.generator, device=self.generator.device))


def square(
    model: Model,
    x: Tensor,
    y: Tensor,
    threat: Threat,
    *,
    queries: int = 5000,
    loss: Loss = margin,
    stop: Stop = misclassified,
    seed: Seed = 0,
) -> Tensor:
    """Each sample's first misclassified point, else its highest loss."""
    with untouched(model, seed, x.device) as generator:
        walker = Square(threat.around(x), queries, generator)
        return search(model, walker, y, loss, stop).points
