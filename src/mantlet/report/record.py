"""What `harden` returns, and `report.json` holds."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from mantlet.detection import Guard
from mantlet.evaluation import Evaluation
from mantlet.masking import Firmware
from mantlet.side_channel.findings import Leakage
from mantlet.training import Training

State = Literal["passed", "failed", "inconclusive", "limited", "measured"]
"""`measured` is a figure whose worth the reader must judge."""


@dataclass(frozen=True)
class Verdict:
    topic: str
    state: State
    headline: str
    detail: str


@dataclass(frozen=True)
class Run:
    """What it takes to repeat the job, and to recognise its outputs."""

    command: str | None
    """None where the model or the data came from memory."""
    model: str | None
    data: str
    seed: int
    finished: str
    seconds: float
    versions: Mapping[str, str]
    sha256: Mapping[str, str]


@dataclass(frozen=True)
class Hardening:
    verdicts: tuple[Verdict, ...]
    training: Training
    evaluation: Evaluation
    sweep: Evaluation
    """The same attacks over a range of eps, on the first test samples."""
    guard: Guard
    firmware: Firmware
    """The Cortex-M build, which is the one tested for leaks."""
    host_firmware: Firmware
    leakage: Leakage
    run: Run
