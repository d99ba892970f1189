"""The model under evaluation, in whatever form the caller has it."""

import os
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from mantlet.attacks.loop import Averaged, probe
from mantlet.attacks.losses import margin
from mantlet.attacks.threat import Ball, Region
from mantlet.data import Dataset
from mantlet.errors import CheckError, InputError
from mantlet.evaluation.ledger import Judge
from mantlet.network import (
    Guarded,
    Network,
    Runner,
    as_module,
    import_file,
    match_classes,
    read_guarded,
    read_network,
    to_module,
)
from mantlet.network.inputs import Preprocessing
from mantlet.network.torch_module import NetworkModule
from mantlet.progress import log

DRAWS_A_STEP, VOTES = 8, 15
_VALUES_A_BATCH = 1 << 18


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@dataclass(frozen=True)
class Subject:
    dataset: Dataset
    """With its classes numbered as the model's."""
    module: nn.Module
    """At full precision, with nothing rewritten."""
    network: Network | None
    """None for a module that has no graph."""
    judges: tuple[Judge, ...]
    classes: int
    is_random: bool = False
    guarded: Guarded | None = None
    integer: Any = None
    """The `IntegerModel` among the judges, if there is one."""

    @property
    def is_float_alone(self) -> bool:
        return [judge.name for judge in self.judges] == ["float"]

    def reachable(self, region: Region) -> Region:
        """A box whose corners the only judge can take, so that rounding wastes no attack."""
        if isinstance(region, Ball) or len(self.judges) > 1:
            return region
        clean, round_in = region.centre.cpu().numpy(), self.judges[0].representable
        low, high = (
            torch.from_numpy(round_in(clean, end.cpu().numpy())).to(end.device)
            for end in (region.low, region.high)
        )
        return replace(region, low=low, high=high)


def open_subject(model: Any, compiled: Any, dataset: Dataset, **preprocessing: Any) -> Subject:
    if integer := _integer_model(model):
        if compiled is not None:
            raise InputError("the model is compiled already, so give no other compiled model")
        if not Preprocessing.of(**preprocessing).changes_nothing:
            raise InputError("a compiled model holds its own scale, mean and std: leave them out")
        subject = _of_network(read_network(integer.network, dataset), dataset, ())
        model = integer.guarded
    elif isinstance(model, str | os.PathLike):
        imported = import_file(Path(model), dataset, **preprocessing)
        subject = _of_network(imported.network, dataset, _float_judge(imported.original))
    elif isinstance(model, nn.Module) and not isinstance(model, NetworkModule):
        subject = _of_module(model, dataset, preprocessing)
    else:
        classifier = model.classifier if isinstance(model, Guarded) else model
        network = read_network(classifier, dataset, **preprocessing)
        subject = _of_network(network, dataset, _float_judge(Runner(network)))
    subject = _with_detector(subject, model, preprocessing)
    if compiled is not None and not (integer := _integer_model(compiled)):
        raise InputError(f"{compiled} is not a folder that compile wrote")
    if not integer:
        return subject
    flags = integer.flags if integer.guarded else None
    judge = Judge("integer", integer.predict, partial(round_towards, integer.coding), flags)
    guarded = subject.guarded or integer.guarded
    return replace(subject, judges=(judge, *subject.judges), guarded=guarded, integer=integer)


def _with_detector(subject: Subject, model: Any, preprocessing: dict[str, Any]) -> Subject:
    try:
        guarded = read_guarded(model, subject.dataset, **preprocessing)
    except InputError as error:
        log.warning("The model is evaluated without its flag: %s", error)
        return subject
    if guarded is None:
        return subject
    judges = tuple(replace(judge, flags=guarded.flags) for judge in subject.judges)
    return replace(subject, judges=judges, guarded=guarded)


def round_towards(coding: Any, clean: NDArray, points: NDArray) -> NDArray:
    """The furthest coded value between each clean value and its point; else the clean value."""
    move = points - clean
    slack = 2 * np.spacing(np.maximum(np.abs(points), np.abs(clean)))  # 8/255 is not exact
    nearest, rounded = coding.encode(points), clean
    for codes in (nearest - np.sign(move).astype(nearest.dtype), nearest):
        coded = coding.decode(codes.clip(0, coding.levels - 1))
        fits = (np.abs(coded - clean) <= np.abs(move) + slack) & ((coded - clean) * move > 0)
        rounded = np.where(fits, coded, rounded)
    return rounded.astype(np.float32)


def _integer_model(model: Any) -> Any:
    if isinstance(model, str | os.PathLike) and Path(model).is_dir():
        from mantlet.masking import open_compiled

        return open_compiled(Path(model)).model
    return model if hasattr(model, "coding") and not isinstance(model, nn.Module) else None


def _of_network(network: Network, dataset: Dataset, judges: tuple[Judge, ...]) -> Subject:
    module, dataset = to_module(network).to(best_device()), match_classes(network, dataset)
    return Subject(dataset, module, network, judges, network.classes)


def _of_module(model: nn.Module, dataset: Dataset, preprocessing: dict[str, Any]) -> Subject:
    """The module itself judges, even where its graph is what gets attacked and bounded."""
    module: Any = as_module(model, dataset, allow_random=True, **preprocessing).to(best_device())

    @torch.no_grad()
    def scores(x: NDArray) -> NDArray:
        parts = torch.tensor(x).split(max(1, _VALUES_A_BATCH // x[0].size))
        return torch.cat([module(part.to(best_device())).cpu() for part in parts]).numpy()

    def votes(x: NDArray) -> NDArray:
        return np.sum([np.eye(module.classes)[_labels(scores, x)] for _ in range(VOTES)], axis=0)

    matched = match_classes(module, dataset)
    if module.is_random:
        averaged = Averaged(_differentiable(module), DRAWS_A_STEP)
        return Subject(matched, averaged, None, _float_judge(votes), module.classes, is_random=True)
    try:
        network = read_network(model, dataset, **preprocessing)
    except (InputError, CheckError) as error:
        log.info("The module is attacked as it is, and gets no certificate: %s", error)
        return Subject(matched, _differentiable(module), None, _float_judge(scores), module.classes)
    return _of_network(network, dataset, _float_judge(scores))


def _differentiable(module: Any) -> nn.Module:
    """A module that cannot be asked for a gradient gives none, and Square takes over."""
    x = module.probes.to(best_device())
    try:
        probe(module, x, x.new_zeros(len(x), dtype=torch.long), margin)
    except RuntimeError:
        module.register_forward_pre_hook(lambda _, inputs: inputs[0].detach())
    return module


def _float_judge(run: Any) -> tuple[Judge]:
    return (Judge("float", partial(_labels, run)),)


def _labels(run: Any, x: NDArray) -> NDArray:
    scores = run(x)
    if np.isnan(scores).any():
        raise InputError("the model's scores are NaN for some inputs within the bounds")
    return scores.argmax(1)
