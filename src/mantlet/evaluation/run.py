"""`evaluate`: accuracy under attack, and the certified accuracy below it."""

import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mantlet.attacks.loop import untouched
from mantlet.attacks.threat import Norm, Threat
from mantlet.data import Bounds, Split, load_data, parse_eps
from mantlet.errors import InputError
from mantlet.evaluation.chosen import Attack, choose
from mantlet.evaluation.effort import EFFORTS, EffortName
from mantlet.evaluation.evasion import Evasion
from mantlet.evaluation.intervals import unbounded
from mantlet.evaluation.ledger import Ledger
from mantlet.evaluation.result import (
    AttackResult,
    ClassResult,
    CurvePoint,
    Evaluation,
    Example,
    wilson_interval,
)
from mantlet.evaluation.subject import DRAWS_A_STEP, VOTES, Subject, best_device, open_subject
from mantlet.evaluation.sweep import Outcome, Sweep
from mantlet.network import as_module, check_preprocessing
from mantlet.output import MARK, check_file, new_file
from mantlet.progress import log

_SAVED_FORMAT = 1
_EXAMPLES = 8
_BELOW, _ABOVE = (0.25, 0.5, 0.75), (1.25, 1.5, 2.0)  # the curve, in multiples of eps


def evaluate(
    model: Any,
    data: Any,
    eps: float | str,
    *,
    norm: Norm = "linf",
    effort: EffortName = "default",
    attack: str | Attack | Sequence[str | Attack] = (),
    source: Any = None,
    compiled: Any = None,
    curve: bool = False,
    save_adversarial: str | Path | None = None,
    limit: int | None = None,
    bounds: Bounds = None,
    scale: float = 1.0,
    mean: float | Sequence[float] = 0.0,
    std: float | Sequence[float] = 1.0,
    seed: int = 0,
) -> Evaluation:
    """Attacks each test sample within `eps`, and certifies those that it can.

    Args:
        model: A model file, a compiled folder, an `nn.Module`, a `Network` or an `IntegerModel`.
            If it is guarded, the model and its detector are then attacked together too.
        data: Anything that `load_data` reads.
        attack: Names, or functions `(model, x, y, threat) -> points`, in place of the cascade.
        source: Another model, whose gradients add a transfer attack.
        compiled: A compiled folder or `IntegerModel` made from `model`. The clean accuracy is then
            its own, and a sample is robust only if both models withstand the attacks.
        curve: Also evaluate from 0 to twice `eps`.
        save_adversarial: An `.npz` file for an example of every sample that is not robust.
    """
    started = time.monotonic()
    if effort not in EFFORTS:
        raise InputError(f"--effort must be one of {', '.join(EFFORTS)}, and is {effort!r}")
    if not 0 <= seed < 2**63:
        raise InputError(f"the seed must be from 0 to 2**63 - 1, and is {seed}")
    if save_adversarial is not None:
        check_file(save_adversarial)
    named = [attack] if isinstance(attack, str) or callable(attack) else list(attack)
    device, preprocessing = best_device(), dict[str, Any](scale=scale, mean=mean, std=std)
    dataset = load_data(data, bounds=bounds, limit=limit, fitting=False, **preprocessing)
    threat = Threat(parse_eps(eps, dataset.domain, norm), norm, dataset.domain)
    full_precision = torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False)
    with untouched(None, seed, device) as generator, full_precision:
        subject = open_subject(model, compiled, dataset, **preprocessing)
        dataset, test = subject.dataset, subject.dataset.test
        chosen = choose(named, None if source is None else _source(source, subject))
        sweep = Sweep(subject, EFFORTS[effort], not named, chosen, generator)
        found = _Found(keeps_all=save_adversarial is not None)
        evasion = subject.guarded and Evasion(subject, threat, EFFORTS[effort].evasion)
        outcome = sweep.run(threat, test, [evasion.add, found.add] if evasion else [found.add])
        clean_accuracy = float(outcome.correct.mean())
        check_preprocessing(
            subject.network or subject.module, dataset, clean_accuracy, **preprocessing
        )
        points = _curve(sweep, threat, test, outcome) if curve else ()
    if save_adversarial is not None:
        found.save(save_adversarial)
    if subject.network and (kinds := unbounded(subject.network)):
        log.info("No certificate: there is no bound for %s.", ", ".join(kinds))
    randomness = (
        f"The outputs are random: gradients were averaged over {DRAWS_A_STEP} draws, "
        f"and each label is the majority of {VOTES}."
    )
    return Evaluation(
        samples=len(test),
        eps=threat.eps,
        norm=norm,
        clean_accuracy=clean_accuracy,
        robust_accuracy=float(outcome.robust.mean()),
        robust_interval=wilson_interval(int(outcome.robust.sum()), len(test)),
        certified_accuracy=float(outcome.certified.mean()) if sweep.certifier else None,
        certified_model="float" if sweep.certifier else None,
        judged_by=tuple(judge.name for judge in subject.judges),
        effort=None if named else effort,
        seed=seed,
        attacks=_after_each_attack(outcome),
        classes=_by_class(outcome, test, dataset.class_names),
        signs=(*[randomness] * subject.is_random, *outcome.findings, *outcome.signs.sentences()),
        curve=points,
        guard=evasion.result() if evasion else None,
        seconds=time.monotonic() - started,
        examples=tuple(found.examples),
        outcomes={
            "clean": outcome.correct,
            "robust": outcome.robust,
            "certified": outcome.certified,
        },
    )


def _source(source: Any, subject: Subject) -> torch.nn.Module:
    module = as_module(source, subject.dataset)
    if (classes := getattr(module, "network", module).classes) != subject.classes:
        raise InputError(f"the source has {classes} classes, and the model {subject.classes}")
    return module.to(best_device())


class _Found:
    """Collects a few examples to show, and all of them if they are to be saved."""

    def __init__(self, keeps_all: bool) -> None:
        self._keeps_all = keeps_all
        self._parts: list[Split] = []
        self.examples: list[Example] = []

    def add(self, part: Split, ledger: Ledger) -> None:
        if self._keeps_all:
            self._parts.append(replace(part, x=ledger.examples)[ledger.broken])
        moved = (ledger.examples != part.x).reshape(len(part), -1).any(1)
        for row in moved.nonzero()[0][: _EXAMPLES - len(self.examples)]:
            pictures = part.x[row].copy(), ledger.examples[row].copy()
            labels = int(part.y[row]), int(ledger.verdicts[row])
            self.examples.append(Example(int(part.source_rows[row]), *pictures, *labels))

    def save(self, path: str | Path) -> None:
        arrays: dict[str, Any] = {
            key: np.concatenate([getattr(part, name) for part in self._parts])
            for key, name in (("index", "source_rows"), ("x", "x"), ("y", "y"))
        }
        arrays[MARK] = _SAVED_FORMAT
        with new_file(path) as scratch, scratch.open("wb") as file:
            np.savez(file, **arrays)


def _after_each_attack(outcome: Outcome) -> tuple[AttackResult, ...]:
    left, results = int(outcome.robust.sum()) + outcome.broken_by.total(), []
    for name, broken in outcome.broken_by.items():
        left -= broken
        results.append(AttackResult(name, broken, left / len(outcome.robust)))
    return tuple(results)


def _by_class(
    outcome: Outcome, test: Split, names: Sequence[str] | None
) -> tuple[ClassResult, ...]:
    samples, correct, robust = (
        np.bincount(test.y, weights) for weights in (None, outcome.correct, outcome.robust)
    )
    return tuple(
        ClassResult(
            names[label] if names else str(label),
            int(samples[label]),
            float(correct[label] / samples[label]),
            float(robust[label] / samples[label]),
        )
        for label in samples.nonzero()[0].tolist()
    )


def _curve(sweep: Sweep, threat: Threat, test: Split, at_eps: Outcome) -> tuple[CurvePoint, ...]:
    """An example counts at every larger eps, so each point attacks only what is still open."""

    def point(eps: float, robust: np.ndarray, certified: np.ndarray) -> CurvePoint:
        share = float(certified.mean()) if sweep.certifier else None
        return CurvePoint(eps, float(robust.mean()), share)

    def at(multiple: float, robust: np.ndarray, settled: np.ndarray) -> CurvePoint:
        """Strikes from `robust` what breaks; `settled` withstood a larger eps."""
        nearby, certified = replace(threat, eps=threat.eps * multiple), at_eps.certified & settled
        unproved, open_rows = settled & ~certified, robust & ~settled
        certified[unproved] = sweep.certified(nearby, test[unproved])
        outcome = sweep.run(nearby, test[open_rows])
        robust[open_rows], certified[open_rows] = outcome.robust, outcome.certified
        return point(nearby.eps, robust, certified)

    headline = point(threat.eps, at_eps.robust, at_eps.certified)
    if not threat.eps:
        return (headline,)
    below, above = at_eps.correct.copy(), at_eps.robust.copy()
    return (
        *(at(multiple, below, at_eps.robust) for multiple in (0, *_BELOW)),
        headline,
        *(at(multiple, above, np.zeros_like(above)) for multiple in _ABOVE),
    )
