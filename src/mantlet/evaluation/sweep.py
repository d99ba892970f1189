"""Attacks and certifies a test set at one eps, a batch of samples for each worker at a time."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Generator, Tensor

from mantlet import workers
from mantlet.attacks.threat import Threat
from mantlet.checkpoints import Journal
from mantlet.data import Split
from mantlet.evaluation.cascade import Cascade, Stage
from mantlet.evaluation.certificates import Certifier
from mantlet.evaluation.chosen import run_attack
from mantlet.evaluation.effort import Effort
from mantlet.evaluation.intervals import unbounded
from mantlet.evaluation.ledger import Ledger
from mantlet.evaluation.signs import Signs
from mantlet.evaluation.subject import Subject
from mantlet.evaluation.surrogate import Surrogate
from mantlet.progress import Progress

_VALUES_AT_ONCE = 1 << 22
_MOST_SAMPLES_AT_ONCE = 2500
_TRIAL_SAMPLES = 32
_CERTIFICATES = "certificates"

Record = dict[str, Any]
"""What is kept of one batch, in a form that a checkpoint holds."""


@dataclass
class Outcome:
    """The arrays have a row for each sample."""

    correct: NDArray[np.bool_]
    robust: NDArray[np.bool_]
    certified: NDArray[np.bool_]
    broken_by: Counter[str] = field(default_factory=Counter)
    signs: Signs = field(default_factory=Signs)
    findings: list[str] = field(default_factory=list)
    notes: list[tuple[NDArray, Any]] = field(default_factory=list)
    """The rows of each batch, and what `then` made of it."""


@dataclass
class Sweep:
    subject: Subject
    effort: Effort
    with_cascade: bool
    chosen: dict[str, Callable[..., Tensor]]
    generator: Generator
    journal: Journal

    @cached_property
    def certifier(self) -> Certifier | None:
        network = self.subject.network
        if network is None or unbounded(network):
            return None
        return Certifier(network, self.generator.device)

    def run(
        self, threat: Threat, split: Split, then: Callable[[Split, Ledger], Any] | None = None
    ) -> Outcome:
        """`then` sees each batch when it is done, with the examples that broke it."""
        outcome = Outcome(*np.zeros((3, len(split)), bool))
        if not len(split):
            return outcome
        meter = _Meter(threat, len(split) / min(workers.current().size, len(split)))
        x, y = self._tensors(split[:_TRIAL_SAMPLES])
        surrogate = Surrogate(self.subject, threat, x, y, self.generator)
        outcome.findings = surrogate.findings if self.with_cascade else []

        def attack(part: Split, busy: int) -> Record:
            ledger = Ledger(self.subject.judges, threat, part.x, part.y, self.subject.classes)
            record = self._attack(part, ledger, surrogate, outcome.signs.counts, busy, meter)
            record |= {"correct": ledger.correct, "robust": ~ledger.broken}
            return record | {"note": then and then(part, ledger)}

        for rows, record in self._in_batches(split, attack):
            outcome.correct[rows], outcome.robust[rows] = record["correct"], record["robust"]
            outcome.certified[rows] = record["proved"] & record["robust"]
            outcome.broken_by.update(record["broken_by"])
            outcome.signs = Signs.of(record["signs"])
            outcome.notes.append((rows, record["note"]))
        return outcome

    def certified(self, threat: Threat, split: Split) -> NDArray[np.bool_]:
        """With no attack."""

        def prove(part: Split, _: int) -> Record:
            return {"proved": self._proved(threat, part).all(1).cpu().numpy()}

        certified = np.zeros(len(split), bool)
        for rows, record in self._in_batches(split, prove):
            certified[rows] = record["proved"]
        return certified

    def _in_batches(
        self, split: Split, work: Callable[[Split, int], Record]
    ) -> Iterator[tuple[NDArray, Record]]:
        """The rows and the record of every worker's batches, each of which `work` makes.

        It is told how many workers are busy. Any others repeat a batch, to stay in step.
        """
        team, waiting = workers.current(), np.arange(len(split))
        most = min(max(_VALUES_AT_ONCE // math.prod(split.x.shape[1:]), 1), _MOST_SAMPLES_AT_ONCE)

        def next_round() -> list[tuple[NDArray, Record]]:
            # Of nearly equal sizes, since a stage spends in proportion to its batch.
            rows = np.array_split(waiting, math.ceil(len(waiting) / (most * team.size)))[0]
            busy = min(team.size, len(rows))
            own = rows[team.rank % busy :: busy]
            return team.gather((own, work(split[own], busy)))[:busy]

        while len(waiting):
            batches = self.journal.step(next_round)
            waiting = waiting[sum(len(rows) for rows, _ in batches) :]
            yield from batches

    def _attack(
        self,
        part: Split,
        ledger: Ledger,
        surrogate: Surrogate,
        earlier_signs: NDArray,
        busy: int,
        meter: "_Meter",
    ) -> Record:
        subject, threat, generator = self.subject, ledger.threat, self.generator
        x, _ = self._tensors(part)
        proved = x.new_zeros(len(part), subject.classes, dtype=torch.bool)
        cascade, signs, broken_by = None, Signs.of(earlier_signs), Counter[str]()

        def certify() -> None:
            unbroken = (~ledger.broken).nonzero()[0]
            proved[unbroken] = self._proved(threat, part[unbroken])
            # A certificate says nothing of an integer model, so that must still be attacked.
            if cascade and subject.is_float_alone:
                cascade.standings.rule_out(proved)

        setting = subject.module, ledger, surrogate.rows, generator, meter.tick
        chosen: list[Stage] = [
            (name, partial(run_attack, attack, *setting)) for name, attack in self.chosen.items()
        ]
        stages: list[Stage] = [(_CERTIFICATES, certify)]
        if threat.eps and self.with_cascade:
            region = subject.reachable(threat.around(x))
            cascade = Cascade(
                model=subject.module,
                surrogate=surrogate,
                ledger=ledger,
                whole_region=region,
                effort=self.effort,
                signs=signs,
                generator=generator,
                tick=meter.tick,
            )
            stages = cascade.opening() + stages + cascade.rest() + chosen
        elif threat.eps:
            stages = chosen + stages

        def run(name: str, stage: Callable[[], None]) -> None:
            before = int(ledger.broken.sum())
            meter.begin(name, len(part) / len(stages))
            stage()
            meter.tick(1)
            if name != _CERTIFICATES:
                broken_by[name] += int(ledger.broken.sum()) - before

        for stage in stages:
            run(*stage)
        news = workers.current().gather(signs.counts - earlier_signs)[:busy]
        pooled = Signs.of(earlier_signs + sum(news))
        if cascade and pooled.gradients_fail and not signs.gradients_fail:
            # The other workers' samples showed it, so the last resort is due here too.
            cascade.signs = pooled
            run(*cascade.rest()[-1])
        certified = proved.all(1).cpu().numpy()
        return {"proved": certified, "broken_by": broken_by, "signs": pooled.counts}

    def _proved(self, threat: Threat, part: Split) -> Tensor:
        """For each sample and class, whether that class can never win."""
        x, y = self._tensors(part)
        if not self.certifier or not len(part):
            return x.new_zeros(len(part), self.subject.classes, dtype=torch.bool)
        return self.certifier.margins(threat.around(x), y, self.effort.certificate_work) < 0

    def _tensors(self, part: Split) -> tuple[Tensor, Tensor]:
        device = self.generator.device
        return torch.tensor(part.x, device=device), torch.tensor(part.y, device=device)


class _Meter:
    """Progress in which every stage counts the same, however often it goes round."""

    def __init__(self, threat: Threat, samples: float) -> None:
        self._progress = Progress(f"Attacking at eps {threat.eps:.4g}", samples)

    def begin(self, stage: str, weight: float) -> None:
        self._stage, self._weight, self._left = stage, weight, 1.0

    def tick(self, share: float) -> None:
        share = min(share, self._left)
        self._left -= share
        self._progress.advance(share * self._weight, f"({self._stage})")
