"""`guard`: fits, selects, calibrates, fuses and then measures a detector."""

import time
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto
from scipy.stats import binomtest

from mantlet.attacks import Threat
from mantlet.data import Bounds, Split, load_data
from mantlet.detection import calibration, examples, graph
from mantlet.detection.detectors import KINDS
from mantlet.detection.evidence import Evidence, with_noise
from mantlet.detection.selection import Member, joint_score, select
from mantlet.network import Network, save, to_onnx
from mantlet.network.inputs import Numbers
from mantlet.output import check_file
from mantlet.progress import log
from mantlet.results import NOT_IN_JSON
from mantlet.training.holdout import hold_out
from mantlet.training.inputs import positive_eps, read_model

FALSE_ALARMS = 0.05
LIMITS = (
    "An attacker who knows the detector is not covered: expect such an attacker to evade it.",
    "The detector is in the ONNX model only. Compiled firmware does not contain it.",
)
_DRIFT = (
    "False alarms on the test data are above the target. The model treats its training data "
    "differently from the test data: calibrate on data that it never learnt from."
)
_SAMPLES = 5000


@dataclass(frozen=True)
class Part:
    kind: str
    layers: tuple[str, ...]
    share: float
    """Of the false alarms."""


@dataclass(frozen=True)
class Detection:
    attack: str
    successful: int
    """Test samples whose right answer the attack turned wrong."""
    detection_rate: float | None
    """The share of those that were flagged; None if there were none."""
    scores: NDArray = field(repr=False, metadata=NOT_IN_JSON)


@dataclass(frozen=True)
class Guard:
    eps: float
    threshold: float
    target_false_alarms: float
    calibration_samples: int
    samples: int
    false_alarms: float
    """Measured on the clean test samples."""
    false_alarm_interval: tuple[float, float]
    noisy_false_alarms: float | None
    """On the same images with Gaussian noise of 1/255; None for other data."""
    detection: tuple[Detection, ...]
    detectors: tuple[Part, ...]
    bytes_added: int
    limits: tuple[str, ...]
    seconds: float
    clean_scores: NDArray = field(repr=False, metadata=NOT_IN_JSON)
    model: ModelProto = field(repr=False, metadata=NOT_IN_JSON)


def guard(
    model: Any,
    data: Any,
    eps: float | str,
    out: str | Path | None = None,
    *,
    false_alarms: float = FALSE_ALARMS,
    bounds: Bounds = None,
    limit: int | None = None,
    scale: float = 1.0,
    mean: Numbers = 0.0,
    std: Numbers = 1.0,
    seed: int = 0,
) -> Guard:
    """Adds the outputs `score` and `flag` to a model, and writes it to `out` if that is given.

    Training data fits and calibrates the detector. Test data only measures it.
    """
    started = time.monotonic()
    calibration.check_false_alarms(false_alarms)
    if out is not None:
        check_file(out)
    dataset = load_data(data, bounds=bounds, limit=limit)
    threat = Threat(positive_eps(eps, dataset.domain), "linf", dataset.domain)
    network, dataset = read_model(model, dataset, scale=scale, mean=mean, std=std)
    calibration.check_false_alarms(false_alarms, len(dataset.train))
    test, (known, held_out) = dataset.test, hold_out(dataset.train, _SAMPLES)

    team = _fit(network, known, threat, false_alarms, seed)
    score = partial(joint_score, team)
    (held_out_scores,) = graph.values(network, [score], held_out.x)
    threshold = calibration.threshold(held_out_scores[:, 0], false_alarms)
    parts = tuple(
        Part(m.detector.kind, m.detector.layers, round(m.false_alarms / false_alarms, 3))
        for m in team
    )
    record = {"eps": threat.eps, "false_alarms": false_alarms, "seed": seed, "detectors": parts}
    fused = graph.fuse(network, score, threshold, record)

    def scores_of(x: NDArray) -> NDArray:
        return graph.run(fused, network, [graph.SCORE], x)[0] if len(x) else np.empty(0)

    def flagged(scores: NDArray) -> float | None:
        return float(np.mean(~(scores <= threshold))) if len(scores) else None

    clean = scores_of(test.x)
    alarms = binomtest(int(np.sum(~(clean <= threshold))), len(test))
    limits: tuple[str, ...] = LIMITS
    if calibration.has_drifted(false_alarms, len(held_out), alarms.k, len(test)):
        log.warning("%s", _DRIFT)
        limits += (_DRIFT,)
    noisy = (
        with_noise(test.x, np.random.default_rng(seed)) if dataset.domain.is_image else test.x[:0]
    )
    attacked = examples.successful(network, test, threat, seed, "Measuring detection")
    scored = {name: scores_of(x) for name, x in attacked.items()}
    result = Guard(
        eps=threat.eps,
        threshold=threshold,
        target_false_alarms=false_alarms,
        calibration_samples=len(held_out),
        samples=len(test),
        false_alarms=float(alarms.statistic),
        false_alarm_interval=tuple(map(float, alarms.proportion_ci())),  # type: ignore[arg-type]
        noisy_false_alarms=flagged(scores_of(noisy)),
        detection=tuple(Detection(name, len(s), flagged(s), s) for name, s in scored.items()),
        detectors=parts,
        bytes_added=fused.ByteSize() - to_onnx(network).ByteSize(),
        limits=limits,
        seconds=time.monotonic() - started,
        clean_scores=clean,
        model=fused,
    )
    if out is not None:
        save(fused, out)
    return result


def _fit(
    network: Network, known: Split, threat: Threat, false_alarms: float, seed: int
) -> list[Member]:
    """Fits every candidate to half of the samples, and compares them on the rest."""
    assert threat.domain
    cut = len(known) // 2
    evidence, compared = Evidence(network, threat.domain, known[:cut]), known[cut:]
    log.info("Fitting detectors to %s clean samples.", f"{cut:,}")
    detectors = [detector for kind in KINDS for detector in kind(evidence)]
    benign = compared.x
    if threat.domain.is_image:
        benign = np.concatenate([benign, with_noise(benign, np.random.default_rng(seed))])
    attacked = examples.successful(network, compared, threat, seed, "Choosing layers")
    x = np.concatenate([benign, *attacked.values()])
    scores = [column[:, 0] for column in graph.values(network, [d.formula for d in detectors], x)]
    count = len(benign)
    return select(detectors, [s[:count] for s in scores], [s[count:] for s in scores], false_alarms)
