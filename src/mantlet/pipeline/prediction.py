"""`predict`: the labels that a model, or the integer model of a compiled folder, gives."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mantlet.data import Bounds, Dataset, load_data, parse_bounds
from mantlet.errors import InputError
from mantlet.network import (
    INPUT,
    Network,
    Runner,
    as_module,
    check_preprocessing,
    import_file,
    match_classes,
    read_network,
)
from mantlet.network.inputs import Numbers, Preprocessing
from mantlet.network.runner import as_batch, open_session
from mantlet.progress import Progress

_VALUES_A_BATCH = 1 << 19
_ANY_NUMBER = -1e38, 1e38

Run = Callable[[NDArray], NDArray]


@dataclass(frozen=True)
class Prediction:
    samples: int
    accuracy: float
    labels: NDArray[np.int64]
    class_names: tuple[str, ...] | None
    index: NDArray[np.int64]
    """Where each sample lies in the data's source."""
    flags: NDArray[np.bool_] | None
    """A guarded model's; None for any other."""


def predict(
    model: Any,
    data: Any,
    *,
    bounds: Bounds = None,
    limit: int | None = None,
    scale: float = 1.0,
    mean: Numbers = 0.0,
    std: Numbers = 1.0,
) -> Prediction:
    """Runs a model file, a compiled folder, a `Network` or an `nn.Module` on the test data."""
    preprocessing: dict[str, Any] = {"scale": scale, "mean": mean, "std": std}
    dataset = _test_data(data, bounds, limit, preprocessing)
    opened, scores, flags = _open(model, dataset, preprocessing)
    dataset = match_classes(opened, dataset)
    test = dataset.test
    labels = _in_batches(lambda x: scores(x).argmax(1), test.x)
    accuracy = float(np.mean(labels == test.y))
    check_preprocessing(opened, dataset, accuracy, **preprocessing)
    flagged = _in_batches(flags, test.x) if flags else None
    return Prediction(len(test), accuracy, labels, dataset.class_names, test.source_rows, flagged)


def _test_data(data: Any, bounds: Bounds, limit: int | None, given: dict[str, Any]) -> Dataset:
    """Predicting needs no ranges, so `--bounds data` here needs no training data either."""
    if parse_bounds(bounds) != "data" or isinstance(data, Dataset):
        return load_data(data, bounds=bounds, limit=limit, fitting=False, **given)
    dataset = load_data(data, bounds=_ANY_NUMBER, limit=limit, fitting=False)
    test = dataset.test
    domain = replace(dataset.domain, low=test.x.min(0), high=test.x.max(0))
    return replace(dataset, domain=domain, read_test=lambda: test)


def _open(model: Any, dataset: Dataset, given: dict[str, Any]) -> tuple[Any, Run, Run | None]:
    """A network or a module that stands for the model, and what gives its scores and flags."""
    is_untouched = Preprocessing.of(**given).changes_nothing
    if isinstance(model, Network):
        network = read_network(model, dataset, **given)
        return network, Runner(network), None
    if not isinstance(model, str | os.PathLike):
        import torch

        module = as_module(model, dataset, **given)
        return module, lambda x: module(torch.tensor(x)).detach().numpy(), None
    if Path(model).is_dir():
        from mantlet.masking import open_compiled

        if not is_untouched:
            raise InputError("a compiled model holds its own scale, mean and std: leave them out")
        integer = open_compiled(Path(model)).model
        flags = integer.flags if integer.program.flag else None
        return read_network(integer.network, dataset), integer.scores, flags
    imported = import_file(Path(model), dataset, **given)
    is_guarded = is_untouched and "guard" in imported.network.provenance
    return imported.network, imported.original, _flags(model) if is_guarded else None


def _flags(path: str | os.PathLike) -> Run | None:
    session = open_session(Path(path).read_bytes())
    if "flag" not in [output.name for output in session.get_outputs()]:
        return None
    shape = tuple(session.get_inputs()[0].shape[1:])
    return lambda x: session.run(["flag"], {INPUT: as_batch(x, shape)})[0]


def _in_batches(run: Run, x: NDArray) -> NDArray:
    size, progress = math.ceil(_VALUES_A_BATCH / x[0].size), Progress("Predicting", len(x))
    parts = []
    for start in range(0, len(x), size):
        parts.append(run(x[start : start + size]))
        progress.advance(size)
    return np.concatenate(parts)
