"""From training data to a calibrated team of detectors."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mantlet.data import Split
from mantlet.detection import benign, calibration, distances, examples, nic
from mantlet.detection.budget import Budget
from mantlet.detection.evidence import Evidence
from mantlet.detection.examples import Attacker
from mantlet.detection.graph import Detector, attach, scorer
from mantlet.detection.patch_filter import patch_filter
from mantlet.detection.selection import select
from mantlet.errors import InputError
from mantlet.progress import log

_COMPARED = 1500
# Only the margin sees an attack that is too small for noise to show, however far that overshoots.
# Its false alarms also cost least: about half of them fall on wrong answers.
_MARGIN_SHARE = 0.7
_PLAIN_WORTH, _FAILURE_WORTH, _FEW_SUCCESSES = 3, 0.2, 20


class Method(NamedTuple):
    kinds: tuple[Callable[[Evidence], Iterator[Detector]], ...]
    """Each fits its candidates."""
    is_compact: bool = True
    """Whether it must stay small and quick, and has a masked form."""
    selects: bool = True


METHODS = {
    "compact": Method(
        (
            distances.logit_margin,
            patch_filter,
            distances.mahalanobis,
            distances.value_invariants,
            distances.provenance_invariants,
        )
    ),
    "nic": Method((nic.invariants,), is_compact=False),
    "full-nic": Method((nic.invariants,), is_compact=False, selects=False),
}

Team = dict[Detector, float]
"""Each member with its share of the false alarms."""


def recruit(method: Method, known: Split, attacker: Attacker, budget: Budget, rate: float) -> Team:
    """Fits every candidate to most of the samples, and compares them on the rest."""
    cut = len(known) - min(len(known) // 3, _COMPARED)
    log.info("Fitting detectors to %s training samples.", f"{cut:,}")
    evidence = Evidence(known[:cut], attacker, budget)
    candidates = [detector for kind in method.kinds for detector in kind(evidence)]
    if not candidates:
        raise InputError("every layer of the model is too large for a detector of this kind")
    if method.selects:
        return choose(candidates, known[cut:], attacker, budget, rate)
    if objection := budget.objection(attach(attacker.network, candidates)):
        raise InputError(f"a detector on every layer does not fit: {objection}. Try --method nic")
    return dict.fromkeys(candidates, 1 / len(candidates))


def choose(
    candidates: Sequence[Detector], split: Split, attacker: Attacker, budget: Budget, rate: float
) -> Team:
    network, score = attacker.network, scorer(attacker.network, candidates)
    attacked = attacker.outcomes(
        split[: examples.affordable(network)], examples.FOR_CHOOSING, "Choosing detectors"
    )
    shares = select(
        np.concatenate(list(_benign_scores(score, split, attacker).values())),
        np.concatenate([score(x) for x, _ in attacked.values()]),
        np.concatenate([_worth(name, fools) for name, (_, fools) in attacked.items()]),
        rate,
        lambda columns: budget.objection(attach(network, [candidates[c] for c in columns])),
        {c: _MARGIN_SHARE for c, d in enumerate(candidates) if d.kind == distances.MARGIN},
    )
    return {candidates[column]: share for column, share in shares.items()}


def _worth(attack: str, fools: NDArray) -> NDArray:
    """Of flagging each example. Failures count a little: on a robust model nearly all fail."""
    successes = fools / max(fools.sum(), _FEW_SUCCESSES)
    return (_PLAIN_WORTH if attack in examples.PLAIN else 1) * (
        successes + _FAILURE_WORTH * ~fools / max(len(fools), 1)
    )


def calibrate(team: Team, held_out: Split, attacker: Attacker, rate: float) -> list[Detector]:
    """Each score becomes an alarm: zero at its limit, and about -1 for a typical benign sample."""
    kinds = _benign_scores(scorer(attacker.network, list(team)), held_out, attacker)
    pooled = np.concatenate(list(kinds.values())).astype(np.float64)
    if not np.isfinite(pooled).all():
        raise InputError("the model gives NaN or infinity on the training data")

    def limit(column: int, share: float) -> float:
        groups = pooled, *(scores for kind, scores in kinds.items() if kind in benign.AS_CLEAN)
        return max(np.quantile(scores[:, column], 1 - rate * share) for scores in groups)

    limits = np.array([limit(*member) for member in enumerate(team.values())])
    units = np.maximum(limits - np.median(pooled, axis=0), 0.1 * pooled.std(0))
    units[units == 0] = 1
    highest = {kind: ((scores - limits) / units).max(1) for kind, scores in kinds.items()}
    # The spare keeps samples that tie with the threshold below it in any arithmetic.
    limits += units * (calibration.joint_threshold(highest, rate) + 1e-4)
    return [d.scaled(*scale) for d, *scale in zip(team, limits, units, strict=True)]


def _benign_scores(
    score: Callable[[NDArray], NDArray], split: Split, attacker: Attacker
) -> dict[str, NDArray]:
    return {kind: score(x) for kind, x in benign.variants(split.x, attacker.domain, attacker.seed)}
