"""What training minimises. A defence is one entry of `DEFENCES`."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Generator, Tensor, nn
from torch.nn.functional import cross_entropy

from mantlet.attacks import Threat, perturb

_PGD_STEPS = 4


class Batch(NamedTuple):
    x: Tensor
    y: Tensor
    threat: Threat
    generator: Generator


class Defence(NamedTuple):
    loss: Callable[[nn.Module, Batch], Tensor]
    is_robust: bool = True
    """Whether it needs an eps, and weights are chosen by their accuracy under attack."""


def _plain(model: nn.Module, batch: Batch) -> Tensor:
    return cross_entropy(model(batch.x), batch.y)


def _adversarial(model: nn.Module, batch: Batch) -> Tensor:
    """Cross-entropy on PGD examples (Madry et al., 2018)."""
    x, y, threat, generator = batch
    return cross_entropy(model(perturb(model, x, y, threat, steps=_PGD_STEPS, seed=generator)), y)


DEFENCES = {"adv": Defence(_adversarial), "none": Defence(_plain, is_robust=False)}
