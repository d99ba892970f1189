"""Attacks as plain functions: `attack(model, x, y, threat)` gives one point for each sample.

Every point lies within the threat. Whether it fools the model is for the caller to check.
"""

from mantlet.attacks.apgd import apgd, apgd_targeted
from mantlet.attacks.cw import cw
from mantlet.attacks.fab import fab
from mantlet.attacks.loop import Averaged
from mantlet.attacks.losses import cross_entropy, dlr, margin, targeted_dlr, targeted_margin
from mantlet.attacks.momentum import transfer
from mantlet.attacks.pgd import fgsm, perturb, pgd
from mantlet.attacks.square import square
from mantlet.attacks.threat import Norm, Threat

__all__ = [
    "Averaged",
    "Norm",
    "Threat",
    "apgd",
    "apgd_targeted",
    "cross_entropy",
    "cw",
    "dlr",
    "fab",
    "fgsm",
    "margin",
    "perturb",
    "pgd",
    "square",
    "targeted_dlr",
    "targeted_margin",
    "transfer",
]
