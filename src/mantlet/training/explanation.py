"""`explain`: what CAFE's causal features are worth on a model, and what they look like."""

from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mantlet.attacks import Threat, fgsm, margin, perturb
from mantlet.data import Bounds, Split, load_data
from mantlet.network import Network, to_module
from mantlet.network.inputs import Numbers
from mantlet.output import check_folder, new_folder
from mantlet.progress import Progress
from mantlet.results import NOT_IN_JSON
from mantlet.training.causal import FEATURES, split_point
from mantlet.training.holdout import hold_out
from mantlet.training.inputs import positive_eps
from mantlet.training.loop import Trainer
from mantlet.training.recipe import Recipe
from mantlet.training.run import Job
from mantlet.training.schedule import planned_samples

ATTACKS = {
    "FGSM": fgsm,
    "PGD": partial(perturb, steps=30),
    "CW": partial(perturb, steps=30, loss=margin),
}
PICTURES = "accuracy.png", "features.png"

_SHARE_OF_TRAINING = 0.1  # of what `train` would spend by default
_BATCH = 128
_SHOWN = 6
_INVERSION_STEPS, _SMOOTHING = 150, 0.1


@dataclass(frozen=True)
class Explanation:
    samples: int
    eps: float
    layer: str
    clean_accuracy: float
    """CF, CC and AC all start from the clean image's features: doing nothing to them gives this."""
    accuracy: dict[str, dict[str, float]]
    """For each attack, of the features Adv, CF, CC and AC."""
    order_holds: bool
    """Whether CF < Adv < CC < AC under every attack, as the paper has it."""
    pictures: dict[str, NDArray] = field(repr=False, metadata=NOT_IN_JSON)
    """A few images, and their features under PGD turned back into images. Empty for other data."""
    labels: dict[str, list[str]] = field(repr=False, metadata=NOT_IN_JSON)
    """Of each picture: the true class, or the one that those features give."""


def explain(
    model: Any,
    data: Any,
    eps: float | str,
    out: str | Path | None = None,
    *,
    epochs: float | None = None,
    minutes: float | None = None,
    bounds: Bounds = None,
    limit: int | None = None,
    scale: float = 1.0,
    mean: Numbers = 0.0,
    std: Numbers = 1.0,
    seed: int = 0,
) -> Explanation:
    """Fits CAFE's causal features to the training data, and classifies them on the test data.

    The model does not change. The folder `out` gets the figures.
    """
    recipe = Recipe(cafe=True, epochs=epochs, minutes=minutes, seed=seed)
    if out is not None:
        check_folder(out)
    dataset = load_data(data, bounds=bounds, limit=limit, scale=scale, mean=mean, std=std)
    radius = positive_eps(eps, dataset.domain)
    job = Job.of(model, dataset, radius, recipe, scale=scale, mean=mean, std=std)
    dataset, recipe, layer, test = job.dataset, job.recipe, split_point(job.start), job.dataset.test
    splits, threat = hold_out(dataset.train), Threat(radius, "linf", dataset.domain)
    if epochs is None and minutes is None:
        usual = planned_samples(recipe, job.start, len(splits[0])) / len(splits[0])
        recipe = replace(recipe, epochs=_SHARE_OF_TRAINING * usual)
    trainer = Trainer(job.start, job.classes, splits, threat, recipe, "frozen")
    trainer.run()
    probe = _Probe(trainer, threat, seed)
    clean, accuracy = probe.accuracies(test)
    pictures: dict[str, NDArray] = {}
    labels = {}
    if dataset.domain.is_image:
        names = job.start.class_names or dataset.class_names or range(job.classes)
        pictures, classes = probe.pictures(job.start, test[:_BATCH])
        labels = {kind: [str(names[c]) for c in found] for kind, found in classes.items()}
    holds = all(of["CF"] < of["Adv"] < of["CC"] < of["AC"] for of in accuracy.values())
    result = Explanation(len(test), radius, layer, clean, accuracy, holds, pictures, labels)
    if out is not None:
        from mantlet.training.figures import draw_accuracy, draw_features

        with new_folder(out, PICTURES) as folder:
            draw_accuracy(clean, accuracy, folder / PICTURES[0])
            if pictures:
                draw_features(pictures, labels, folder / PICTURES[1])
    return result


class _Probe:
    def __init__(self, trainer: Trainer, threat: Threat, seed: int) -> None:
        assert trainer.learners.causes
        self._stem, self._threat, self._seed = trainer.stem, threat, seed
        self._model, self._causes = trainer.learners.average, trainer.learners.causes

    def accuracies(self, test: Split) -> tuple[float, dict[str, dict[str, float]]]:
        right = {attack: dict.fromkeys(("Natural", *FEATURES), 0) for attack in ATTACKS}
        progress = Progress("Classifying features", len(test))
        for start in range(0, len(test), _BATCH):
            part = test[start : start + _BATCH]
            for attack, counts in right.items():
                for kind, features in self._features(part, attack).items():
                    counts[kind] += int((self._labels(features) == part.y).sum())
            progress.advance(len(part))
        shares = {a: {kind: right[a][kind] / len(test) for kind in FEATURES} for a in ATTACKS}
        return right["PGD"]["Natural"] / len(test), shares

    def pictures(self, network: Network, part: Split) -> tuple[dict[str, Any], dict[str, Any]]:
        """Of samples that the attack turned from right to wrong, as far as there are any."""
        features = self._features(part, "PGD")
        labels = {kind: self._labels(values) for kind, values in features.items()}
        turned = (labels["Natural"] == part.y) & (labels["Adv"] != part.y)
        rows = np.argsort(~turned, kind="stable")[:_SHOWN]
        wanted = torch.cat([values[rows] for values in features.values()])
        images = inverted(network, self._causes.layer, wanted).cpu().numpy()
        pictures = dict(zip(features, np.split(images, len(features)), strict=True))
        shown = {kind: found[rows] for kind, found in labels.items()}
        return {"Image": part.x[rows], **pictures}, {"Image": part.y[rows], **shown}

    def _features(self, part: Split, attack: str) -> dict[str, Tensor]:
        x, y = (torch.from_numpy(array).to(self._stem.device) for array in (part.x, part.y))
        x, threat = self._stem(x, self._threat)
        examples = ATTACKS[attack](self._model, x, y, threat, seed=self._seed)  # type: ignore[operator]
        natural, z = self._causes.instrument(self._model, x, examples)
        with torch.no_grad():
            return {"Natural": natural, **self._causes.features(natural, z)}

    def _labels(self, features: Tensor) -> NDArray:
        outputs = self._model.from_features(features, self._causes.layer)
        return self._model.head.labels(outputs).cpu().numpy()


@torch.enable_grad()
def inverted(network: Network, layer: str, features: Tensor) -> Tensor:
    """From plain grey, smooth images with these features (Mahendran and Vedaldi, 2015)."""
    front = to_module(network.up_to(layer)).to(features.device)
    images = features.new_full((len(features), *network.input_shape), 0.5, requires_grad=True)
    optimiser = torch.optim.Adam([images], 0.05)
    fading = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, _INVERSION_STEPS)
    sizes = features.flatten(1).square().sum(1) + 1e-12
    for _ in range(_INVERSION_STEPS):
        misfit = (front(images) - features).flatten(1).square().sum(1) / sizes
        roughness = sum(images.diff(dim=axis).abs().sum() for axis in (2, 3)) / images[0].numel()
        optimiser.zero_grad()
        (misfit.sum() + _SMOOTHING * roughness).backward()
        optimiser.step()
        fading.step()
        images.data.clamp_(0, 1)
    return images.detach()
