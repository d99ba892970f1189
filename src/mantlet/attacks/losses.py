"""What attacks maximise: one value a row, from the scores and that row's goal.

A goal is a label, or a row that starts with the label: targeted losses take (label, target).
Any further columns are the caller's, and reach its own loss or stopping rule.
"""

from collections.abc import Callable

import torch
from torch import Tensor

Loss = Callable[[Tensor, Tensor], Tensor]


def labels_of(goal: Tensor) -> Tensor:
    return goal if goal.ndim == 1 else goal[:, 0]


def score_of(scores: Tensor, classes: Tensor) -> Tensor:
    return scores.gather(1, classes[:, None])[:, 0]


def rival_scores(scores: Tensor, labels: Tensor) -> Tensor:
    return scores.scatter(1, labels[:, None], -torch.inf)


def cross_entropy(scores: Tensor, goal: Tensor) -> Tensor:
    return torch.nn.functional.cross_entropy(scores, labels_of(goal), reduction="none")


def margin(scores: Tensor, goal: Tensor) -> Tensor:
    """The best wrong score less the true one (Carlini and Wagner). It never saturates."""
    labels = labels_of(goal)
    return rival_scores(scores, labels).amax(1) - score_of(scores, labels)


def targeted_margin(scores: Tensor, goal: Tensor) -> Tensor:
    return score_of(scores, goal[:, 1]) - score_of(scores, goal[:, 0])


def dlr(scores: Tensor, goal: Tensor) -> Tensor:
    """The margin over (first - third score), Croce and Hein's difference of logits ratio."""
    return margin(scores, goal) / _spread(scores, ranks=[2])


def targeted_dlr(scores: Tensor, goal: Tensor) -> Tensor:
    return targeted_margin(scores, goal) / _spread(scores, ranks=[2, 3])


def _spread(scores: Tensor, ranks: list[int]) -> Tensor | float:
    """The top score less the mean of those at `ranks`; 1 where there are too few classes."""
    if scores.shape[1] <= ranks[-1]:
        return 1.0
    top = scores.topk(ranks[-1] + 1).values
    return top[:, 0] - top[:, ranks].mean(1) + 1e-12
