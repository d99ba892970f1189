"""What `harden` and `assess` return, and `report.json` holds."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from mantlet.detection import Guard
from mantlet.evaluation import Evaluation
from mantlet.masking import Firmware, LayerCost
from mantlet.side_channel.findings import Leakage
from mantlet.side_channel.tvla import Tvla
from mantlet.training import Training

State = Literal["passed", "failed", "inconclusive", "limited", "measured", "untested"]
"""`measured` is a figure whose worth the reader must judge."""
Unit = Literal["share", "bytes", "count", "seconds"]


@dataclass(frozen=True)
class Verdict:
    topic: str
    state: State
    headline: str
    detail: str


@dataclass(frozen=True)
class Change:
    """One figure, before and after."""

    figure: str
    unit: Unit
    before: float | None
    after: float | None
    is_regression: bool = False


@dataclass(frozen=True)
class Before:
    """What `harden` started from: the given model, or else the new network without protection."""

    evaluation: Evaluation | None
    firmware: Firmware | None
    """Unmasked, without a detector, and for the same core. None if it does not compile."""


@dataclass(frozen=True)
class Run:
    """What it takes to repeat the job, and to recognise its inputs and outputs."""

    command: str | None
    """None where an input came from memory."""
    model: str | None
    data: str | None
    seed: int
    finished: str
    seconds: float
    versions: Mapping[str, str]
    inputs: Mapping[str, str]
    """The SHA-256 of each."""
    sha256: Mapping[str, str]
    """Of the outputs."""
    reused: tuple[str, ...]
    """The stages whose results an earlier run made from the same inputs."""


@dataclass(frozen=True, kw_only=True)
class Report:
    """A stage that did not run is None."""

    job: Literal["harden", "assess"]
    passed: bool = False
    """No verdict failed or was inconclusive. It sets the command's status."""
    verdicts: tuple[Verdict, ...] = ()
    changes: tuple[Change, ...] = ()
    """Since `before`, or since the baseline of `assess`."""
    untested: tuple[str, ...] = ()
    notices: tuple[str, ...] = ()
    """The warnings that the stages gave."""
    before: Before | None = None
    training: Training | None = None
    evaluation: Evaluation | None = None
    sweep: Evaluation | None = None
    """The same attacks over a range of eps, on the first test samples."""
    guard: Guard | None = None
    firmware: Firmware | None = None
    """From `harden` the Cortex-M build, which is the one tested for leaks."""
    host_firmware: Firmware | None = None
    layers: tuple[LayerCost, ...] = ()
    leakage: Leakage | None = None
    tvla: Tvla | None = None
    tvla_control: Tvla | None = None
    run: Run
