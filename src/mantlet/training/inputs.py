"""Arguments that `train`, `guard` and `harden` read in the same way."""

from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np
import torch

from mantlet.attacks.loop import untouched
from mantlet.data import Dataset, Domain, parse_eps
from mantlet.errors import InputError
from mantlet.network import Network, Runner, check_preprocessing, read_with_data
from mantlet.network.inputs import Numbers
from mantlet.progress import log
from mantlet.training.holdout import hold_out
from mantlet.training.own_module import has_met_data, is_own_module

Entry = TypeVar("Entry")

_SAMPLES_TRIED = 200
_LUCK = 0.15  # how far random weights may beat naming the commonest class


def positive_eps(eps: float | str, domain: Domain) -> float:
    value = parse_eps(eps, domain)
    if not value:
        raise InputError("--eps must be above zero: at zero there is no attack to defend against")
    return value


def read_model(
    model: Any, dataset: Dataset, *, scale: float, mean: Numbers, std: Numbers
) -> tuple[Network, Dataset]:
    """Warns, before any work, of a model that seems to need other preprocessing."""
    network, dataset = read_with_data(model, dataset, scale=scale, mean=mean, std=std)
    check_preprocessing(network, dataset, scale=scale, mean=mean, std=std, split=dataset.train)
    return network, dataset


def read_trainee(
    model: Any, dataset: Dataset, **preprocessing: Any
) -> tuple[Network, Dataset, bool]:
    """As `read_model`, and whether it is a module that has yet to learn anything."""
    if not is_own_module(model):
        return *read_model(model, dataset, **preprocessing), False
    with untouched(model, 0, torch.device("cpu")):  # training mode is no slip here
        network, dataset = read_with_data(model, dataset, **preprocessing)
    met_data = has_met_data(model)
    is_untrained = met_data is False
    if not is_untrained:
        tried = hold_out(dataset.train, _SAMPLES_TRIED)[0]
        accuracy = np.mean(Runner(network)(tried.x).argmax(1) == tried.y)
        may_be = not met_data and accuracy <= np.bincount(tried.y).max() / len(tried) + _LUCK
        options = {"split": dataset.train, "may_be_untrained": may_be, **preprocessing}
        is_untrained = not check_preprocessing(network, dataset, **options) and bool(may_be)
    if is_untrained:
        log.info("The module is untrained, so it learns as a new network does.")
    return network, dataset, is_untrained


def chosen(option: str, name: str, entries: Mapping[str, Entry]) -> Entry:
    if name not in entries:
        raise InputError(f"{option} must be one of {', '.join(entries)}, and is {name!r}")
    return entries[name]
