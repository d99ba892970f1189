"""Adversarial training of a new network, or of one that was imported."""

from mantlet.training.run import Training, train

__all__ = ["Training", "train"]
