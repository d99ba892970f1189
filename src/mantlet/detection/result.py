"""What `guard` returns."""

from dataclasses import dataclass, field

from numpy.typing import NDArray
from onnx import ModelProto

from mantlet.evaluation import GuardResult
from mantlet.network import Guarded
from mantlet.results import NOT_IN_JSON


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
    method: str
    threshold: float
    """The flag is raised by a score above this."""
    target_false_alarms: float
    calibration_samples: int
    samples: int
    false_alarms: float
    """Measured on the clean test samples."""
    false_alarm_interval: tuple[float, float]
    noisy_false_alarms: float | None
    """On the same images with Gaussian noise of 1/255; None for other data."""
    jpeg_false_alarms: float | None
    """On the same images saved as JPEG at quality 90."""
    detection: tuple[Detection, ...]
    """Of attacks that ignore the detector."""
    informed: GuardResult
    """Against an attacker who knows it, as `evaluate --effort quick` measures that."""
    detectors: tuple[Part, ...]
    bytes_added: int
    limits: tuple[str, ...]
    seconds: float
    clean_scores: NDArray = field(repr=False, metadata=NOT_IN_JSON)
    model: ModelProto = field(repr=False, metadata=NOT_IN_JSON)
    guarded: Guarded = field(repr=False, metadata=NOT_IN_JSON)
    """The same model, for `compile` and `evaluate`."""
