"""Which samples are broken. Attacks only propose; the model as it ships decides."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mantlet.attacks.losses import margin
from mantlet.attacks.threat import Threat
from mantlet.data import Domain

_CLEAR_LEAD = 1e-4  # of the largest score: enough for any float32 runtime to agree
FLAGGED = -1
"""The verdict on an input that a detector turns away: neither right nor wrong."""


@dataclass(frozen=True)
class Judge:
    name: str
    predict: Callable[[NDArray], NDArray]
    representable: Callable[[NDArray, NDArray], NDArray] = lambda clean, points: points
    """Moves points towards their clean samples, onto inputs that the model can take."""
    flags: Callable[[NDArray], NDArray] | None = None
    """Where the model has a detector."""


def admit(threat: Threat, clean: NDArray, points: NDArray) -> NDArray[np.float32]:
    """Points that lie in the ball and the bounds in exact arithmetic, whatever the attack did."""
    domain = threat.domain or Domain.pixels(clean.shape[1:])
    origin, radius = clean.astype(np.float64), threat.eps * domain.eps_unit.astype(np.float64)
    low, high = np.minimum(domain.low, clean), np.maximum(domain.high, clean)
    move = np.clip(np.clip(np.nan_to_num(points), low, high) - origin, -radius, radius)
    if threat.norm == "l2":
        scaled = np.divide(move, radius, out=np.zeros_like(move), where=radius > 0)
        axes = tuple(range(1, move.ndim))
        move /= np.maximum(np.sqrt(np.square(scaled).sum(axes, keepdims=True)) * (1 + 1e-12), 1)
    rounded = (origin + move).astype(np.float32)
    return np.nextafter(rounded, clean, out=rounded, where=np.abs(rounded - origin) > np.abs(move))


class Ledger:
    """For one batch of samples. One that a judge gets wrong untouched is broken from the start."""

    def __init__(
        self, judges: Sequence[Judge], threat: Threat, x: NDArray, y: NDArray, classes: int
    ) -> None:
        self.threat, self.x, self.y = threat, x, y
        self._judges, self.classes = judges, classes
        self.examples, self.verdicts = x.copy(), judges[0].predict(x).astype(np.int64)
        self.correct = self.verdicts == y
        for judge in judges[1:]:
            self.verdicts = np.where(self.broken, self.verdicts, judge.predict(x))

    @property
    def broken(self) -> NDArray[np.bool_]:
        return _is_wrong(self.verdicts, self.y)

    def offer(self, samples: Tensor, points: Tensor) -> None:
        """Several points may be for one sample."""
        rows, proposed = samples.cpu().numpy(), points.detach().cpu().numpy()
        for judge in self._judges:
            unbroken = ~self.broken[rows]
            rows, proposed = rows[unbroken], proposed[unbroken]
            if not len(rows):
                return
            clean = self.x[rows]
            allowed = judge.representable(clean, admit(self.threat, clean, proposed))
            verdicts = judge.predict(allowed)
            wrong = _is_wrong(verdicts, self.y[rows])
            self.examples[rows[wrong]], self.verdicts[rows[wrong]] = allowed[wrong], verdicts[wrong]

    def is_broken(self, samples: Tensor) -> Tensor:
        return torch.from_numpy(self.broken).to(samples.device)[samples]

    def stop(self, points: Tensor, scores: Tensor, goal: Tensor) -> Tensor:
        """The attacks' stopping rule, for goals that end with the sample's row."""
        scores, samples = scores[:, -self.classes :], goal[:, -1]
        wrong = scores.argmax(1) != goal[:, 0]
        if wrong.any():
            lead = margin(scores, goal)
            wrong &= (lead == 0) | (lead > _CLEAR_LEAD * scores.abs().amax(1))
            self.offer(samples[wrong], points[wrong])
        return self.is_broken(samples)


def _is_wrong(verdicts: NDArray, labels: NDArray) -> NDArray[np.bool_]:
    return (verdicts != labels) & (verdicts != FLAGGED)
