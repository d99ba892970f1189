"""CAFE (Kim, Lee and Ro, 2023): causal features by adversarial instrumental variable regression.

The instrument is Z, the change that an attack makes to a layer's features. A test function g looks
for the change that misleads most, and a hypothesis h for the one that leads back to the label.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mantlet.attacks import perturb
from mantlet.attacks.losses import cross_entropy
from mantlet.errors import InputError
from mantlet.network import INPUT, Network, ops
from mantlet.training.defences import Step, divergence
from mantlet.training.trainee import Trainee

FEATURES = "Adv", "CF", "CC", "AC"

_START_NOISE = 0.03  # as a share of eps
_HIDDEN = 32, 256


def split_point(network: Network) -> str:
    """The last map that every path passes; without one, the last hidden layer."""
    last_reader = {name: place for place, node in enumerate(network.nodes) for name in node.inputs}
    reach, has_learnt, cuts = last_reader[INPUT], False, []
    last_learned = max(place for place, node in enumerate(network.nodes) if node.op.learned)
    for place, node in enumerate(network.nodes[:last_learned]):
        has_learnt |= node.op.learned
        if has_learnt and reach <= place and not isinstance(node.op, ops.Reshape | ops.Transpose):
            cuts.append(node)
        reach = max(reach, last_reader[node.name])
    if not cuts:
        raise InputError("causal features need a hidden layer, and this model has none")
    maps = [node for node in cuts if len(node.shape) == 3 and math.prod(node.shape[1:]) > 1]
    return (maps or cuts)[-1].name


def _regressor(shape: tuple[int, ...]) -> nn.Module:
    """Three layers as wide as the features, which keep their shape.

    Without the normalisation h's answer would grow with g's, and g could win by size alone.
    """
    is_map = len(shape) == 3
    size = shape[0] if is_map else shape[-1]
    hidden = min(max(size, _HIDDEN[0]), _HIDDEN[1])

    def layer(inputs: int, outputs: int) -> nn.Module:
        return nn.Conv2d(inputs, outputs, 3, padding=1) if is_map else nn.Linear(inputs, outputs)

    def stage(inputs: int) -> list[nn.Module]:
        norm = nn.GroupNorm(1, hidden) if is_map else nn.LayerNorm(hidden)
        return [layer(inputs, hidden), norm, nn.ReLU()]

    return nn.Sequential(*stage(size), *stage(hidden), layer(hidden, size))


class Regression(NamedTuple):
    rate: float
    is_scaled: bool
    """Whether g's distance from Z counts in units of Z. In the features' own units it may be too
    small to hold g back: g then grows without end, and h learns nothing about Z."""


REGRESSIONS: dict[str, Regression] = {
    "scaled": Regression(1e-3, True),
    "paper": Regression(1e-4, False),
}


class Causes(nn.Module):
    def __init__(self, network: Network, method: Regression) -> None:
        super().__init__()
        self.method = method
        self.layer = split_point(network)
        self.g, self.h = (_regressor(network.shapes[self.layer]) for _ in range(2))

    @torch.no_grad()
    def instrument(self, model: Trainee, x: Tensor, examples: Tensor) -> tuple[Tensor, Tensor]:
        """The natural features, and Z."""
        natural = model.features(x, self.layer)
        return natural, model.features(examples, self.layer) - natural

    def features(self, natural: Tensor, z: Tensor) -> dict[str, Tensor]:
        counterfactual = self.g(z)
        changes = z, counterfactual, self.h(counterfactual), self.h(z)
        return {name: natural + change for name, change in zip(FEATURES, changes, strict=True)}

    def scores(self, model: Trainee, features: Tensor) -> Tensor:
        return model.head.scores(model.from_features(features, self.layer))

    def regression(self, step: Step) -> Iterator[Tensor]:
        """AMR-GMM on a frozen model: g's loss, and then, once g has moved, h's."""
        model, (x, y, *_) = step.model.eval(), step.batch
        natural, z = self.instrument(model, x, step.examples)

        def moment(change: Tensor) -> Tensor:
            with model.precision():
                causal = self.h(change)
            # The two signs cancel: this is the product of the true class's log-probabilities.
            first, second = (self.scores(model, natural + part) for part in (causal, change))
            return (cross_entropy(first, y) * cross_entropy(second, y)).mean()

        with model.precision():
            change = self.g(z).float()
        unit = z.square().mean() + 1e-12 if self.method.is_scaled else 1
        yield (change - z).square().mean() / unit - moment(change)
        with torch.no_grad(), model.precision():
            change = self.g(z).float()
        yield moment(change)

    def inoculation(self, step: Step, steps: int) -> Tensor:
        """Draws the attacked prediction towards that of an image with the causal features."""
        model, (x, _, threat, seed, *_), examples = step.model, step.batch, step.examples
        with torch.no_grad():
            natural, z = self.instrument(model.eval(), x, examples)
            target = self.scores(model, natural + self.h(z))
            model.train()
        start = x.lerp(threat.around(x).random(seed), _START_NOISE)
        inverted = perturb(
            model, x, target, threat, steps=steps, start=start, loss=_closeness, seed=seed
        )
        return divergence(step.attacked.scores, model(inverted)).mean()


def _closeness(scores: Tensor, target: Tensor) -> Tensor:
    return -divergence(scores, target)
