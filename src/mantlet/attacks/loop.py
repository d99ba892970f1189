"""The loop that every attack runs: score the points, drop the finished rows, move the rest."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Generator, Tensor, nn

from mantlet.attacks.losses import Loss, labels_of
from mantlet.attacks.threat import Region, per_row

Model = Callable[[Tensor], Tensor]
Seed = int | Generator
Stop = Callable[[Tensor, Tensor, Tensor], Tensor]
"""From points, their scores and their goals: the rows that need no more steps."""


class Found(NamedTuple):
    points: Tensor
    """For each row, the point at which it stopped, or else the best that it saw."""
    losses: Tensor
    stopped: Tensor


def misclassified(points: Tensor, scores: Tensor, goal: Tensor) -> Tensor:
    return scores.argmax(1) != labels_of(goal)


class Walker:
    """An attack's state and its rule for moving. Every tensor attribute has a row a sample."""

    uses_gradient = True

    def __init__(self, region: Region, start: Tensor, steps: int) -> None:
        self.region, self.point, self.steps = region, start, steps
        self.best = start.clone()
        self.best_loss = start.new_full((len(start),), -torch.inf)
        self.improved = torch.ones_like(self.best_loss, dtype=torch.bool)

    def observe(self, loss: Tensor) -> None:
        self.improved = loss > self.best_loss
        self.best_loss = torch.where(self.improved, loss, self.best_loss)
        copy_rows(self.best, self.point, self.improved)

    def move(self, step: int, loss: Tensor, gradient: Tensor) -> Tensor:
        """The next point. `gradient` is the walker's to overwrite."""
        raise NotImplementedError

    def keep(self, rows: Tensor) -> None:
        for name, value in vars(self).items():
            if isinstance(value, Tensor | Region):
                setattr(self, name, value[rows])


def copy_rows(into: Tensor, source: Tensor, rows: Tensor) -> None:
    """`into[rows] = source[rows]` for a mask, in one vectorised pass."""
    into.lerp_(source, per_row(rows.to(into.dtype), into))


def probe(
    model: Model, points: Tensor, goal: Tensor, loss: Loss, with_gradient: bool = True
) -> tuple[Tensor, Tensor, Tensor]:
    """Scores, losses and the gradient at `points`; no parameter's `.grad` is touched.

    The gradient is zero where the model gives none or NaN, and empty if not asked for.
    """
    with torch.set_grad_enabled(with_gradient):
        # Tensors that were made in inference mode can take no part in a gradient.
        points, goal = (t.clone() if t.is_inference() else t for t in (points, goal))
        points = points.detach().requires_grad_(with_gradient)
        scores = model(points)
        losses = loss(scores, goal)
        if with_gradient and losses.requires_grad:
            (gradient,) = torch.autograd.grad(losses.sum(), points, materialize_grads=True)
            gradient = gradient.contiguous().nan_to_num_(0.0)
        else:
            gradient = (
                torch.zeros_like(points) if with_gradient else losses.detach()[:, None][:, :0]
            )
    return scores.detach(), losses.detach(), gradient


def search(model: Model, walker: Walker, goal: Tensor, loss: Loss, stop: Stop | None) -> Found:
    """Walks until `stop` has ended every row or the steps run out."""
    rows = torch.arange(len(goal), device=goal.device)
    found = Found(
        torch.empty_like(walker.point), walker.best_loss.clone(), torch.zeros_like(walker.improved)
    )
    for step in range(walker.steps + 1 if len(rows) else 0):
        is_last = step == walker.steps
        with_gradient = walker.uses_gradient and not is_last
        scores, losses, gradient = probe(model, walker.point, goal, loss, with_gradient)
        walker.observe(losses)
        if stop and (done := stop(walker.point, scores, goal)).any():
            found.points[rows[done]] = walker.point[done]
            found.losses[rows[done]] = losses[done]
            found.stopped[rows[done]] = True
            going = (~done).nonzero()[:, 0]
            walker.keep(going)
            rows, goal, losses, gradient = rows[going], goal[going], losses[going], gradient[going]
        if is_last or not len(rows):
            break
        walker.point = walker.move(step, losses, gradient)
    found.points[rows], found.losses[rows] = walker.best, walker.best_loss
    return found


@contextmanager
def untouched(model: Model | None, seed: Seed, device: torch.device) -> Iterator[Generator]:
    """Runs the model in evaluation mode on seeded randomness, then puts both back as they were."""
    generator = seed if isinstance(seed, Generator) else Generator(device).manual_seed(seed)
    models_seed = int(torch.randint(2**62, (), generator=generator, device=generator.device))
    training = [m for m in model.modules() if m.training] if isinstance(model, nn.Module) else []
    gpus = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus), torch.inference_mode(False):
        torch.default_generator.manual_seed(models_seed)
        for gpu in gpus:
            with torch.cuda.device(gpu):
                torch.cuda.manual_seed(models_seed)
        try:
            for module in training:
                module.training = False
            yield generator
        finally:
            for module in training:
                module.training = True


class Averaged(nn.Module):
    """A random model's mean scores over several draws, so that attacks follow the mean gradient."""

    def __init__(self, model: Model, draws: int) -> None:
        super().__init__()
        self.model, self.draws = model, draws

    def forward(self, x: Tensor) -> Tensor:
        return torch.stack([self.model(x) for _ in range(self.draws)]).mean(0)
