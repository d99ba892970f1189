"""What a run learns, and in which order."""

from collections.abc import Callable, Iterable
from copy import deepcopy
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mantlet.network import Network
from mantlet.training.causal import REGRESSIONS, Causes
from mantlet.training.defences import Batch, Help, Step
from mantlet.training.heads import HEADS
from mantlet.training.optimisers import OPTIMISERS, Optimiser
from mantlet.training.recipe import Recipe
from mantlet.training.trainee import Trainee

_DECAY_EPOCHS = 16  # at the peak rate, weights forget over this long
_FASTEST_DECAY = 3e-3


class Phase(NamedTuple):
    title: str
    losses: Callable[[Batch], Iterable[Tensor]]
    """One for each optimiser, each asked for after the one before has stepped."""
    optimisers: list[Optimiser]
    epochs: float = 1.0
    """As a multiple of the recipe's."""
    cost: float = 1.0
    """Of a sample, roughly, beside the main phase's: it shares out a time budget."""
    checkpoints: tuple[float, ...] = ()
    """When the model is validated. A phase with none leaves it alone."""
    warms_up: bool = False


class Learners(nn.Module):
    """Everything that has weights in a run.

    `origin` is "fresh", "given", "robust" for a model that this defence has trained already, or
    "frozen" for one whose causes are only to be estimated.
    """

    def __init__(
        self, body: Network, classes: int, recipe: Recipe, origin: str, device: torch.device
    ) -> None:
        super().__init__()
        self._recipe, self._origin = recipe, origin
        head = HEADS[str(recipe.head)](classes)
        self.model, self.average = (Trainee(body, deepcopy(head), device) for _ in range(2))
        self.model.log_gain.requires_grad_(origin == "given")
        self.average.eval().requires_grad_(False)
        self.defence = recipe.method(recipe.attack_steps or 1, recipe.step_size, recipe.tradeoff)
        if isinstance(self.defence, Help):
            self.defence.standard = Trainee(body, deepcopy(head), device)
        regression = REGRESSIONS[recipe.regression or "scaled"]
        self.causes = Causes(body, regression).to(device) if recipe.cafe else None

    def numbers(self) -> list[Tensor]:
        """Every weight and statistic."""
        return [tensor for tensor in self.state_dict().values() if tensor.is_floating_point()]

    def statistics(self) -> list[Tensor]:
        """What a forward pass may change, as batch normalisation does."""
        models = filter(None, (self.model, self.defence.standard))
        layers = (layer for model in models for layer in model.body.layers)
        found = (getattr(layer, name) for layer in layers for name in layer.op.statistics)
        return [tensor for tensor in found if tensor.ndim <= 1]

    def phases(self, steps_an_epoch: int) -> list[Phase]:
        recipe, origin = self._recipe, self._origin
        method = OPTIMISERS[str(recipe.optimiser)]
        decay = method.decay if recipe.decay is None else recipe.decay
        if decay is None:
            decay = min(1 / steps_an_epoch / _DECAY_EPOCHS, _FASTEST_DECAY) / method.rate
        shares = {"fresh": 1.0, "given": method.tuning, "robust": method.finishing}

        def optimisers(model: Trainee, origin: str = origin) -> list[Optimiser]:
            rate = (recipe.rate or method.rate) * shares[origin]
            return [Optimiser(method, model.parameters(), rate, decay)]

        phases, causes = [], self.causes
        if origin == "frozen":
            return [self._regression()]
        if standard := self.defence.standard:
            plain = Phase("Training HELP's standard model", self._standard, optimisers(standard))
            phases.append(plain._replace(epochs=0.5, cost=0.2))
        if not (causes and origin == "robust"):
            main = Phase("Training", self._defended, optimisers(self.model))
            phases.append(main._replace(checkpoints=(0.7, 0.85, 1.0), warms_up=origin != "robust"))
        if causes:
            # The paper's 30, 10 and 4 epochs. A robust model's epochs are all inoculation's.
            unit = 1 / 4 if origin == "robust" else 1 / 30
            finishing = optimisers(self.model, "robust")
            phases += [
                self._regression()._replace(epochs=10 * unit, cost=0.8),
                Phase("Inoculating", self._inoculated, finishing, 4 * unit, 2.0, (0.5, 1.0)),
            ]
        return phases

    def _step(self, batch: Batch) -> Step:
        return Step(self.model.train(), batch, self.defence)

    def _standard(self, batch: Batch) -> list[Tensor]:
        assert self.defence.standard
        return [Step(self.defence.standard.train(), batch, self.defence).clean.loss]

    def _defended(self, batch: Batch) -> list[Tensor]:
        return [self.defence(self._step(batch))]

    def _inoculated(self, batch: Batch) -> list[Tensor]:
        assert self.causes
        step = self._step(batch)
        return [self.defence(step) + self.causes.inoculation(step, self.defence.steps)]

    def _regression(self) -> Phase:
        causes = self.causes
        assert causes
        rate = causes.method.rate
        parts = [
            Optimiser(OPTIMISERS["adam"], m.parameters(), rate, 1e-2) for m in causes.children()
        ]
        return Phase("Estimating causes", lambda batch: causes.regression(self._step(batch)), parts)
