"""The model that a user brings to `harden` or `assess`, measured as it is."""

from dataclasses import dataclass
from typing import Any

import torch

from mantlet.attacks.loop import untouched
from mantlet.data import Dataset
from mantlet.evaluation import Evaluation, evaluate
from mantlet.network import Network, check_preprocessing, read_with_data

_SWEPT_SAMPLES = 100, 250


@dataclass(frozen=True)
class Given:
    model: Any
    preprocessing: dict[str, Any]
    network: Network
    dataset: Dataset
    """With its classes numbered as the model's."""

    @classmethod
    def of(cls, model: Any, dataset: Dataset, preprocessing: dict[str, Any]) -> "Given":
        """Refuses preprocessing that is plainly wrong, since every figure would be."""
        with _in_eval_mode(model):
            network, dataset = read_with_data(model, dataset, **preprocessing)
        options = {"split": dataset.train, "may_be_untrained": True, **preprocessing}
        check_preprocessing(network, dataset, strict=True, **options)
        return cls(model, preprocessing, network, dataset)

    def evaluated(self, eps: float, seed: int) -> Evaluation:
        """Under its own runtime."""
        with _in_eval_mode(self.model):
            return evaluate(self.model, self.dataset, eps, seed=seed, **self.preprocessing)


def _in_eval_mode(model: Any) -> Any:
    return untouched(model if isinstance(model, torch.nn.Module) else None, 0, torch.device("cpu"))


def swept_samples(dataset: Dataset) -> int:
    """A sweep over eps costs four times as much a sample."""
    return min(max(len(dataset.test) // 4, _SWEPT_SAMPLES[0]), _SWEPT_SAMPLES[1])
