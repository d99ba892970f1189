"""`evaluate`: accuracy under attack, and the certified accuracy below it."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mantlet import workers
from mantlet.attacks.loop import untouched
from mantlet.attacks.threat import Norm, Threat
from mantlet.checkpoints import digest_of, journal_of
from mantlet.data import Bounds, Split, load_data, parse_eps
from mantlet.errors import InputError
from mantlet.evaluation.chosen import CASCADE, Attack, choose, listed
from mantlet.evaluation.effort import EFFORTS, EffortName
from mantlet.evaluation.evasion import Evasion
from mantlet.evaluation.found import Found, kept
from mantlet.evaluation.intervals import unbounded
from mantlet.evaluation.ledger import Ledger
from mantlet.evaluation.result import (
    AttackResult,
    ClassResult,
    CurvePoint,
    Evaluation,
    wilson_interval,
)
from mantlet.evaluation.subject import DRAWS_A_STEP, VOTES, Subject, best_device, open_subject
from mantlet.evaluation.sweep import Outcome, Record, Sweep
from mantlet.fingerprint import fingerprint
from mantlet.network import as_module, check_preprocessing
from mantlet.network.torch_module import NetworkModule
from mantlet.output import check_file
from mantlet.packing import packed
from mantlet.progress import log

_BELOW, _ABOVE = (0.25, 0.5, 0.75), (1.25, 1.5, 2.0)  # the curve, in multiples of eps


@workers.together()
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
            The name "cascade" keeps it, and the others then meet what it leaves.
        source: Another model, whose gradients add a transfer attack.
        compiled: A compiled folder or `IntegerModel` made from `model`. The clean accuracy is then
            its own, and a sample is robust only if both models withstand the attacks.
        curve: Also evaluate from 0 to twice `eps`.
        save_adversarial: An `.npz` file for an example of every sample that is not robust.

    Under torchrun the workers share the samples, and each gets the whole result.
    """
    started, team = time.monotonic(), workers.current()
    if effort not in EFFORTS:
        raise InputError(f"--effort must be one of {', '.join(EFFORTS)}, and is {effort!r}")
    if not 0 <= seed < 2**63:
        raise InputError(f"the seed must be from 0 to 2**63 - 1, and is {seed}")
    saved = check_file(save_adversarial) if team.is_first and save_adversarial is not None else None
    keeps_all = team.first(lambda: saved is not None)
    named = listed(attack)
    device, preprocessing = best_device(), dict[str, Any](scale=scale, mean=mean, std=std)
    dataset = load_data(data, bounds=bounds, limit=limit, fitting=False, **preprocessing)
    threat = Threat(parse_eps(eps, dataset.domain, norm), norm, dataset.domain)
    full_precision = torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False)
    with untouched(None, seed, device) as generator, full_precision:
        subject = open_subject(model, compiled, dataset, **preprocessing)
        dataset, test = subject.dataset, subject.dataset.test
        stand_in = None if source is None else _source(source, subject)
        chosen = choose(named, stand_in)
        options = threat.eps, norm, effort, CASCADE in named, [*chosen], curve, keeps_all, seed
        job = partial(_digests, subject, stand_in, options)
        if team.size > 1:
            team.require_same(**job())
        # A checkpoint must not outlive a change to the caller's own code.
        code = [each for each in (*named, model, source) if _is_own_code(each)]
        with journal_of("evaluate", lambda: fingerprint([job(), code])) as journal:
            sweep = Sweep(subject, EFFORTS[effort], CASCADE in named, chosen, generator, journal)
            evasion = Evasion(subject, threat, sweep.effort.evasion) if subject.guarded else None
            outcome = sweep.run(threat, test, partial(_note, evasion, keeps_all))
            clean_accuracy = float(outcome.correct.mean())
            check_preprocessing(
                subject.network or subject.module, dataset, clean_accuracy, **preprocessing
            )
            points = _curve(sweep, threat, test, outcome) if curve else ()
            found = Found(test, ((rows, note["kept"]) for rows, note in outcome.notes))
            if saved:
                found.save(saved)
    if subject.network and (kinds := unbounded(subject.network)):
        log.info("No certificate: there is no bound for %s.", ", ".join(kinds))
    randomness = (
        f"The outputs are random: gradients were averaged over {DRAWS_A_STEP} draws, "
        f"and each label is the majority of {VOTES}."
    )
    guard_counts = sum((Counter(note["guard"]) for _, note in outcome.notes), Counter[str]())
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
        effort=effort if CASCADE in named else None,
        seed=seed,
        attacks=_after_each_attack(outcome),
        classes=_by_class(outcome, test, dataset.class_names),
        signs=(*[randomness] * subject.is_random, *outcome.findings, *outcome.signs.sentences()),
        curve=points,
        guard=evasion.result(guard_counts) if evasion else None,
        seconds=team.first(lambda: time.monotonic() - started),
        examples=found.shown(),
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


def _is_own_code(given: Any) -> bool:
    return callable(given) and not isinstance(given, NetworkModule)


def _digests(subject: Subject, source: torch.nn.Module | None, options: object) -> dict[str, Any]:
    """What makes a job the same job, on another worker or when it is started again."""
    test, domain, arrays = subject.dataset.test, subject.dataset.domain, dict[str, Any]()
    network = subject.guarded.joint if subject.guarded else subject.network
    integer = subject.integer and (subject.integer.coding, subject.integer.program.steps)
    judges = [judge.name for judge in subject.judges]
    layers = packed(
        (network and network.nodes, integer, judges), arrays, lambda kind: kind.__name__
    )
    modules = filter(None, (subject.module, source))
    weights = (tensor for module in modules for tensor in module.state_dict().values())
    numbers = chain(arrays.values(), (tensor.cpu().float().numpy() for tensor in weights))
    return {
        "data": digest_of((), [test.x, test.y, domain.low, domain.high, domain.eps_unit]),
        "models": digest_of(layers, numbers),
        "options": options,
    }


def _note(evasion: Evasion | None, keeps_all: bool, part: Split, ledger: Ledger) -> Record:
    guard = evasion.counts(part, ledger) if evasion else {}  # first: it replaces some examples
    return {"guard": guard, "kept": kept(ledger, keeps_all)}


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
