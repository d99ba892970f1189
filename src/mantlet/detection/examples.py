"""Adversarial examples from an attacker who does not know of the detector."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mantlet.attacks import Threat, cw, fgsm, perturb
from mantlet.data import Split
from mantlet.network import Network, to_module
from mantlet.progress import Progress

ATTACKS: dict[str, Callable[..., Tensor]] = {
    "FGSM": fgsm,
    "PGD": partial(perturb, steps=10),
    "CW": partial(cw, steps=20),  # stops at its first success, close to the boundary
}

_MULTIPLICATIONS = 5e9  # in one pass over the attacked samples
_SAMPLES = 100, 2500
_VALUES_A_BATCH = 1 << 21


def successful(
    network: Network, split: Split, threat: Threat, seed: int, task: str
) -> dict[str, NDArray]:
    """For each attack, its examples that turn a right answer into a wrong one."""
    count = int(np.clip(_MULTIPLICATIONS / max(network.multiplications, 1), *_SAMPLES))
    split, model = split.shuffled(seed)[:count], to_module(network)
    size = max(1, _VALUES_A_BATCH // max(map(math.prod, network.shapes.values())))
    found: dict[str, list[Tensor]] = {name: [] for name in ATTACKS}
    progress = Progress(task, len(split))
    for start in range(0, len(split), size):
        part = split[start : start + size]
        x, y = torch.from_numpy(part.x), torch.from_numpy(part.y)
        right = model(x).argmax(1) == y
        x, y = x[right], y[right]
        for name, attack in ATTACKS.items():
            points = _storable(attack(model, x, y, threat, seed=seed), x, threat) if len(x) else x
            found[name].append(points[model(points).argmax(1) != y])
        progress.advance(len(part))
    return {name: torch.cat(parts).numpy() for name, parts in found.items()}


def _storable(points: Tensor, x: Tensor, threat: Threat) -> Tensor:
    """Images that came as bytes go back to bytes, so that no detector spots mere fractions."""
    is_bytes = torch.allclose(255 * x, (255 * x).round(), atol=1e-3)
    if not (threat.domain and threat.domain.is_image and is_bytes):
        return points
    reach = int(255 * threat.eps + 1e-3)
    return (255 * x + (255 * (points - x)).round().clamp(-reach, reach)).round() / 255
