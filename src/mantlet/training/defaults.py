"""The recipe that measured best for each kind of data, for whatever the user leaves open."""

import math
from dataclasses import replace
from typing import Any

from mantlet.data import Dataset
from mantlet.network import Network
from mantlet.training.holdout import hold_out
from mantlet.training.recipe import LAYER_SETTINGS, Recipe

_SMALLEST_PICTURE = 16  # pixels a side; less is treated as a list of features
_VALUES_LOOKED_AT = 2_000_000

_ANY: dict[str, Any] = {
    "arch": "mlp",
    "threshold": False,
    "defence": "adv",
    "attack_steps": 4,
    "overshoot": 1.0,
    "eps_warm_up": 0.2,
    "augment": (),
    "optimiser": "muon",
}
_PICTURES = _ANY | {
    "arch": "cnn",
    "widths": (48, 48, 96, 96, 80, 64),
    "activation": "silu",
    "defence": "fast",
    "augment": ("shift",),
}
_NEAR_BINARY = _ANY | {
    "arch": "cnn",
    "widths": (32, 32, 64, 96, 64, 88),
    "activation": "silu",
    "threshold": True,
    "attack_steps": 3,
    "augment": ("warp",),
}


def typical_samples(dataset: Dataset) -> Any:
    return hold_out(dataset.train, max(_VALUES_LOOKED_AT // math.prod(dataset.shape), 100))[0].x


def is_near_binary(dataset: Dataset) -> bool:
    """Whether mid-greys are rarer than both black and white, so that a threshold loses little."""
    x = typical_samples(dataset)
    black, white = (x <= 0.2).mean(), (x >= 0.8).mean()
    return dataset.domain.is_image and 1 - black - white < min(black, white)


def is_picture(dataset: Dataset) -> bool:
    return dataset.domain.is_image and min(dataset.shape[1:]) >= _SMALLEST_PICTURE


def completed(recipe: Recipe, dataset: Dataset, eps: float, given: Network | None) -> Recipe:
    best = _ANY
    if is_picture(dataset):
        best = _NEAR_BINARY if is_near_binary(dataset) else _PICTURES
    best = best | {"head": head_of(given)}
    if not (recipe.method.is_robust and eps < 0.5):
        best["threshold"] = False
    if recipe.defence == "ibp":
        # Bounds are tightest through ReLU, and such a network is hard put to fit its data at all.
        best |= {"activation": None, "augment": (), "eps_warm_up": 0.3}
    if recipe.arch or recipe.widths is not None:
        best |= {"arch": "mlp", "widths": None, "activation": None}
    if recipe.attack_steps or recipe.step_size:
        best["defence"] = "adv"
    if (recipe.head or best["head"]) == "ecoc-vib":
        best["beta"] = (0.1,)
    if given:
        best = {name: value for name, value in best.items() if name not in LAYER_SETTINGS}
    return replace(recipe, **(best | recipe.given()))


def head_of(network: Network | None) -> str:
    """An exported bottleneck has lost its spread, so it goes on as a plain code."""
    head = network.provenance.get("head") if network else None
    return "ecoc" if head in ("ecoc", "ecoc-vib") else "softmax"
