"""A user's nn.Module as one operator, so that it learns as it would in their own loop.

Import folds batch normalisation away and drops dropout, and its weights cannot be traced back.
"""

from dataclasses import dataclass, make_dataclass, replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from mantlet.attacks.loop import untouched
from mantlet.data import Dataset
from mantlet.fingerprint import fingerprint
from mantlet.network import Builder, Network, as_module, read_network
from mantlet.network.ops import Op, Shape
from mantlet.network.torch_module import NetworkModule

_CPU = torch.device("cpu")


def is_own_module(model: Any) -> bool:
    return isinstance(model, nn.Module) and not isinstance(model, NetworkModule)


class ModuleOp(Op):
    """Each module gets a subclass, with a field for each of its tensors of floats."""

    learned = True
    module: ClassVar[Any]
    """A wrapped copy. Its own tensors are never read: those of the fields stand in."""
    paths: ClassVar[dict[str, str]]
    """From each field to its tensor's name in `module`."""
    learning_parts: ClassVar[list[nn.Module]]
    """Those that the user left in training mode."""
    multiplications: ClassVar[int]
    takes_any_layout = True

    def output_shape(self, *shapes: Shape) -> Shape:
        return (self.module.classes,)

    def run(self, w: Any, x: Tensor) -> Tensor:
        tensors = {path: getattr(w, field) for field, path in self.paths.items()}
        if not self.takes_any_layout:
            tensors = {path: _channels_first(tensor) for path, tensor in tensors.items()}
        for part in self.learning_parts:
            part.training = w.training
        return torch.func.functional_call(self.module, tensors, _channels_first(x))


@dataclass(frozen=True)
class OwnModule:
    network: Network
    """To train: the module, with its preprocessing, as the only node."""
    dataset: Dataset
    preprocessing: dict[str, Any]
    digest: str
    """Of what its graph does not show: dropout, each part's mode, and what is frozen."""

    @classmethod
    def of(
        cls, model: nn.Module, imported: Network, dataset: Dataset, **preprocessing: Any
    ) -> "OwnModule":
        with untouched(model, 0, _CPU):
            wrapped: Any = as_module(model, dataset, **preprocessing)
        copy = wrapped.scores.module
        pairs = zip(copy.parameters(), model.parameters(), strict=True)
        learns = {ours for ours, theirs in pairs if theirs.requires_grad}
        named = (*wrapped.named_parameters(), *wrapped.named_buffers())
        tensors = {path: tensor for path, tensor in named if tensor.is_floating_point()}
        paths = {f"tensor{number}": path for number, path in enumerate(tensors)}
        parts = zip(copy.modules(), model.modules(), strict=True)
        described = {
            "module": wrapped,
            "paths": paths,
            "statistics": tuple(f for f, path in paths.items() if tensors[path] not in learns),
            "learning_parts": [ours for ours, theirs in parts if theirs.training],
            "multiplications": imported.multiplications,
            "takes_any_layout": _runs_channels_last(wrapped, tensors),
        }
        kind = make_dataclass(
            type(model).__name__, paths, bases=(ModuleOp,), namespace=described, eq=False
        )
        builder = Builder(imported.input_shape)
        builder.add(kind(*(tensor.float().numpy().copy() for tensor in tensors.values())))
        digest = fingerprint([model, described["statistics"]])
        return cls(builder.network(imported.class_names), dataset, preprocessing, digest)

    def imported(self, trained: Network) -> Network:
        """The graph of a trained `network`, as every other stage takes it."""
        network = read_network(self._filled(trained), self.dataset, **self.preprocessing)
        return replace(network, class_names=trained.class_names)

    def state_dict(self, trained: Network) -> dict[str, Tensor]:
        return {name: value.clone() for name, value in self._filled(trained).state_dict().items()}

    @torch.no_grad()
    def _filled(self, trained: Network) -> nn.Module:
        layer: Any = trained.nodes[0].op
        wrapped = layer.module.eval()
        tensors = dict((*wrapped.named_parameters(), *wrapped.named_buffers()))
        for field, path in layer.paths.items():
            tensors[path].copy_(torch.from_numpy(getattr(layer, field)))
        for gain in trained.nodes[1:]:
            _temper(wrapped, gain.op.arrays()["scale"])
        return wrapped.scores.module


def has_met_data(model: nn.Module) -> bool | None:
    """As its batch normalisation tells, or weights as PyTorch first draws them; else None."""
    counts = [b for name, b in model.named_buffers() if name.endswith("num_batches_tracked")]
    means = [b for name, b in model.named_buffers() if name.endswith("running_mean")]
    if means:
        return any(buffer.any() for buffer in counts + means)
    weights = [weight.detach() for weight in model.parameters() if weight.ndim > 1]
    reaches = [weight.abs().max() * weight[0].numel() ** 0.5 for weight in weights]
    return False if all(0.5 < reach <= 1 for reach in reaches) else None


def _channels_first(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format) if tensor.ndim == 4 else tensor


@torch.no_grad()
def _runs_channels_last(wrapped: Any, tensors: dict[str, Tensor]) -> bool:
    """Convolutions are much faster so, but a `.view()` of their output fails."""
    moved = {
        path: tensor.to(memory_format=torch.channels_last)
        for path, tensor in tensors.items()
        if tensor.ndim == 4
    }
    try:
        torch.func.functional_call(wrapped, moved, wrapped.probes)
    except RuntimeError:
        return False
    return True


def _temper(wrapped: Any, gain: np.ndarray) -> None:
    """Folds a factor on the scores into the last dense layer, if they come straight from it.

    The factor changes no label, so any other module does without it.
    """
    for last in [part for part in wrapped.modules() if isinstance(part, nn.Linear)][-1:]:
        wanted, before = wrapped(wrapped.probes) * float(gain), last.state_dict()
        before = {name: tensor.clone() for name, tensor in before.items()}
        for tensor in last.parameters():
            tensor.mul_(float(gain))
        if (wrapped(wrapped.probes) - wanted).abs().max() > 1e-4 * wanted.abs().max():
            last.load_state_dict(before)
