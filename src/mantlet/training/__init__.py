"""Robust training of a new network or of an imported one, and the causal features of either."""

from mantlet.training.defences import Defence, Step
from mantlet.training.explanation import Explanation, explain
from mantlet.training.recipe import Recipe
from mantlet.training.run import Training, train

__all__ = ["Defence", "Explanation", "Recipe", "Step", "Training", "explain", "train"]
