"""The default attack: cheap steps for every sample, dear ones for those nearest to breaking."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch import Generator, Tensor

from mantlet.attacks.apgd import Apgd
from mantlet.attacks.fab import fab
from mantlet.attacks.loop import Found, Model, misclassified, probe, search
from mantlet.attacks.losses import cross_entropy, rival_scores, targeted_margin
from mantlet.attacks.momentum import Momentum
from mantlet.attacks.square import Square
from mantlet.attacks.threat import Region
from mantlet.evaluation.effort import Budget, Effort
from mantlet.evaluation.ledger import Ledger
from mantlet.evaluation.signs import Signs
from mantlet.evaluation.surrogate import Surrogate

Stage = tuple[str, Callable[[], None]]
Run = Callable[[Region, Tensor], Found]
"""Attacks a batch of goals, each (label, target, sample)."""

_FEWEST = 12  # samples or pairs in a stage, however small its share
_FIRST_STEPS = 8
_OPENINGS = (1.5, 0.75, 3.0)  # the first smoothing of successive restarts
_FINE_SQUARES = 0.03  # the first window, when Square goes on from a gradient attack's best point


class Cascade:
    """For one batch of samples. `tick` is told of each share of a stage that is done."""

    def __init__(
        self,
        model: Model,
        surrogate: Surrogate,
        ledger: Ledger,
        region: Region,
        effort: Effort,
        signs: Signs,
        generator: Generator,
        tick: Callable[[float], None],
    ) -> None:
        self._model, self._surrogate, self._ledger = model, surrogate, ledger
        self._effort, self._signs, self._generator, self._tick = effort, signs, generator, tick
        self._whole, self._region = region, surrogate.narrow(region)
        self._labels = torch.from_numpy(ledger.y).to(region.centre.device)
        self._samples = torch.arange(len(region), device=region.centre.device)
        # The best margin of each (sample, target) pair; minus infinity for those out of play.
        self._pairs = region.centre.new_full((len(region), surrogate.rivals), -torch.inf)
        self._proved = torch.zeros_like(self._pairs, dtype=torch.bool)
        self._settled = torch.zeros_like(self._samples, dtype=torch.bool)
        self._best = self._region.centre.clone()
        self._best_margin = torch.full_like(self._pairs[:, 0], -torch.inf)

    def opening(self) -> list[Stage]:
        return [("fgsm", self._fgsm), ("pgd", self._pgd)]

    def rest(self) -> list[Stage]:
        effort = self._effort
        stages: list[Stage] = [("each target", self._probe_targets)]
        stages += [("nearest pairs", partial(self._round, budget)) for budget in effort.rounds]
        stages += [("nearest pairs", self._encores)]
        stages += [("apgd-ce", self._apgd), ("apgd-t", self._apgd_targeted)]
        stages += [("fab", partial(self._fab, effort.fab))] if effort.fab else []
        return [*stages, ("square", self._square), ("square", self._blind)]

    def skip(self, proved: Tensor) -> None:
        """Leaves out the (sample, class) pairs that a certificate has ruled out."""
        self._proved[:, : proved.shape[1]] = proved
        self._settled = proved.all(1)

    def _fgsm(self) -> None:
        """On the model as it is, which also shows whether its gradients vanish."""
        for rows in self._batches(self._survivors()):
            region = self._whole[rows]
            gradient = probe(self._model, region.centre, self._labels[rows], cross_entropy)[2]
            self._signs.flat.add(_count_flat(gradient), len(rows))
            points = region.project(region.centre + region.steepest(gradient))
            with torch.no_grad():
                self._ledger.stop(points, self._model(points), self._goals(rows))

    def _pgd(self) -> None:
        def run(region: Region, goal: Tensor) -> Found:
            walker = Momentum(region, region.centre.clone(), _FIRST_STEPS, size=2, memory=0.5)
            model, loss = self._surrogate.smoothed(0.75), self._surrogate.margin
            return search(model, walker, goal, loss, self._ledger.stop)

        self._attack(self._goals(self._survivors()), run)

    def _probe_targets(self) -> None:
        """The clean scores say little about which wrong class is nearest under attack."""
        survivors = self._survivors()
        if not len(survivors):
            return
        with torch.no_grad():
            parts = (self._region.centre[rows] for rows in survivors.split(self._surrogate.rows))
            scores = torch.cat([self._surrogate.smoothed(0.75)(part) for part in parts])
        scores = rival_scores(scores[:, : self._surrogate.rivals], self._labels[survivors])
        extra = self._surrogate.rivals - self._ledger.classes
        ranked = scores.topk(min(self._effort.targets + extra, scores.shape[1] - 1)).indices
        goals = torch.cat([self._goals(survivors, targets) for targets in ranked.T])
        steps = self._effort.probe_steps

        def run(region: Region, goal: Tensor) -> Found:
            walker = Momentum(region, region.centre.clone(), steps, size=2, memory=0.5)
            model = self._surrogate.smoothed(0.75)
            return search(model, walker, goal, targeted_margin, self._ledger.stop)

        self._attack(goals[~self._proved[goals[:, 2], goals[:, 1]]], run)

    def _round(self, budget: Budget) -> None:
        goals = self._nearest_pairs(budget.share)
        for turn, opening in enumerate(_OPENINGS[: budget.restarts]):
            copies = len(range(turn, budget.restarts, len(_OPENINGS)))
            run = partial(self._anneal, opening=opening, steps=budget.steps // 3)
            self._attack(goals.repeat(copies, 1), run, copies / budget.restarts)

    def _anneal(self, region: Region, goal: Tensor, opening: float, steps: int) -> Found:
        """Smooth gradients find the right basin; true ones then find its peak."""
        surrogate, points = self._surrogate, region.random(self._generator)
        for model, size, memory in (
            (surrogate.smoothed(opening), 2.0, 0.5),
            (surrogate.smoothed(0.375), 1.0, 0.3),
            (surrogate.exact, 0.5, 0.3),
        ):
            walker = Momentum(region, points, steps, size, memory)
            found = search(model, walker, goal, targeted_margin, self._ledger.stop)
            points = found.points
        return found

    def _encores(self) -> None:
        for _ in range(self._effort.encores):
            if not self._newly_broken:
                return
            self._round(self._effort.rounds[-1])

    def _apgd(self) -> None:
        budget, rivals = self._effort.apgd, self._surrogate.rivals

        def loss(scores: Tensor, goal: Tensor) -> Tensor:
            return cross_entropy(scores[:, :rivals], goal)

        def run(region: Region, goal: Tensor) -> Found:
            walker = Apgd(region, region.random(self._generator), budget.steps)
            found = search(self._surrogate.exact, walker, goal, loss, self._ledger.stop)
            margins = probe(
                self._surrogate.exact, found.points, goal, self._surrogate.margin, False
            )
            return found._replace(losses=margins[1])

        self._attack(self._goals(self._nearest(budget.share)).repeat(budget.restarts, 1), run)

    def _apgd_targeted(self) -> None:
        budget = self._effort.apgd

        def run(region: Region, goal: Tensor) -> Found:
            walker = Apgd(region, region.random(self._generator), budget.steps)
            return search(self._surrogate.exact, walker, goal, targeted_margin, self._ledger.stop)

        self._attack(self._nearest_pairs(budget.share).repeat(budget.restarts, 1), run)

    def _fab(self, budget: Budget) -> None:
        ledger = self._ledger
        for rows in self._batches(self._nearest(budget.share)):
            x, goal = self._whole.centre[rows], self._goals(rows)
            fab(
                self._model, x, goal, ledger.threat, steps=budget.steps, targets=3, stop=ledger.stop
            )

    def _square(self) -> None:
        budget = self._effort.square
        nearest = self._nearest(budget.share)

        def run(region: Region, goal: Tensor) -> Found:
            start = self._best[goal[:, 2]]
            return self._query(
                Square(region, budget.steps, self._generator, start, _FINE_SQUARES), goal
            )

        self._attack(self._goals(nearest).repeat(budget.restarts, 1), run)
        self._signs.square_wins.add(int(self._ledger.is_broken(nearest).sum()), len(nearest))

    def _blind(self) -> None:
        survivors = self._survivors()
        if len(survivors) and not self._signs.unbreakable.tried:
            self._check_gradients(survivors[: 2 * _FEWEST])
        if self._signs.gradients_fail:
            queries = self._effort.blind_queries
            self._attack(
                self._goals(survivors),
                lambda region, goal: self._query(Square(region, queries, self._generator), goal),
            )

    def _query(self, walker: Square, goal: Tensor) -> Found:
        return search(
            self._surrogate.exact, walker, goal, self._surrogate.margin, self._ledger.stop
        )

    def _check_gradients(self, rows: Tensor) -> None:
        surrogate, labels = self._surrogate, self._labels[rows]
        model, start = surrogate.smoothed(0.75), self._region[rows].random(self._generator)
        flat = _count_flat(probe(model, start, labels, surrogate.margin)[2])
        self._signs.still_flat.add(flat, len(rows))
        anywhere = surrogate.narrow(self._ledger.threat.anywhere(self._whole.centre[rows]))
        walker = Momentum(anywhere, anywhere.random(self._generator), 40, size=0.3, memory=0.5)

        def fooled(points: Tensor, scores: Tensor, goal: Tensor) -> Tensor:
            return misclassified(points, scores[:, -self._ledger.classes :], goal)

        stopped = search(model, walker, labels, surrogate.margin, fooled).stopped
        self._signs.unbreakable.add(int((~stopped).sum()), len(rows))

    def _attack(self, goals: Tensor, run: Run, share_of_stage: float = 1) -> None:
        """Keeps each pair's best margin and each sample's best point."""
        before, broken = self._best_margin.clone(), self._ledger.broken.sum()
        waiting = goals
        while len(waiting := waiting[~self._ledger.is_broken(waiting[:, 2])]):
            goal, waiting = waiting[: self._surrogate.rows], waiting[self._surrogate.rows :]
            self._keep_best(goal, run(self._region[goal[:, 2]], goal))
            self._tick(share_of_stage * len(goal) / len(goals))
        # The judge may differ a little from the surrogate, and fall where that did not.
        nearest = self._nearest(0.1)
        improved = nearest[self._best_margin[nearest] > before[nearest]]
        self._ledger.offer(improved, self._best[improved])
        self._newly_broken = self._ledger.broken.sum() - broken

    def _keep_best(self, goal: Tensor, found: Found) -> None:
        labels, targets, samples = goal.T
        margins = found.losses.nan_to_num(-torch.inf, neginf=-torch.inf)
        aimed = margins.masked_fill(targets == labels, -torch.inf)
        self._pairs.view(-1).scatter_reduce_(
            0, samples * self._pairs.shape[1] + targets, aimed, "amax"
        )
        order = margins.argsort(descending=True, stable=True)
        rows = order[np.unique(samples[order].cpu().numpy(), return_index=True)[1]]
        rows = rows[margins[rows] > self._best_margin[samples[rows]]]
        self._best[samples[rows]] = found.points[rows]
        self._best_margin[samples[rows]] = margins[rows]

    def _goals(self, samples: Tensor, targets: Tensor | None = None) -> Tensor:
        """An untargeted goal repeats its label."""
        labels = self._labels[samples]
        return torch.stack([labels, labels if targets is None else targets, samples], 1)

    def _survivors(self) -> Tensor:
        return self._samples[~(self._ledger.is_broken(self._samples) | self._settled)]

    def _nearest(self, share: float) -> Tensor:
        survivors = self._survivors()
        return survivors[_top(self._best_margin[survivors], self._count(share))]

    def _nearest_pairs(self, share: float) -> Tensor:
        survivors = self._survivors()
        margins = self._pairs[survivors]
        rows, targets = margins.isfinite().nonzero().T
        chosen = _top(margins[rows, targets], self._count(share))
        return self._goals(survivors[rows[chosen]], targets[chosen])

    def _count(self, share: float) -> int:
        """Certified samples count, so that a certificate frees steps for the others."""
        return max(math.ceil(share * int((~self._ledger.broken).sum())), _FEWEST)

    def _batches(self, samples: Tensor) -> Iterator[Tensor]:
        for rows in samples.split(self._surrogate.rows) if len(samples) else ():
            yield rows
            self._tick(len(rows) / len(samples))


def _top(values: Tensor, count: int) -> Tensor:
    return values.argsort(descending=True, stable=True)[:count]


def _count_flat(gradient: Tensor) -> int:
    return int((~gradient.flatten(1).any(1)).sum())
