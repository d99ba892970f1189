"""Attacks and certifies a test set at one eps, a batch of samples at a time."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Generator, Tensor

from mantlet.attacks.threat import Threat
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


@dataclass
class Outcome:
    """The arrays have a row for each sample."""

    correct: NDArray[np.bool_]
    robust: NDArray[np.bool_]
    certified: NDArray[np.bool_]
    broken_by: Counter[str] = field(default_factory=Counter)
    signs: Signs = field(default_factory=Signs)
    findings: list[str] = field(default_factory=list)


@dataclass
class Sweep:
    subject: Subject
    effort: Effort
    with_cascade: bool
    chosen: dict[str, Callable[..., Tensor]]
    generator: Generator

    @cached_property
    def certifier(self) -> Certifier | None:
        network = self.subject.network
        if network is None or unbounded(network):
            return None
        return Certifier(network, self.generator.device)

    def run(
        self, threat: Threat, split: Split, then: Sequence[Callable[[Split, Ledger], None]] = ()
    ) -> Outcome:
        """Each of `then` sees each batch when it is done, with the examples that broke it."""
        outcome = Outcome(*np.zeros((3, len(split)), bool))
        if not len(split):
            return outcome
        meter = _Meter(threat, len(split))
        x, y = self._tensors(split[:_TRIAL_SAMPLES])
        surrogate = Surrogate(self.subject, threat, x, y, self.generator)
        outcome.findings = surrogate.findings if self.with_cascade else []
        for rows in _batches(split):
            part = split[rows]
            ledger = Ledger(self.subject.judges, threat, part.x, part.y, self.subject.classes)
            outcome.certified[rows] = self._attack(part, ledger, surrogate, outcome, meter)
            outcome.correct[rows], outcome.robust[rows] = ledger.correct, ~ledger.broken
            for reader in then:
                reader(part, ledger)
        outcome.certified &= outcome.robust
        return outcome

    def certified(self, threat: Threat, split: Split) -> NDArray[np.bool_]:
        """With no attack."""
        certified = np.zeros(len(split), bool)
        for rows in _batches(split):
            certified[rows] = self._proved(threat, split[rows]).all(1).cpu().numpy()
        return certified

    def _attack(
        self, part: Split, ledger: Ledger, surrogate: Surrogate, outcome: Outcome, meter: "_Meter"
    ) -> NDArray[np.bool_]:
        """Gives the samples that are certified."""
        subject, threat, generator = self.subject, ledger.threat, self.generator
        x, _ = self._tensors(part)
        proved = x.new_zeros(len(part), subject.classes, dtype=torch.bool)
        cascade = None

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
                signs=outcome.signs,
                generator=generator,
                tick=meter.tick,
            )
            stages = cascade.opening() + stages + cascade.rest() + chosen
        elif threat.eps:
            stages = chosen + stages
        for name, stage in stages:
            before = int(ledger.broken.sum())
            meter.begin(name, len(part) / len(stages))
            stage()
            meter.tick(1)
            if name != _CERTIFICATES:
                outcome.broken_by[name] += int(ledger.broken.sum()) - before
        return proved.all(1).cpu().numpy()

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

    def __init__(self, threat: Threat, samples: int) -> None:
        self._progress = Progress(f"Attacking at eps {threat.eps:.4g}", samples)

    def begin(self, stage: str, weight: float) -> None:
        self._stage, self._weight, self._left = stage, weight, 1.0

    def tick(self, share: float) -> None:
        share = min(share, self._left)
        self._left -= share
        self._progress.advance(share * self._weight, f"({self._stage})")


def _batches(split: Split) -> Iterator[NDArray[np.intp]]:
    """Of nearly equal sizes, since a stage spends in proportion to its batch."""
    size = min(max(_VALUES_AT_ONCE // int(np.prod(split.x.shape[1:])), 1), _MOST_SAMPLES_AT_ONCE)
    if len(split):
        yield from np.array_split(np.arange(len(split)), -(-len(split) // size))
