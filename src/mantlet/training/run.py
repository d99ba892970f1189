"""`train`: from data, and perhaps a model, to a robust network."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from mantlet.attacks import Threat
from mantlet.data import Bounds, Dataset, load_data, parse_eps
from mantlet.errors import InputError
from mantlet.network import Network, save
from mantlet.network.inputs import Numbers, Preprocessing
from mantlet.output import check_file
from mantlet.progress import log
from mantlet.results import NOT_IN_JSON
from mantlet.training.architectures import ACTIVATIONS, ARCHITECTURES, Design, without_standardiser
from mantlet.training.defences import DEFENCES
from mantlet.training.holdout import hold_out
from mantlet.training.inputs import chosen, positive_eps, read_model
from mantlet.training.loop import Checkpoint, Trainer
from mantlet.training.schedule import Budget, Schedule


@dataclass(frozen=True)
class Training:
    defence: str
    eps: float | None
    seed: int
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
    network: Network = field(repr=False, metadata=NOT_IN_JSON)


def train(
    data: Any,
    eps: float | str | None = None,
    out: str | Path | None = None,
    *,
    from_model: Any = None,
    arch: str | None = None,
    widths: Sequence[int] | None = None,
    activation: str | None = None,
    defence: str = "adv",
    epochs: float | None = None,
    minutes: float | None = None,
    bounds: Bounds = None,
    scale: float = 1.0,
    mean: Numbers = 0.0,
    std: Numbers = 1.0,
    seed: int = 0,
) -> Training:
    """Trains a new network, or a copy of `from_model`, and writes it to `out` if that is given.

    Weights are chosen on a held-out part of the training data. Test data is never used.
    """
    budget = Budget(epochs, minutes)
    if chosen("--defence", defence, DEFENCES).is_robust and eps is None:
        raise InputError(f"--defence {defence} needs --eps; for plain training give --defence none")
    if from_model is not None and (arch, widths, activation) != (None, None, None):
        raise InputError("--from keeps the model's layers: drop --arch, --widths and --activation")
    if out is not None:
        check_file(out)
    dataset = load_data(data, bounds=bounds)
    read_eps = positive_eps if DEFENCES[defence].is_robust else parse_eps
    radius = read_eps(0 if eps is None else eps, dataset.domain)
    if from_model is None:
        refuse_preprocessing(scale, mean, std)
        network = new_network(
            dataset, arch or "mlp", Design(widths, activation or "relu", seed=seed)
        )
    else:
        network, dataset = read_model(from_model, dataset, scale=scale, mean=mean, std=std)
    result = fit(network, dataset, radius, defence, budget, is_fresh=from_model is None, seed=seed)
    if out is not None:
        save(result.network, out)
    return result


def refuse_preprocessing(scale: float, mean: Numbers, std: Numbers) -> None:
    if not Preprocessing.of(scale, mean, std).changes_nothing:
        raise InputError("--scale, --mean and --std describe a model of yours, and none was given")


def new_network(dataset: Dataset, arch: str, design: Design) -> Network:
    chosen("--activation", design.activation, ACTIVATIONS)
    return chosen("--arch", arch, ARCHITECTURES)(dataset, design)


def fit(
    network: Network,
    dataset: Dataset,
    eps: float,
    defence: str,
    budget: Budget,
    *,
    is_fresh: bool,
    seed: int,
) -> Training:
    """`train`, for arguments that are already read."""
    started, method = time.monotonic(), DEFENCES[defence]
    if len(np.unique(dataset.train.y)) < 2:
        raise InputError("the training data has one class only, so there is nothing to learn")
    if not any(node.op.learned for node in network.nodes):
        raise InputError("the model has no weights to train")
    fitting, validation = hold_out(dataset.train)
    log.info(
        "Training on %s samples, with %s held out.", f"{len(fitting):,}", f"{len(validation):,}"
    )
    threat, schedule = Threat(eps, "linf", dataset.domain), Schedule(budget, network, len(fitting))
    trainer = Trainer(network, fitting, validation, threat, method, schedule, is_fresh, seed)
    checkpoints = tuple(trainer.checkpoints())
    best = _best(checkpoints, method.is_robust, np.bincount(validation.y).max() / len(validation))
    # Features keep their scaling: their units differ too much to share a learning rate later.
    folds = is_fresh and dataset.domain.is_image
    trained = without_standardiser(best.network) if folds else best.network
    recipe = {"command": "train", "defence": defence, "eps": eps, "epochs": round(best.epochs, 3)}
    origin = {} if is_fresh else {"from": network.provenance}
    return Training(
        defence=defence,
        eps=eps or None,
        seed=seed,
        parameters=trained.parameters,
        samples=len(fitting),
        epochs=checkpoints[-1].epochs,
        seconds=time.monotonic() - started,
        given=None if is_fresh else checkpoints[0],
        validation=best,
        checkpoints=checkpoints,
        network=replace(trained, provenance={**recipe, "seed": seed, **origin}),
    )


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
