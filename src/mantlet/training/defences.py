"""What training minimises. A defence is one entry of `DEFENCES`, or a function of a `Step`."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Generator, Tensor, nn

from mantlet import workers
from mantlet.attacks import Threat, perturb, pgd
from mantlet.attacks.losses import Loss, cross_entropy, rival_scores, score_of
from mantlet.errors import InputError
from mantlet.evaluation.chosen import check_arguments, name_of
from mantlet.progress import log
from mantlet.training.trainee import Judged, Trainee

_VALIDATION_STEPS = 20


class Batch(NamedTuple):
    x: Tensor
    y: Tensor
    threat: Threat
    generator: Generator
    number: int = 0
    """Of steps before this one."""
    ramp: float = 1.0
    """The share of the full eps that `threat` has reached."""


class Step:
    """One batch under one model. Each part is worked out when a loss first asks for it."""

    def __init__(self, model: Trainee, batch: Batch, defence: "Defence") -> None:
        self.model, self.batch, self._defence = model, batch, defence
        model.redraw()

    @cached_property
    def clean(self) -> Judged:
        with torch.enable_grad():  # whoever asks first, the loss may need it later
            return self.model.judge(self.batch.x, self.batch.y)

    @cached_property
    def examples(self) -> Tensor:
        """The defence's adversarial examples."""
        return self._defence.attack(self)

    @cached_property
    def attacked(self) -> Judged:
        return self.model.judge(self.examples, self.batch.y)


def divergence(first: Tensor, second: Tensor) -> Tensor:
    """KL(first || second) for each row of two sets of scores."""
    first, second = first.log_softmax(1), second.log_softmax(1)
    return (first.exp() * (first - second)).sum(1)


class Defence(nn.Module):
    """ADV: the loss on PGD examples (Madry et al., 2018). The others change a method or two.

    Buffers are saved with each checkpoint.
    """

    is_robust = True
    """Whether it needs an eps, and weights are chosen by `withstands`."""
    needs_graph = False
    """Whether it bounds the model, which a user's module then has to be imported for."""
    weight = 0.0
    """Of the loss's second term; `--tradeoff` replaces it."""

    def __init__(self, steps: int, step_size: float | None, weight: float | None = None) -> None:
        super().__init__()
        self.steps, self.step_size = steps, step_size
        self.weight = self.weight if weight is None else weight
        self.standard: Trainee | None = None
        """A model trained without attacks, for the defence that needs one."""

    def forward(self, step: Step) -> Tensor:
        return step.attacked.loss

    def attack(self, step: Step) -> Tensor:
        return self.climb(step, cross_entropy, step.batch.y)

    def climb(self, step: Step, loss: Loss, goal: Tensor) -> Tensor:
        x, _, threat, seed, *_ = step.batch
        settings = {"steps": self.steps, "step_size": self.step_size, "loss": loss, "seed": seed}
        return perturb(step.model, x, goal, threat, **settings)  # type: ignore[arg-type]

    def withstands(self, model: Trainee, batch: Batch) -> Tensor:
        """For each validation sample."""
        x, y, threat, seed, *_ = batch
        points = pgd(model, x, y, threat, steps=_VALIDATION_STEPS, seed=seed)
        return model.head.labels(model.outputs(points)) == y


class Plain(Defence):
    is_robust = False

    def forward(self, step: Step) -> Tensor:
        return step.clean.loss


class Trades(Defence):
    """The clean loss, plus the divergence that an attack can cause (Zhang et al., 2019)."""

    weight = 6.0

    def forward(self, step: Step) -> Tensor:
        return self.combine(step.clean, step.attacked)

    def combine(self, clean: Judged, attacked: Judged) -> Tensor:
        return clean.loss + self.weight * divergence(clean.scores, attacked.scores).mean()

    def attack(self, step: Step) -> Tensor:
        clean = step.clean.scores.detach()
        return self.climb(step, lambda scores, goal: divergence(goal, scores), clean)


class Mart(Defence):
    """Most care for the samples that are misclassified even when clean (Wang et al., 2020)."""

    weight = 5.0

    def forward(self, step: Step) -> Tensor:
        (scores, loss), clean, y = step.attacked, step.clean.scores, step.batch.y
        runner_up = rival_scores(scores.softmax(1), y).amax(1)
        doubt = 1 - score_of(clean.softmax(1), y)
        rest = self.weight * doubt * divergence(clean, scores) - (1.0001 - runner_up).log()
        return loss + rest.mean()


class Awp(Trades):
    """TRADES, at the worst weights nearby (Wu et al., 2020). The weights themselves never move."""

    reach = 0.005
    """As a share of each layer's norm."""

    def forward(self, step: Step) -> Tensor:
        model, (x, y, *_) = step.model, step.batch
        weights = {name: w for name, w in model.body.named_parameters() if w.ndim > 1}
        loss = super().forward(step)
        slopes = torch.autograd.grad(loss, [*weights.values()], None, True, materialize_grads=True)
        worst = {
            name: w + slope * (self.reach * w.detach().norm() / (slope.norm() + 1e-20))
            for (name, w), slope in zip(weights.items(), slopes, strict=True)
        }
        return self.combine(model.judge(x, y, worst), model.judge(step.examples, y, worst))


class Help(Trades):
    """TRADES, and a standard model's label at twice the distance (Rade and Moosavi, 2022)."""

    helper_weight = 0.25

    def forward(self, step: Step) -> Tensor:
        assert self.standard
        with torch.no_grad():
            labels = self.standard.head.labels(self.standard.eval().outputs(step.examples))
        helpers = step.model.judge(2 * step.examples - step.batch.x, labels)
        return super().forward(step) + self.helper_weight * helpers.loss


class Fast(Defence):
    """One step from a random start (Wong et al., 2020), and PGD once that stops working.

    In catastrophic overfitting a model learns to beat the single step alone. The sign is a batch
    on which PGD succeeds far more often.
    """

    check_every, checking_steps, largest_gap = 25, 5, 0.2
    has_overfitted: Tensor

    def __init__(self, steps: int, step_size: float | None, weight: float | None = None) -> None:
        super().__init__(max(steps, self.checking_steps), step_size)
        self.register_buffer("has_overfitted", torch.tensor(False))

    def attack(self, step: Step) -> Tensor:
        if self.has_overfitted:
            return super().attack(step)
        model, (x, y, threat, seed, number, _) = step.model, step.batch
        single = perturb(model, x, y, threat, steps=1, step_size=1.25, seed=seed)
        if number % self.check_every:
            return single
        several = super().attack(step)
        with torch.no_grad():
            model.eval()
            lost = (model(single).argmax(1) == y).float() - (model(several).argmax(1) == y).float()
            model.train()
        lost = torch.cat(workers.current().gather(lost.cpu()))  # so that all switch together
        if lost.mean() - 2 * lost.std() / len(lost) ** 0.5 > self.largest_gap:
            self.has_overfitted.fill_(True)
            log.warning("Catastrophic overfitting at step %d: going on with PGD.", number)
        return several


class Intervals(Defence):
    """The loss of the worst outputs that interval bounds allow (Gowal et al., 2018).

    That term grows with eps until it has `weight` times the clean loss's weight.
    """

    weight = 3.0
    needs_graph = True

    def forward(self, step: Step) -> Tensor:
        clean, (x, y, threat, *_) = step.clean.loss, step.batch
        box, ramp = threat.around(x), step.batch.ramp
        # A new network's bounds are vast, so its boxes start smaller still than an attack's.
        worst = step.model.worst(x.lerp(box.low, ramp), x.lerp(box.high, ramp), y)
        share = ramp * self.weight / (1 + self.weight)
        return torch.lerp(clean, step.model.head.loss(worst, y).mean(), share)

    def withstands(self, model: Trainee, batch: Batch) -> Tensor:
        box = batch.threat.around(batch.x)
        return model.head.labels(model.worst(box.low, box.high, batch.y)) == batch.y


DEFENCES: dict[str, type[Defence]] = {
    "none": Plain,
    "adv": Defence,
    "trades": Trades,
    "mart": Mart,
    "awp": Awp,
    "help": Help,
    "fast": Fast,
    "ibp": Intervals,
}


def defence_of(loss: Callable[[Step], Tensor]) -> type[Defence]:
    """A user's own loss, with ADV's attack."""
    check_arguments(loss, "a defence", "step")

    class Own(Defence):
        def forward(self, step: Step) -> Tensor:
            value = loss(step)
            if not (isinstance(value, Tensor) and value.numel() == 1 and value.requires_grad):
                found = tuple(value.shape) if isinstance(value, Tensor) else type(value).__name__
                raise InputError(
                    f"the defence {name_of(loss)} must return the loss as a tensor of one value "
                    f"that depends on the weights, and returned {found}"
                )
            return value

    return Own
