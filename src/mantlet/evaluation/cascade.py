"""The default attack: cheap steps for every sample, dear ones for those nearest to breaking."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Generator, Tensor

from mantlet.attacks.apgd import Apgd
from mantlet.attacks.fab import fab
from mantlet.attacks.loop import Model, Walker, misclassified, probe, search
from mantlet.attacks.losses import Loss, cross_entropy
from mantlet.attacks.momentum import Annealed, Momentum
from mantlet.attacks.square import Square
from mantlet.attacks.threat import Region
from mantlet.evaluation.effort import Budget, Effort
from mantlet.evaluation.flips import Flips
from mantlet.evaluation.ledger import Ledger
from mantlet.evaluation.signs import Signs
from mantlet.evaluation.standings import FEWEST, Standings
from mantlet.evaluation.surrogate import Surrogate

Stage = tuple[str, Callable[[], None]]
Run = Callable[[Region, Tensor], Tensor]
"""From a batch of goals and their regions, the best points found."""

_FIRST_STEPS = 8
_GOOD_YIELD = 0.1
_FINE_SQUARES = 0.03  # the first window, when Square goes on from a gradient attack's best point


class Style(NamedTuple):
    """Of a restart. They take turns, since each finds peaks that the others miss."""

    smoothing: tuple[float, float, float]
    on_true_scores: bool = False


_STYLES = Style((1.5, 0.375, 0)), Style((4, 1, 0)), Style((0.5, 0.125, 0))
_FOR_CODES = Style((4, 1.5, 0.375), on_true_scores=True)  # flips the easiest bits, not all


@dataclass
class Cascade:
    """For one batch of samples."""

    model: Model
    surrogate: Surrogate
    ledger: Ledger
    whole_region: Region
    effort: Effort
    signs: Signs
    generator: Generator
    tick: Callable[[float], None]
    """Is told of each share of a stage that is done."""

    def __post_init__(self) -> None:
        self.region = self.surrogate.narrow(self.whole_region)
        self.standings = Standings(self.ledger, self.region.centre, self.surrogate.rivals)

    def opening(self) -> list[Stage]:
        """These break what is easy to break, so that no certificate is sought for it."""
        return [("fgsm", self._fgsm), ("pgd", self._pgd)]

    def rest(self) -> list[Stage]:
        effort = self.effort
        return [
            ("pgd, each target", self._each_target),
            *(("pgd, nearest pairs", partial(self._widening, budget)) for budget in effort.rounds),
            ("pgd, nearest pairs", self._last_rounds),
            ("apgd-ce", self._apgd),
            ("apgd-t", self._apgd_targeted),
            *([("fab", partial(self._fab, effort.fab))] if effort.fab else []),
            ("square", self._square),
            ("square", self._without_gradients),
        ]

    def _fgsm(self) -> None:
        """On the model as it is, which also shows whether its gradients vanish."""

        def run(region: Region, goal: Tensor) -> Tensor:
            region = self.whole_region[goal[:, 2]]
            gradient = probe(self.model, region.centre, goal, cross_entropy)[2]
            self.signs.flat.add(_count_flat(gradient), len(goal))
            return region.project(region.centre + region.steepest(gradient))

        self._attack(self.standings.untargeted(self.standings.survivors()), run)

    def _pgd(self) -> None:
        goals = self.standings.untargeted(self.standings.survivors())
        self._attack(goals, partial(self._dash, _FIRST_STEPS, self.surrogate.margin))

    def _each_target(self) -> None:
        """The clean scores say little about which wrong class is nearest under attack."""
        extra = self.surrogate.rivals - self.ledger.classes
        goals = self.standings.likeliest_pairs(self.effort.targets + extra)
        self._attack(
            goals, partial(self._dash, self.effort.probe_steps, self.surrogate.targeted_margin)
        )

    def _dash(self, steps: int, loss: Loss, region: Region, goal: Tensor) -> Tensor:
        walker: Walker = Momentum(region, region.centre.clone(), steps, size=2, memory=0.5)
        if threshold := self.surrogate.threshold:
            walker = Flips(region, region.centre, steps, threshold)
        return self._walk(self.surrogate.smoothed(), walker, goal, loss)

    def _widening(self, budget: Budget) -> None:
        """A round that breaks many of its pairs has more to find among the next nearest."""
        while True:
            before, pairs = (
                self.ledger.broken.sum(),
                len(self.standings.nearest_pairs(budget.share)),
            )
            self._round(budget)
            if self.ledger.broken.sum() - before <= max(_GOOD_YIELD * pairs, 2):
                return
            budget = budget._replace(share=2 * budget.share)

    def _round(self, budget: Budget) -> None:
        goals = self.standings.nearest_pairs(budget.share)
        styles = [_STYLES[0], *[_FOR_CODES] * self.surrogate.is_exposed, *_STYLES[1:]]
        for turn, style in enumerate(styles[: budget.restarts]):
            copies = len(range(turn, budget.restarts, len(styles)))
            run = partial(self._anneal, style, budget.steps // 3)
            self._attack(goals.repeat(copies, 1), run, copies / budget.restarts)

    def _anneal(self, style: Style, steps: int, region: Region, goal: Tensor) -> Tensor:
        """Smooth, noisy gradients find the best basin; true ones then find its peak."""
        surrogate, points = self.surrogate, region.random(self.generator)
        loss = surrogate.true_margin if style.on_true_scores else surrogate.targeted_margin
        for smoothing, size, heat in zip(style.smoothing, (2, 1, 0.5), (1, 0.5, 0.2), strict=True):
            walker: Walker = Annealed(region, points, steps, size, 0.35, heat, self.generator)
            if surrogate.threshold and smoothing:
                walker = Flips(region, points, steps, surrogate.threshold)
            points = self._walk(surrogate.smoothed(smoothing), walker, goal, loss)
        return points

    def _last_rounds(self) -> None:
        for _ in range(self.effort.most_last_rounds):
            before = self.ledger.broken.sum()
            self._round(self.effort.last_round)
            self._polish(self.effort.last_round)
            if self.ledger.broken.sum() == before:
                return

    def _polish(self, budget: Budget) -> None:
        """Short steps around the best points, for those that are a hair from breaking."""

        def run(region: Region, goal: Tensor) -> Tensor:
            points = region.project(self.standings.best[goal[:, 2]])
            for size, heat in ((0.7, 0.7), (0.15, 0.2)):
                walker = Annealed(
                    region, points, budget.steps // 3, size, 0.35, heat, self.generator
                )
                points = self._walk(self.surrogate.exact, walker, goal, self.surrogate.margin)
            return points

        goals = self.standings.untargeted(self.standings.nearest(budget.share / 2))
        self._attack(goals.repeat(budget.restarts, 1), run)

    def _apgd(self) -> None:
        def loss(scores: Tensor, goal: Tensor) -> Tensor:
            return cross_entropy(self.surrogate.contest(scores, goal), goal)

        self._by_apgd(
            self.standings.untargeted(self.standings.nearest(self.effort.apgd.share)), loss
        )

    def _apgd_targeted(self) -> None:
        self._by_apgd(
            self.standings.nearest_pairs(self.effort.apgd.share), self.surrogate.targeted_margin
        )

    def _by_apgd(self, goals: Tensor, loss: Loss) -> None:
        def run(region: Region, goal: Tensor) -> Tensor:
            walker = Apgd(region, region.random(self.generator), self.effort.apgd.steps)
            return self._walk(self.surrogate.exact, walker, goal, loss)

        self._attack(goals.repeat(self.effort.apgd.restarts, 1), run)

    def _fab(self, budget: Budget) -> None:
        def run(region: Region, goal: Tensor) -> Tensor:
            x, threat = self.whole_region.centre[goal[:, 2]], self.ledger.threat
            return fab(
                self.model, x, goal, threat, steps=budget.steps, targets=3, stop=self.ledger.stop
            )

        self._attack(self.standings.untargeted(self.standings.nearest(budget.share)), run)

    def _square(self) -> None:
        budget = self.effort.square
        nearest = self.standings.nearest(budget.share)

        def run(region: Region, goal: Tensor) -> Tensor:
            start = region.project(self.standings.best[goal[:, 2]])
            walker = Square(region, budget.steps, self.generator, start, _FINE_SQUARES)
            return self._walk(self.surrogate.exact, walker, goal, self.surrogate.margin)

        self._attack(self.standings.untargeted(nearest).repeat(budget.restarts, 1), run)
        self.signs.square_wins.add(int(self.ledger.is_broken(nearest).sum()), len(nearest))

    def _without_gradients(self) -> None:
        """Square on every survivor, if gradients have proved useless."""
        goals = self.standings.untargeted(self.standings.survivors())
        if len(goals) and not self.signs.unbreakable.tried:
            self._check_gradients(goals[: min(2 * FEWEST, self.surrogate.rows)])

        def run(region: Region, goal: Tensor) -> Tensor:
            walker = Square(region, self.effort.blind_queries, self.generator)
            return self._walk(self.surrogate.exact, walker, goal, self.surrogate.margin)

        if self.signs.gradients_fail:
            self._attack(goals, run)

    def _check_gradients(self, goal: Tensor) -> None:
        surrogate, samples = self.surrogate, goal[:, 2]
        model, start = surrogate.smoothed(), self.region[samples].random(self.generator)
        flat = _count_flat(probe(model, start, goal, surrogate.margin)[2])
        self.signs.still_flat.add(flat, len(goal))

        def fooled(points: Tensor, scores: Tensor, goal: Tensor) -> Tensor:
            return misclassified(points, scores[:, -self.ledger.classes :], goal)

        anywhere = surrogate.narrow(self.ledger.threat.anywhere(self.whole_region.centre[samples]))
        walker = Momentum(anywhere, anywhere.centre.clone(), steps=40, size=0.3, memory=0.5)
        stopped = search(model, walker, goal, surrogate.margin, fooled).stopped
        self.signs.unbreakable.add(int((~stopped).sum()), len(goal))

    def _walk(self, model: Model, walker: Walker, goal: Tensor, loss: Loss) -> Tensor:
        return search(model, walker, goal, loss, self.ledger.stop).points

    def _attack(self, goals: Tensor, run: Run, share_of_stage: float = 1) -> None:
        standings, before, waiting = self.standings, self.standings.best_margins, goals
        while len(waiting := waiting[~self.ledger.is_broken(waiting[:, 2])]):
            goal, waiting = waiting[: self.surrogate.rows], waiting[self.surrogate.rows :]
            points = run(self.region[goal[:, 2]], goal)
            with torch.no_grad():
                scores = self.surrogate.exact(points)
            self.ledger.stop(points, scores, goal)
            standings.record(goal[:, 2], points, self.surrogate.contest(scores, goal))
            self.tick(share_of_stage * len(goal) / len(goals))
        # A judge differs a little from the surrogate, and may fall where that did not.
        nearest = standings.nearest(0.1)
        improved = nearest[standings.best_margins[nearest] > before[nearest]]
        self.ledger.offer(improved, standings.best[improved])


def _count_flat(gradient: Tensor) -> int:
    return int((~gradient.flatten(1).any(1)).sum())
