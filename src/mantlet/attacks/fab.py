"""FAB (Croce and Hein, 2020): steps onto the linearised boundary, drawn back towards the sample."""

import torch
from torch import Tensor

from mantlet.attacks.apgd import each_target
from mantlet.attacks.closest import Closest, beyond
from mantlet.attacks.loop import Found, Model, Seed, Stop, misclassified, search, untouched
from mantlet.attacks.losses import targeted_margin
from mantlet.attacks.threat import Region, Threat, per_row

_OVERSHOOT, _MOST_BIAS, _RETREAT = 1.05, 0.1, 0.9  # the paper's eta, alpha and beta
_NEWTON_STEPS = 5


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return per_row(torch.linalg.vecdot(a.flatten(1), b.flatten(1)), a)


class Fab(Closest):
    def move(self, step: int, loss: Tensor, gradient: Tensor) -> Tensor:
        centre, margin = self.region.centre, per_row(loss, gradient)
        # From beyond the boundary, retreat along the line to the sample before stepping again.
        point = centre.lerp(self.point, torch.where(margin > 0, _RETREAT, 1.0))
        from_point, from_centre = (
            self._shortest_move(origin, gradient, _dot(gradient, self.point - origin) - margin)
            for origin in (point, centre)
        )
        near, far = (self.region.distance(centre + move) for move in (from_point, from_centre))
        bias = per_row((near / (near + far + 1e-12)).clamp(max=_MOST_BIAS), point)
        landing = point.add(from_point, alpha=_OVERSHOOT)
        return self.clip(landing.lerp_(centre.add(from_centre, alpha=_OVERSHOOT), bias))

    def _shortest_move(self, origin: Tensor, gradient: Tensor, gain: Tensor) -> Tensor:
        """Within the bounds, with `gradient . move = gain`.

        It is the steepest direction, stretched and clipped. The gain is concave in the stretch,
        so Newton's method reaches it from below.
        """
        gradient = gradient * gain.sign()
        direction = self.region.steepest(gradient)
        low, high = self.region.low - origin, self.region.high - origin
        rates = gradient * direction
        stretch, missing, slope = torch.zeros_like(gain), gain.abs(), _dot(gradient, direction)
        for _ in range(_NEWTON_STEPS):
            stretch = stretch + (missing / slope).nan_to_num(0, 0, 0)
            wanted = stretch * direction
            move = wanted.clamp(low, high)
            missing = gain.abs() - _dot(gradient, move)
            slope = _dot(rates, (move == wanted).to(rates.dtype))
        return move


def fab(
    model: Model,
    x: Tensor,
    y: Tensor,
    threat: Threat,
    *,
    steps: int = 100,
    targets: int = 9,
    stop: Stop = misclassified,
    seed: Seed = 0,
) -> Tensor:
    """Targeted FAB. A sample stops once it is misclassified within eps."""

    def towards(region: Region, goal: Tensor) -> Found:
        walker = Fab(region, region.centre, steps)

        def within_eps(points: Tensor, scores: Tensor, goal: Tensor) -> Tensor:
            return (walker.region.distance(points) <= 1) & stop(points, scores, goal)

        return search(model, walker, goal, targeted_margin, within_eps)

    with untouched(model, seed, x.device):
        return threat.around(x).project(each_target(model, beyond(threat, x), y, targets, towards))
