"""Adversarial examples from an attacker who does not know of the detector."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mantlet.attacks import Threat, cw, fgsm, perturb, square
from mantlet.attacks.loop import Model
from mantlet.data import Domain, Split
from mantlet.detection.benign import as_jpeg, has_jpeg, is_bytes, to_bytes
from mantlet.evaluation.exposure import expose
from mantlet.evaluation.kernels import has_fast_bfloat16, in_bfloat16, streamlined
from mantlet.evaluation.subject import best_device
from mantlet.network import Network, Runner, to_module
from mantlet.progress import Progress

FGSM, PGD, CW, SQUARE = "FGSM", "PGD", "CW-L2", "Square"
FAINT_FGSM, FAINT_PGD = "FGSM at eps/4", "PGD at eps/4"
GREY_PGD, JPEG_PGD = "grey PGD", "PGD saved as JPEG"
AT_FULL_STRENGTH = FGSM, PGD, GREY_PGD
PLAIN = FGSM, PGD, CW
"""The attacks that a detector must find. The others are made to be hard to see."""

_MULTIPLICATIONS = 5e9  # in one pass over the attacked samples
_SAMPLES = 48, 400
_VALUES_A_BATCH = 1 << 19
_WORTH_BFLOAT16 = 2_000_000  # multiplications a sample
_PGD_STEPS = 10
_STRETCHES, _BISECTIONS = (0.5, 4.5), 9


@dataclass(frozen=True)
class Plan:
    """How hard each attack tries. No steps leave it out."""

    cw_steps: int
    """For each of its five weights."""
    queries: int
    long_share: float = 1 / 4
    """Of the samples, for CW-L2 and Square."""


FOR_FITTING = Plan(0, 20)
# A hurried CW overshoots the boundary, as other people's often do: the margin must allow for it.
FOR_CHOOSING = Plan(8, 50)
FOR_MEASURING = Plan(20, 200)


def affordable(network: Network) -> int:
    """How many samples to attack."""
    return int(np.clip(_MULTIPLICATIONS / max(network.multiplications, 1), *_SAMPLES))


@dataclass(frozen=True)
class Attacker:
    network: Network
    eps: float
    domain: Domain
    seed: int

    def outcomes(self, split: Split, plan: Plan, task: str) -> dict[str, tuple[NDArray, NDArray]]:
        """Each attack's points for the samples that were right, and which fool the model."""
        split = split[self._labels(split.x) == split.y]
        attempts = self.attempts(split, plan, task).items()
        return {name: (x, self._labels(x) != split.y[: len(x)]) for name, x in attempts}

    def attempts(self, split: Split, plan: Plan, task: str) -> dict[str, NDArray]:
        """For each attack, its points for the first samples. Images of bytes stay bytes."""
        on_bytes = self.domain.is_image and is_bytes(split.x)
        attacks, found = list(self._attacks(plan, on_bytes)), {}
        progress = Progress(task, len(attacks))
        for name, attack, threat in attacks:
            part = (
                split[: math.ceil(plan.long_share * len(split))] if name in (CW, SQUARE) else split
            )
            points = self._in_batches(partial(attack, threat=threat, seed=self.seed), part)
            if name == CW:
                points = self._just_across(part, points, on_bytes)
            elif on_bytes:
                reach = int(255 * threat.eps + 1e-3) / 255
                points = to_bytes(part.x + to_bytes(points - part.x).clip(-reach, reach))
            found[name] = points
            progress.advance()
        if has_jpeg(self.domain):
            found[JPEG_PGD] = as_jpeg(found[PGD])
        return found

    def _attacks(
        self, plan: Plan, on_bytes: bool
    ) -> Iterator[tuple[str, Callable[..., Tensor], Threat]]:
        rough, exact = self._models
        full = Threat(self.eps, "linf", self.domain)
        faint = replace(full, eps=max(self.eps / 4, on_bytes * min(self.eps, 1 / 255)))
        pgd = partial(perturb, rough, steps=_PGD_STEPS)
        yield FGSM, partial(fgsm, rough), full
        yield PGD, pgd, full
        if plan.cw_steps:
            ball = Threat(self.eps * math.sqrt(self.domain.low.size), "l2", self.domain)
            yield CW, partial(cw, exact, steps=plan.cw_steps), ball
        yield FAINT_FGSM, partial(fgsm, rough), faint
        yield FAINT_PGD, pgd, faint
        if self.domain.is_image and len(self.domain.low) == 3:
            yield GREY_PGD, partial(_grey_pgd, rough, steps=_PGD_STEPS), full
        yield SQUARE, partial(square, rough, queries=plan.queries), full

    def _just_across(self, part: Split, points: NDArray, on_bytes: bool) -> NDArray:
        """Rounding undoes a closest example, so each is stretched until it survives that."""

        def stretched(factor: NDArray) -> NDArray:
            moved = (part.x + factor * (points - part.x)).clip(self.domain.low, self.domain.high)
            return to_bytes(moved) if on_bytes else moved

        shape = (-1, *[1] * (points.ndim - 1))
        short, long = (np.full(len(part), end, "f4").reshape(shape) for end in _STRETCHES)
        for _ in range(_BISECTIONS if len(part) else 0):
            middle = (short + long) / 2
            fools = (self._labels(stretched(middle)) != part.y).reshape(shape)
            short, long = np.where(fools, short, middle), np.where(fools, middle, long)
        return stretched(long)

    def _in_batches(self, attack: Callable[..., Tensor], split: Split) -> NDArray:
        size = max(4, _VALUES_A_BATCH // max(map(math.prod, self.network.shapes.values())))
        points = np.empty_like(split.x)
        for start in range(0, len(split), size):
            part = split[start : start + size]
            x, y = (torch.tensor(array, device=best_device()) for array in (part.x, part.y))
            points[start : start + size] = attack(x, y).cpu().numpy()
        return points

    def _labels(self, x: NDArray) -> NDArray:
        return self._runner(x).argmax(1)

    @cached_property
    def _runner(self) -> Runner:
        return Runner(self.network)

    @cached_property
    def _models(self) -> tuple[Model, Model]:
        """A quick one and an exact one, with nothing that hides their gradients."""
        exposed, device = streamlined(expose(self.network).network), best_device()
        exact = rough = to_module(exposed).to(device)
        if exposed.multiplications > _WORTH_BFLOAT16 and has_fast_bfloat16(device):
            rough = in_bfloat16(exposed).to(device)
        classes = self.network.classes
        return (lambda x: rough(x)[:, :classes]), (lambda x: exact(x)[:, :classes])


def _grey_pgd(model: Model, x: Tensor, y: Tensor, threat: Threat, steps: int, seed: int) -> Tensor:
    """Moves the three colours of a pixel alike, which leaves no colour noise."""

    def with_grey_gradient(points: Tensor) -> Tensor:
        grey = points.mean(1, keepdim=True)
        return model(points.detach() + (grey - grey.detach()))

    return perturb(with_grey_gradient, x, y, threat, steps=steps, start=x, seed=seed)
