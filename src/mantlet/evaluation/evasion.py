"""What a detector is worth: against attacks that ignore it, and against one that knows it."""

from collections import Counter
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mantlet.attacks.evasion import Evading, Gait
from mantlet.attacks.loop import Model, search
from mantlet.attacks.losses import rival_scores
from mantlet.attacks.threat import Region, Threat
from mantlet.data import Split
from mantlet.evaluation.effort import Budget
from mantlet.evaluation.exposure import Softened, Window, expose, gate_of, soften
from mantlet.evaluation.kernels import streamlined
from mantlet.evaluation.ledger import FLAGGED, Judge, Ledger
from mantlet.evaluation.result import GuardResult
from mantlet.evaluation.subject import Subject, best_device
from mantlet.network import Guarded, Network, ops, to_module
from mantlet.progress import Progress

_CLEAR = 1e-3  # below zero, an alarm is quiet under any float32 runtime
_CLIP_WIDTH = 0.3
_TRIAL_SAMPLES = 32
_VALUES_A_BATCH = 1 << 20


class _Turn(NamedTuple):
    gait: Gait
    is_smoothed: bool = True
    goes_on: bool = False
    """From the example that fooled the model alone, and not from the sample."""
    rank: int = 0
    """Of the target. First is the class of that example, and then come the likeliest others."""


_TURNS = (
    _Turn(Gait(0.25)),
    _Turn(Gait(0.08), is_smoothed=False),
    _Turn(Gait(0.3), goes_on=True),
    _Turn(Gait(0.3, blur=True), is_smoothed=False),
    *(_Turn(Gait(0.2), is_smoothed=rank % 2 == 1, rank=rank) for rank in range(1, 9)),
    *(_Turn(Gait(0.1), is_smoothed=rank % 2 == 1, rank=rank) for rank in range(9)),
)


class Evasion:
    """Is given each batch once the other attacks are done with it."""

    def __init__(self, subject: Subject, threat: Threat, budget: Budget) -> None:
        assert subject.guarded
        self._guarded, self._threat, self._budget = subject.guarded, threat, budget
        self._subject = subject
        self._judges = [_heeding_flags(judge) for judge in subject.judges if judge.flags]
        self._exposed = expose(self._guarded.classifier)
        largest = max(np.prod(shape) for shape in self._guarded.joint.shapes.values())
        self._rows = int(np.clip(_VALUES_A_BATCH // largest, 4, 512))

    def counts(self, part: Split, blind: Ledger) -> dict[str, int]:
        """Where a sample has an unflagged example, that replaces the one in `blind`."""
        ledger = Ledger(self._judges, self._threat, part.x, part.y, blind.classes)
        flagged, accepted = ledger.verdicts == FLAGGED, ledger.correct
        turned = blind.broken & (blind.examples != part.x).reshape(len(part), -1).any(1)
        ledger.offer(torch.from_numpy(turned.nonzero()[0]), torch.tensor(blind.examples[turned]))
        missed = ledger.broken & turned
        if self._threat.eps and (blind.broken & ~ledger.broken).any():
            self._attack(ledger, blind)
        evaded = ledger.broken
        blind.examples[evaded], blind.verdicts[evaded] = (
            ledger.examples[evaded],
            ledger.verdicts[evaded],
        )
        return dict[str, int](
            samples=len(part),
            flagged=int(flagged.sum()),
            turned=int(turned.sum()),
            missed=int(missed.sum()),
            hidden=int((evaded & turned).sum()),
            evaded=int(evaded.sum()),
            safe=int((accepted & ~evaded).sum()),
        )

    @staticmethod
    def result(counts: Counter[str]) -> GuardResult:
        samples, turned = counts["samples"], counts["turned"]
        return GuardResult(
            samples=samples,
            false_alarms=counts["flagged"] / samples,
            fooled=turned,
            detection_rate=1 - counts["missed"] / turned if turned else None,
            informed_detection_rate=1 - counts["hidden"] / turned if turned else None,
            wrong_and_unflagged=counts["evaded"] / samples,
            guarded_accuracy=counts["safe"] / samples,
        )

    def _attack(self, ledger: Ledger, blind: Ledger) -> None:
        x, y, examples, verdicts = (
            torch.tensor(array, device=best_device())
            for array in (ledger.x, ledger.y, blind.examples, blind.verdicts)
        )
        region = self._subject.reachable(self._threat.around(x))
        region, examples = self._sparing(region, examples)
        models = self._models(self._threat.around(x[:_TRIAL_SAMPLES]))
        with torch.no_grad():
            scores = torch.cat([self._subject.module(rows) for rows in x.split(self._rows)])
        scores = rival_scores(scores.scatter(1, verdicts[:, None], torch.inf), y)
        targets = scores.argsort(dim=1, descending=True)[:, :-1]
        progress = Progress("Attacking the detector", self._budget.restarts)
        for gait, is_smoothed, goes_on, rank in _TURNS[: self._budget.restarts]:
            waiting = torch.from_numpy((blind.broken & ~ledger.broken).nonzero()[0]).to(x.device)
            for rows in waiting.split(self._rows) if len(waiting) else ():
                near = region[rows]
                start = near.project(examples[rows]) if goes_on else near.centre.clone()
                goal = torch.stack([y[rows], targets[rows, rank % targets.shape[1]], rows], 1)
                self._walk(models[is_smoothed], near, start, gait, goal, ledger)
            progress.advance()

    def _sparing(self, region: Region, examples: Tensor) -> tuple[Region, Tensor]:
        """Without the moves that an input threshold undoes, which only the detector would see."""
        classifier, x = self._guarded.classifier, region.centre
        if not gate_of(classifier):
            return region, examples
        everywhere = self._threat.anywhere(x[:1])
        window = Window.of(classifier, everywhere.low, everywhere.high)

        def spared(points: Tensor) -> Tensor:
            seen, before = (p.clamp(window.low, window.high) for p in (points, x))
            return x.where(seen == before, seen)

        return replace(region, low=spared(region.low), high=spared(region.high)), spared(examples)

    def _walk(
        self, model: Model, region: Region, start: Tensor, gait: Gait, goal: Tensor, ledger: Ledger
    ) -> None:
        alarms = len(self._guarded.alarms)
        walker = Evading(region, start, self._budget.steps, gait, self._exposed.rivals, alarms)

        def stop(points: Tensor, scores: Tensor, goal: Tensor) -> Tensor:
            quiet = scores[:, -alarms:].amax(1) < -_CLEAR
            ledger.stop(points[quiet], scores[quiet, :-alarms], goal[quiet])
            return ledger.is_broken(goal[:, -1])

        search(model, walker, goal, walker.loss, stop)

    def _models(self, trial: Region) -> list[Model]:
        """With true gradients, and with smoothed ones."""
        plain, signs = self._exposed.network, torch.randn_like(trial.centre)
        probes = trial.project(trial.centre + trial.steepest(signs))
        forms = (plain, 0), (soften(plain, trial, probes, 1), _CLIP_WIDTH)
        networks = (streamlined(self._with_detector(*form)) for form in forms)
        return [to_module(network).to(probes.device) for network in networks]

    def _with_detector(self, exposed: Network, width: float) -> Network:
        """A clipped response has no gradient where noise is plainest, so its corners are eased."""
        detector = self._guarded.detector
        names = self._exposed.names | {node.name: f"guard/{node.name}" for node in detector}
        nodes = [
            replace(
                node,
                name=names[node.name],
                inputs=tuple(names[name] for name in node.inputs),
                op=Softened(node.op, width) if width and isinstance(node.op, ops.Clip) else node.op,
            )
            for node in detector
        ]
        return Guarded.of(exposed, nodes, [names[name] for name in self._guarded.alarms]).joint


def _heeding_flags(judge: Judge) -> Judge:
    return replace(judge, predict=partial(_unless_flagged, judge))


def _unless_flagged(judge: Judge, x: NDArray) -> NDArray:
    assert judge.flags
    return np.where(judge.flags(x), FLAGGED, judge.predict(x))
