"""Accuracy under attack, signs of hidden gradients, and certificates."""

from mantlet.evaluation.result import (
    AttackResult,
    ClassResult,
    CurvePoint,
    Evaluation,
    Example,
    GuardResult,
)
from mantlet.evaluation.run import evaluate

__all__ = [
    "AttackResult",
    "ClassResult",
    "CurvePoint",
    "Evaluation",
    "Example",
    "GuardResult",
    "evaluate",
]
