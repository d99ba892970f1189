"""`train`: from data, and perhaps a model, to a robust network."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from mantlet import workers
from mantlet.attacks import Threat
from mantlet.checkpoints import digest_of, state_path
from mantlet.data import Bounds, Dataset, load_data, parse_eps
from mantlet.errors import InputError
from mantlet.fingerprint import fingerprint
from mantlet.network import Network, save
from mantlet.network.inputs import Numbers, Preprocessing
from mantlet.output import check_file
from mantlet.progress import log
from mantlet.training.assembly import (
    new_network,
    sized_for,
    with_head,
    without_rounding,
    without_standardiser,
)
from mantlet.training.defaults import completed, head_of
from mantlet.training.heads import HEADS
from mantlet.training.holdout import hold_out
from mantlet.training.inputs import positive_eps, read_trainee
from mantlet.training.layers import deployable
from mantlet.training.loop import Checkpoint, Trainer
from mantlet.training.own_module import OwnModule, is_own_module
from mantlet.training.recipe import LAYER_SETTINGS, Recipe, option, read_recipe
from mantlet.training.trained import Trained


@dataclass(frozen=True)
class Training(Trained):
    defence: str
    eps: float | None
    seed: int
    recipe: Mapping[str, Any]
    """Every setting, mantlet's own choices included."""
    parameters: int
    samples: int
    """Learnt from. The validation samples come on top."""
    epochs: float
    seconds: float
    given: Checkpoint | None
    """The model that training started from, if there was one."""
    validation: Checkpoint
    """The checkpoint that was kept."""
    checkpoints: tuple[Checkpoint, ...]


@workers.together()
def train(
    data: Any = None,
    eps: float | str | None = None,
    out: str | Path | None = None,
    *,
    recipe: str | Path | None = None,
    **settings: Any,
) -> Training:
    """Trains a new network, or a copy of `from_model`, and writes it to `out` if that is given.

    `settings` are the fields of `Recipe`, and `from_model`, `device`, `bounds`, `scale`, `mean`
    and `std`. Arguments win over the TOML file `recipe`. Test data is never used.
    Under torchrun the workers share each batch, and the first writes `out`.
    """
    return _train(**arguments(recipe, data=data, eps=eps, out=out, **settings))


def arguments(recipe: str | Path | None, **given: Any) -> dict[str, Any]:
    given = {name: value for name, value in given.items() if value is not None}
    stored = {} if recipe is None else read_recipe(recipe)
    if given.keys() & {"epochs", "minutes"}:
        stored |= {"epochs": None, "minutes": None}
    return stored | given


def _train(
    data: Any = None,
    eps: float | str | None = None,
    out: str | Path | None = None,
    from_model: Any = None,
    device: str | None = None,
    bounds: Bounds = None,
    scale: float = 1.0,
    mean: Numbers = 0.0,
    std: Numbers = 1.0,
    **settings: Any,
) -> Training:
    recipe = Recipe.of(settings)
    needs_eps = recipe.method.is_robust or recipe.cafe
    if data is None:
        raise InputError("give --data, or a recipe that names it")
    if needs_eps and eps is None:
        raise InputError("robust training needs --eps; for plain training give --defence none")
    if from_model is not None and device is not None:
        raise InputError("--device sizes a new network, and --from keeps the model's: drop one")
    out = check_file(out) if out is not None and workers.current().is_first else None
    dataset = load_data(data, bounds=bounds, scale=scale, mean=mean, std=std)
    radius = (positive_eps if needs_eps else parse_eps)(0 if eps is None else eps, dataset.domain)
    job = Job.of(from_model, dataset, radius, recipe, device, scale=scale, mean=mean, std=std)
    result = job.run(out)
    if out is not None:
        save(result.network, out)
        job.forget(out)
    return result


@dataclass(frozen=True)
class Job:
    """A run whose every choice is made and checked."""

    start: Network
    """As it is trained: with batch normalisation, and without a decoder."""
    given: Network | None
    dataset: Dataset
    eps: float
    recipe: Recipe
    is_untrained: bool = False
    """Whether `given` has only its first, random weights."""
    own: OwnModule | None = None
    """Learns in place of `start`, where a user's module can."""

    @classmethod
    def of(
        cls,
        model: Any,
        dataset: Dataset,
        eps: float,
        recipe: Recipe,
        device: str | None = None,
        firmware: Mapping[str, Any] | None = None,
        **preprocessing: Any,
    ) -> "Job":
        """A new network is sized for `device`, if one is named, under `compile`'s `firmware`."""
        given, is_untrained, own = None, False, None
        if model is not None:
            for name in recipe.given().keys() & set(LAYER_SETTINGS):
                raise InputError(f"--from keeps the model's layers: drop {option(name)}")
            given, dataset, is_untrained = read_trainee(model, dataset, **preprocessing)
            given = given if is_own_module(model) else without_rounding(given, dataset)
        elif preprocessing and not Preprocessing.of(**preprocessing).changes_nothing:
            raise InputError("--scale, --mean and --std describe your model, and none was given")
        if len(np.unique(dataset.train.y)) < 2:
            raise InputError("the training data has one class only, so there is nothing to learn")
        if device and not given:
            recipe, start = sized_for(device, dataset, eps, recipe, firmware or {})
        else:
            recipe = completed(recipe, dataset, eps, given)
            start = with_head(given, recipe) if given else new_network(dataset, eps, recipe)
        if not any(node.op.learned for node in start.nodes):
            raise InputError("the model has no weights to train")
        if recipe.augment and not dataset.domain.is_image:
            raise InputError("--augment is for images")
        if recipe.beta and recipe.head != "ecoc-vib":
            raise InputError("--beta weighs the bottleneck of --head ecoc-vib")
        if recipe.tradeoff is not None and not recipe.method.weight:
            raise InputError("--tradeoff weighs a loss's second term, and this defence has none")
        if given and is_own_module(model):
            if recipe.method.needs_graph or recipe.cafe or recipe.head != "softmax":
                log.info("The module learns as a graph: without dropout or batch statistics.")
            else:
                own = OwnModule.of(model, given, dataset, **preprocessing)
        return cls(start, given, dataset, eps, recipe, is_untrained, own)

    @property
    def untrained(self) -> Network:
        """The layers that will be exported."""
        return HEADS[str(self.recipe.head)](self.classes).decoding(deployable(self.start))

    def run(self, out: Path | None = None) -> Training:
        """Keeps a state to resume from beside `out`, until `forget` is called."""
        started, recipe, dataset = time.monotonic(), self.recipe, self.dataset
        if (team := workers.current()).size > 1:
            team.require_same(**self._shared())
        origin = team.first(lambda: self._origin)
        fitting, validation = splits = hold_out(dataset.train)
        log.info("Training on %s samples, with %s held out.", *(f"{len(s):,}" for s in splits))
        threat, state = Threat(self.eps, "linf", dataset.domain), out and self._state_file(out)
        start = self.own.network if self.own else self.start
        points = Trainer(start, self.classes, splits, threat, recipe, origin, state).run()
        commonest = np.bincount(validation.y).max() / len(validation)
        # With CAFE the earlier checkpoints compete too: it is kept only if it helps.
        best = _best(points, recipe.method.is_robust or recipe.cafe, commonest)
        state_dict = None
        if self.own:
            state_dict = self.own.state_dict(best.network)
            kept = [point is best for point in points].index(True)
            points = tuple(replace(p, network=self.own.imported(p.network)) for p in points)
            best = points[kept]
        # Features keep their scaling: their units differ too much to share a learning rate later.
        folds = not self.given and dataset.domain.is_image
        trained = without_standardiser(best.network) if folds else best.network
        settings = recipe.described()
        provenance = {"command": "train", **settings, "eps": self.eps}
        provenance["epochs"] = round(best.epochs, 3)
        if self.given:
            provenance["from"] = self.given.provenance
        return Training(
            defence=settings["defence"],
            eps=self.eps or None,
            seed=recipe.seed,
            recipe=settings,
            parameters=trained.parameters,
            samples=len(fitting),
            epochs=points[-1].epochs,
            seconds=team.first(lambda: time.monotonic() - started),
            given=None if origin == "fresh" else points[0],
            validation=best,
            checkpoints=points,
            network=replace(trained, provenance=provenance),
            state_dict=state_dict,
        )

    def forget(self, out: Path) -> None:
        """For when the result is safely stored."""
        self._state_file(out).unlink(missing_ok=True)

    @property
    def classes(self) -> int:
        return self.given.classes if self.given else self.dataset.classes

    @property
    def _origin(self) -> str:
        if not self.given or self.is_untrained:
            return "fresh"
        made = self.given.provenance
        is_alike = (made.get("defence"), made.get("eps")) == (self.recipe.defence, self.eps)
        return "robust" if is_alike and head_of(self.given) == self.recipe.head else "given"

    def _shared(self) -> dict[str, object]:
        """What workers must agree on. The weights to start from are the first worker's."""
        train, layers = self.dataset.train, [node.op for node in self.start.nodes]
        fixed = [array for op in layers if not op.learned for array in op.arrays().values()]
        return {
            "data": digest_of((), [train.x, train.y, self.dataset.domain.eps_unit]),
            "options": (self.recipe.described(), self.eps),
            "models": digest_of([(op.describe(), op.parameters) for op in layers], fixed),
        }

    def _state_file(self, out: Path) -> Path:
        return state_path(out, self._digest_of_values)

    @property
    def digest(self) -> str:
        """Of all that decides the result."""
        layers = [(node.op.describe(), node.inputs) for node in self.start.nodes]
        return digest_of((self._digest_of_values, self._origin, layers), ())

    @cached_property
    def _digest_of_values(self) -> str:
        """Stored checkpoints are found by it, so it must stay the same in every release."""
        train, domain = self.dataset.train, self.dataset.domain
        weights = [array for node in self.start.nodes for array in node.op.arrays().values()]
        arrays: list[Any] = [*weights, train.x, train.y, domain.low, domain.high, domain.eps_unit]
        settings: tuple[Any, ...] = self.recipe.described(), self.eps
        if callable(self.recipe.defence):
            settings += (fingerprint(self.recipe.defence),)
        if self.own:
            settings += (self._origin, self.own.digest)
        return digest_of(settings, arrays)


def _best(checkpoints: Sequence[Checkpoint], is_robust: bool, commonest: float) -> Checkpoint:
    """A constant answer withstands every attack, so such a model is taken only if all are so."""
    useful = [point for point in checkpoints if point.clean_accuracy > commonest + 0.02]
    if not useful:
        log.warning(
            "The model does no better than always naming the commonest class. "
            "Train for longer, or with a smaller --eps."
        )
    best = max(
        reversed(useful or checkpoints),  # so that the later wins a tie
        key=lambda point: (is_robust and point.robust_accuracy, point.clean_accuracy),
    )
    if not best.epochs:
        log.warning("Training did not improve on the given model, so its weights are kept.")
    return best
