"""How near each sample, and each (sample, target) pair, has come to breaking."""

import math

import numpy as np
import torch
from torch import Tensor

from mantlet.attacks.losses import rival_scores, score_of
from mantlet.evaluation.ledger import Ledger

FEWEST = 12
"""Samples or pairs in a stage, however small its share."""


class Standings:
    """Hands out goals: rows of (label, target, sample). An untargeted goal repeats its label."""

    def __init__(self, ledger: Ledger, start: Tensor, rivals: int) -> None:
        self._ledger = ledger
        self._labels = torch.from_numpy(ledger.y).to(start.device)
        self._samples = torch.arange(len(start), device=start.device)
        self._margins = start.new_full((len(start), rivals), -torch.inf)
        self._ruled_out = torch.nn.functional.one_hot(self._labels, rivals).bool()
        self._certified = torch.zeros_like(self._samples, dtype=torch.bool)
        self.best = start.clone()
        """For each sample, the point with the highest margin."""

    @property
    def best_margins(self) -> Tensor:
        return self._margins.amax(1)

    def rule_out(self, proved: Tensor) -> None:
        """Takes the (sample, class) pairs that a certificate has settled."""
        self._ruled_out[:, : proved.shape[1]] |= proved
        self._certified = proved.all(1)

    def record(self, samples: Tensor, points: Tensor, scores: Tensor) -> None:
        """A point that was aimed at one class tells of all the others too."""
        labels = self._labels[samples]
        margins = rival_scores(scores - score_of(scores, labels)[:, None], labels)
        margins = margins.masked_fill(margins.isnan(), -torch.inf)
        highest, order = margins.amax(1).sort(descending=True, stable=True)
        firsts = np.unique(samples[order].cpu().numpy(), return_index=True)[1]
        rows = order[firsts][highest[firsts] > self.best_margins[samples[order[firsts]]]]
        self.best[samples[rows]] = points[rows]
        self._margins.scatter_reduce_(0, samples[:, None].expand_as(margins), margins, "amax")

    def survivors(self) -> Tensor:
        """Neither broken nor certified."""
        return self._samples[~(self._ledger.is_broken(self._samples) | self._certified)]

    def untargeted(self, samples: Tensor) -> Tensor:
        return torch.stack([self._labels[samples], self._labels[samples], samples], 1)

    def nearest(self, share: float) -> Tensor:
        survivors = self.survivors()
        return survivors[self._top(self.best_margins[survivors], share)]

    def nearest_pairs(self, share: float) -> Tensor:
        goals = self.likeliest_pairs(self._margins.shape[1])
        return goals[self._top(self._margins[goals[:, 2], goals[:, 1]], share)]

    def likeliest_pairs(self, targets: int) -> Tensor:
        """Every survivor's first target, then every survivor's second, and so on."""
        survivors = self.survivors()
        ranked = self._margins[survivors].argsort(dim=1, descending=True, stable=True)[:, :targets]
        samples, classes = survivors.repeat(ranked.shape[1]), ranked.T.flatten()
        goals = torch.stack([self._labels[samples], classes, samples], 1)
        return goals[~self._ruled_out[samples, classes]]

    def _top(self, margins: Tensor, share: float) -> Tensor:
        """Certified samples count towards the share, so they free steps for the others."""
        count = max(math.ceil(share * (~self._ledger.broken).sum()), FEWEST)
        return margins.argsort(descending=True, stable=True)[:count]
