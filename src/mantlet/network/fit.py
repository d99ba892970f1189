"""Does the model fit the data? Its classes, and the preprocessing that it was given."""

import math
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mantlet.data.dataset import Dataset, Domain, Split
from mantlet.errors import InputError
from mantlet.network.graph import Network
from mantlet.network.inputs import Numbers, Preprocessing
from mantlet.network.runner import Runner
from mantlet.progress import log

_SAMPLES = 200
_SCREENING = 48
_FEWEST = 10
_POOR = 0.7
"""Below this accuracy, other preprocessing is tried."""

_ANY_IMAGE = [(1, 0, 1), (255, 0, 1), (1, 0.5, 0.5), (255, 128, 1), (1, 0.5, 1)]
_GREY = [(1, 0.1307, 0.3081), (1, 0.286, 0.353)]  # MNIST, Fashion-MNIST
_COLOUR = [
    (1, (0.4914, 0.4822, 0.4465), (0.247, 0.2435, 0.2616)),  # CIFAR-10
    (1, (0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.201)),  # as most training scripts have it
    (1, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),  # ImageNet
    (255, (123.68, 116.78, 103.94), 1),  # ImageNet, as in Caffe
]


def match_classes(model: Any, dataset: Dataset) -> Dataset:
    """The data with its labels numbered as the model's classes; refused if they do not fit.

    `model` is a Network, or a module from `as_module`.
    """
    model = getattr(model, "network", model)
    dataset = dataset.numbered_as(getattr(model, "class_names", None))
    check_classes(model.classes, dataset)
    return dataset


def check_classes(classes: int, dataset: Dataset) -> None:
    if dataset.classes > classes:
        raise InputError(
            f"the model has {classes} classes, but the data has {dataset.classes} "
            f"(labels up to {dataset.classes - 1})"
        )


def check_preprocessing(
    model: Any,
    dataset: Dataset,
    accuracy: float | None = None,
    *,
    scale: Numbers = None,
    mean: Numbers = None,
    std: Numbers = None,
    split: Split | None = None,
    strict: bool = False,
    may_be_untrained: bool = False,
) -> str | None:
    """If accuracy is near chance, log and return a warning with the preprocessing that fits.

    `model` (a Network or a module) already holds `scale`, `mean` and `std`. `accuracy`, if known,
    spares a run. `split` is the test split unless given. Nothing is ever changed.
    If `strict`, a model near chance that other preprocessing mends is refused.
    """
    split = dataset.test if split is None else split
    if len(split) < _FEWEST or (accuracy is not None and accuracy >= _POOR):
        return None
    sample = split[np.random.default_rng(0).permutation(len(split))[:_SAMPLES]]
    predict, given = _predictor(model), Preprocessing.of(scale, mean, std)
    if len(given.mean + given.std) > 2 and dataset.shape[0] == 1 and dataset.domain.is_image:
        given = Preprocessing.of(
            *map(statistics.fmean, vars(given).values())
        )  # grey, for a colour model
    inner = given.affine(dataset.shape)

    def score(candidate: Preprocessing, part: Split) -> float:
        outer = candidate.affine(dataset.shape)
        x = (part.x * outer.scale + (outer.shift - inner.shift)) / inner.scale
        return float(np.mean(predict(x.astype(np.float32)) == part.y))

    now = score(given, sample)
    if now >= _POOR:
        return None
    candidates = dict.fromkeys(_candidates(dataset.domain, sample))
    screened = sorted(candidates, key=lambda c: -score(c, sample[:_SCREENING]))
    scores = {candidate: score(candidate, sample) for candidate in screened[:3]}
    noise = 1 / math.sqrt(len(sample))
    # Among candidates that do equally well, the commoner one.
    best = next(c for c in candidates if scores.get(c, -1) >= max(scores.values()) - noise / 4)
    chance = np.bincount(sample.y).max() / len(sample) if len(set(sample.y)) > 1 else 0.5
    near_chance = now <= chance + min(0.15, (1 - chance) / 3)
    shown = f"Accuracy is {now if accuracy is None else accuracy:.1%}"
    if scores[best] >= now + max(0.1, 2 * noise):
        notice = (
            f"{shown}{', near chance' * bool(near_chance)}: the preprocessing is probably wrong. "
            f"With {best} the model gets {scores[best]:.0%} of {len(sample)} samples right. "
            "Nothing was changed: give those options to use them."
        )
        if strict and near_chance:
            raise InputError(notice)
    elif near_chance and not may_be_untrained:
        notice = (
            f"{shown}, near chance. The usual cause is wrong preprocessing, but no common --scale, "
            "--mean and --std does much better: check how the model was trained, and the order of "
            "its classes and channels."
        )
    else:
        return None
    log.warning("%s", notice)
    return notice


def _candidates(domain: Domain, sample: Split) -> Iterator[Preprocessing]:
    """The commonest first, and last the data's own statistics."""
    if domain.is_image:
        usual = {1: _GREY, 3: _COLOUR}.get(len(domain.low), [])
        yield from (Preprocessing.of(*values) for values in (*_ANY_IMAGE, *usual))  # type: ignore[misc]
    else:
        yield Preprocessing()
    others = (0, *range(2, sample.x.ndim))
    mean, std = sample.x.mean(others, float), sample.x.std(others, float)
    if np.isfinite(std).all():
        yield Preprocessing.of(1, _short(mean), _short(np.where(std > 0, std, 1)))


def _short(values: NDArray) -> list[float]:
    return [float(f"{value:.4g}") for value in values]


def _predictor(model: Any) -> Callable[[NDArray], NDArray]:
    if isinstance(model, Network):
        runner = Runner(model)
        return lambda x: runner(x).argmax(1)

    import torch

    @torch.no_grad()
    def predict(x: NDArray) -> NDArray:
        return torch.cat([model(part).argmax(1) for part in torch.from_numpy(x).split(32)]).numpy()

    return predict
