"""What the attacker may do. A norm supplies an attack's start, step and projection."""

from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np
import torch
from torch import Generator, Tensor

from mantlet.data.dataset import Domain
from mantlet.errors import InputError

Norm = Literal["linf", "l2"]


def per_row(values: Tensor, like: Tensor) -> Tensor:
    """One value a row, shaped to broadcast over the rows of `like`."""
    return values.reshape(-1, *[1] * (like.ndim - 1))


def row_norms(x: Tensor) -> Tensor:
    return per_row(torch.linalg.vector_norm(x.flatten(1), dim=1), x)


def unit_rows(x: Tensor) -> Tensor:
    """Rows of length one, however faint they were. A row of zeros stays so."""
    tiny = torch.finfo(x.dtype).tiny
    x = x / per_row(x.flatten(1).abs().amax(1), x).clamp(min=tiny)
    return x / row_norms(x).clamp(min=tiny)


@dataclass(frozen=True)
class Region:
    """The inputs allowed around each of a batch of samples. This base is a box, as under Linf."""

    centre: Tensor
    low: Tensor
    high: Tensor
    radius: Tensor
    """How far eps reaches along each feature: one row for all samples, or one row each."""

    def __len__(self) -> int:
        return len(self.centre)

    def __getitem__(self, rows: Tensor) -> Self:
        centre, low, high = (t.index_select(0, rows) for t in (self.centre, self.low, self.high))
        radius = self.radius if len(self.radius) == 1 else self.radius.index_select(0, rows)
        return type(self)(centre, low, high, radius)

    def random(self, generator: Generator) -> Tensor:
        noise = torch.empty_like(self.centre).uniform_(-1, 1, generator=generator)
        return self.project(torch.addcmul(self.centre, noise, self.radius))

    def steepest(self, gradient: Tensor) -> Tensor:
        """The move of length eps that gains most along `gradient`."""
        return gradient.sign().mul_(self.radius)

    def project(self, point: Tensor) -> Tensor:
        """The allowed point that stands for `point`, which may be overwritten."""
        return point.clamp_(self.low, self.high)

    def offset(self, point: Tensor) -> Tensor:
        """From the centre, in units of eps. A feature that may not move counts as zero."""
        return (point - self.centre) * self.radius.reciprocal().nan_to_num(posinf=0)

    def distance(self, point: Tensor) -> Tensor:
        """From the centre, in the region's norm and in units of eps."""
        return self.offset(point).flatten(1).abs().amax(1)


class Ball(Region):
    """The part of the box within an L2 distance of eps."""

    def random(self, generator: Generator) -> Tensor:
        noise = torch.empty_like(self.centre).normal_(generator=generator)
        return self.project(torch.addcmul(self.centre, unit_rows(noise), self.radius))

    def steepest(self, gradient: Tensor) -> Tensor:
        return unit_rows(gradient * self.radius).mul_(self.radius)

    def project(self, point: Tensor) -> Tensor:
        # Clipping first spends none of eps on moves that the bounds would undo.
        point = point.clamp_(self.low, self.high)
        shrink = per_row(self.distance(point), point).clamp(min=1).reciprocal()
        return torch.lerp(self.centre, point, shrink)

    def distance(self, point: Tensor) -> Tensor:
        return row_norms(self.offset(point)).flatten()


@dataclass(frozen=True)
class Threat:
    """Moves of at most `eps` in `norm`, counted in the domain's `eps_unit`, within its bounds."""

    eps: float
    norm: Norm = "linf"
    domain: Domain | None = None
    """None stands for pixels in [0, 1]."""

    def __post_init__(self) -> None:
        if self.norm not in ("linf", "l2"):
            raise InputError(f"the norm must be linf or l2, not {self.norm!r}")
        if not 0 <= self.eps < float("inf"):
            raise InputError(f"eps must be zero or more, and finite, not {self.eps}")

    def anywhere(self, x: Tensor) -> Region:
        """The region for an eps that reaches every input of the domain."""
        domain = self.domain or Domain.pixels(tuple(x.shape[1:]))
        moves = domain.eps_unit > 0
        spans = (domain.high - domain.low)[moves] / domain.eps_unit[moves]
        widest = spans.max() if self.norm == "linf" else np.linalg.norm(spans)
        return replace(self, eps=float(widest)).around(x)

    def around(self, x: Tensor) -> Region:
        x = x.detach().contiguous()
        domain = self.domain or Domain.pixels(tuple(x.shape[1:]))
        floor, ceiling, unit = (
            torch.tensor(array, dtype=x.dtype, device=x.device)[None]
            for array in (domain.low, domain.high, domain.eps_unit)
        )
        radius = self.eps * unit
        # Bounds taken from training data need not hold a test sample, which must stay allowed.
        low = torch.clamp(floor, x - radius, x)
        high = torch.clamp(ceiling, x, x + radius)
        return (Region if self.norm == "linf" else Ball)(x, low, high, radius)
