"""Arguments that `train`, `guard` and `harden` read in the same way."""

from collections.abc import Mapping
from typing import Any, TypeVar

from mantlet.data import Dataset, Domain, parse_eps
from mantlet.errors import InputError
from mantlet.network import Network, check_preprocessing, read_with_data
from mantlet.network.inputs import Numbers

Entry = TypeVar("Entry")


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


def chosen(option: str, name: str, entries: Mapping[str, Entry]) -> Entry:
    if name not in entries:
        raise InputError(f"{option} must be one of {', '.join(entries)}, and is {name!r}")
    return entries[name]
