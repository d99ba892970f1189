"""`guard`: fits, selects, calibrates, fuses and then measures a detector."""

import math
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.stats import binomtest

from mantlet import workers
from mantlet.data import Bounds, load_data
from mantlet.detection import benign, calibration, examples
from mantlet.detection.budget import SMALL, Budget, check_latency, parse_memory
from mantlet.detection.graph import attach
from mantlet.detection.result import Detection, Guard, Part
from mantlet.detection.team import METHODS, calibrate, recruit
from mantlet.errors import InputError
from mantlet.evaluation import evaluate
from mantlet.network import save
from mantlet.network.inputs import Numbers
from mantlet.network.limits import MODEL_BYTES
from mantlet.output import check_file
from mantlet.progress import log
from mantlet.training.holdout import hold_out
from mantlet.training.inputs import chosen, positive_eps, read_model

FALSE_ALARMS = 0.05
LIMITS = (
    "Detection rates hold for attacks like these, which ignore the detector. Against an attacker "
    "who knows it, go by the share that is wrong and unflagged: a stronger attack may raise it.",
)
_DRIFT = (
    "False alarms on the test data are above the target. The model treats its training data "
    "differently from the test data: calibrate on data that it never learnt from."
)
_SAMPLES, _VALUES = (600, 5500), 20_000_000
_FEWEST_SAMPLES = 20


@workers.alone()
def guard(
    model: Any,
    data: Any,
    eps: float | str,
    out: str | Path | None = None,
    *,
    false_alarms: float = FALSE_ALARMS,
    method: str = "compact",
    memory: int | str | None = None,
    latency: float | None = None,
    device: str | None = None,
    firmware: Mapping[str, Any] | None = None,
    bounds: Bounds = None,
    limit: int | None = None,
    scale: float = 1.0,
    mean: Numbers = 0.0,
    std: Numbers = 1.0,
    seed: int = 0,
) -> Guard:
    """Adds the outputs `score` and `flag` to a model, and writes it to `out` if that is given.

    Training data fits and calibrates the detector. Test data only measures it.

    Args:
        method: "compact", or NIC on the layers that detect best ("nic") or on all ("full-nic").
        memory: The most bytes that the detector may add, such as "32k".
        latency: The most microseconds that it may add at batch 1, as measured on this machine.
        device: The part that the masked firmware of the guarded model must fit.
        firmware: Options of `compile` that change what fits.
    """
    started = time.monotonic()
    calibration.check_false_alarms(false_alarms)
    if not 0 <= seed < 2**32:
        raise InputError(f"the seed must be from 0 to 2**32 - 1, and is {seed}")
    check_latency(latency)
    way = chosen("--method", method, METHODS)
    usual = SMALL if way.is_compact else MODEL_BYTES
    allowed = usual if memory is None else parse_memory(memory)
    if device and not way.is_compact:
        raise InputError(f"--method {method} has no masked form, so it fits no --device")
    if out is not None:
        check_file(out)
    dataset = load_data(data, bounds=bounds, limit=limit, scale=scale, mean=mean, std=std)
    domain, radius = dataset.domain, positive_eps(eps, dataset.domain)
    network, dataset = read_model(model, dataset, scale=scale, mean=mean, std=std)
    calibration.check_false_alarms(false_alarms, len(dataset.train))
    budget = Budget(network, domain, allowed, latency, device, firmware or {}, way.is_compact)
    budget.check_device()
    most = int(np.clip(_VALUES // math.prod(dataset.shape), *_SAMPLES))
    test, (known, held_out) = dataset.test, hold_out(dataset.train, most)
    if len(known) < _FEWEST_SAMPLES:
        raise InputError(f"{len(dataset.train)} training samples are too few to fit a detector")

    attacker = examples.Attacker(network, radius, domain, seed)
    team = recruit(way, known, attacker, budget, false_alarms)
    parts = tuple(Part(d.kind, d.layers, round(share, 3)) for d, share in team.items())
    record = {"method": method, "eps": radius, "false_alarms": false_alarms, "seed": seed}
    record |= {"threshold": 0.0, "detectors": parts}
    recorded = replace(network, provenance={**network.provenance, "guard": record})
    guarded = attach(recorded, calibrate(team, held_out, attacker, false_alarms))
    fused = guarded.to_onnx()

    copies = benign.variants(test.x, domain, seed)
    scores = {kind: guarded.scores(x) for kind, x in copies if kind != benign.SHIFTED}
    alarms = binomtest(int(np.sum(~(scores[benign.CLEAN] <= 0))), len(test))
    limits: tuple[str, ...] = LIMITS
    if calibration.has_drifted(false_alarms, len(held_out), alarms.k, len(test)):
        log.warning("%s", _DRIFT)
        limits += (_DRIFT,)
    tried = test.shuffled(seed)[: examples.affordable(network)]
    attacked = attacker.outcomes(tried, examples.FOR_MEASURING, "Measuring detection")
    found = {name: guarded.scores(x[fools]) for name, (x, fools) in attacked.items()}
    few = replace(dataset, read_test=lambda: tried[: -(-len(tried) // 2)], read_first=None)
    informed = evaluate(guarded, few, radius, effort="quick", seed=seed).guard
    assert informed
    result = Guard(
        eps=radius,
        method=method,
        threshold=0.0,
        target_false_alarms=false_alarms,
        calibration_samples=len(held_out),
        samples=len(test),
        false_alarms=float(alarms.statistic),
        false_alarm_interval=tuple(map(float, alarms.proportion_ci())),  # type: ignore[arg-type]
        noisy_false_alarms=_flagged(scores.get(benign.NOISY)),
        jpeg_false_alarms=_flagged(scores.get(benign.JPEG)),
        detection=tuple(Detection(name, len(s), _flagged(s), s) for name, s in found.items()),
        informed=informed,
        detectors=parts,
        bytes_added=budget.bytes_added(fused),
        limits=limits,
        seconds=time.monotonic() - started,
        clean_scores=scores[benign.CLEAN],
        model=fused,
        guarded=guarded,
    )
    if out is not None:
        save(fused, out)
    return result


def _flagged(scores: NDArray | None) -> float | None:
    return None if scores is None or not len(scores) else float(np.mean(~(scores <= 0)))
