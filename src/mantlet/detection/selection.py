"""Chooses a detector of each kind, shares the false alarms among them and joins their scores."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from mantlet.detection.graph import Detector
from mantlet.network.onnx_writer import Emitter

_SLICES = 12


@dataclass(frozen=True)
class Member:
    """A candidate, with its scores on benign and on attacked samples that it was not fitted to."""

    detector: Detector
    benign: NDArray
    attacked: NDArray
    false_alarms: float
    """The rate at which it alone would fire."""

    @property
    def limit(self) -> float:
        return float(np.quantile(self.benign, 1 - self.false_alarms))

    @property
    def found(self) -> NDArray:
        return self.attacked > self.limit

    def formula(self, g: Emitter) -> str:
        """Zero at its limit and -1 at the benign median, so that members compare."""
        span = max(self.limit - float(np.median(self.benign)), 1e-3 * float(self.benign.std()))
        return g.node("Div", g.node("Sub", self.detector.formula(g), self.limit), span or 1.0)


def select(
    detectors: Sequence[Detector],
    benign: Sequence[NDArray],
    attacked: Sequence[NDArray],
    false_alarms: float,
) -> list[Member]:
    """Greedily, by the attacks found together. Each kind keeps at least a slice of the rate."""
    step = false_alarms / _SLICES
    candidates = [Member(*scored, step) for scored in zip(detectors, benign, attacked, strict=True)]
    team: list[Member] = []
    for kind in dict.fromkeys(detector.kind for detector in detectors):
        # From the last, so that where nothing tells layers apart the deepest is taken.
        rivals = [member for member in candidates[::-1] if member.detector.kind == kind]
        team = max(([*team, member] for member in rivals), key=_found)
    for _ in range(_SLICES - len(team)):
        raised = [replace(member, false_alarms=member.false_alarms + step) for member in team]
        options = ([*team[:i], member, *team[i + 1 :]] for i, member in enumerate(raised))
        team = max(options, key=_found)
    return team


def joint_score(team: Sequence[Member], g: Emitter) -> str:
    return g.node("Max", *(member.formula(g) for member in team))


def _found(team: Sequence[Member]) -> int:
    return int(np.any([member.found for member in team], axis=0).sum())
