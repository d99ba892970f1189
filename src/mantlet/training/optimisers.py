"""How weights follow their gradients. Each optimiser comes with its own course of rates."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mantlet.evaluation.kernels import has_fast_bfloat16

_WARM_UP = 0.05
_GAIN_RATE = 0.05
_SMALLEST_ORTHOGONALISED = 16  # rows or columns


def _soon_down(done: float) -> float:
    return min(0.05 + done / _WARM_UP, (1 - done) / (1 - _WARM_UP))


def _triangle(done: float) -> float:
    return max(1 - abs(2 * done - 1), 0.01)


class Muon(torch.optim.Optimizer):
    """Steps along the momentum with its singular values evened out (Jordan et al., 2024).

    PyTorch's own takes no convolutions, and uses bfloat16 even where that is emulated.
    """

    def __init__(self, groups: Iterable[Any]) -> None:
        super().__init__(groups, {"lr": 0.0})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            (weight,) = group["params"]
            gradient = weight.grad.flatten(1)
            momentum = self.state[weight].setdefault("momentum", torch.zeros_like(gradient))
            ahead = gradient.lerp(momentum.lerp_(gradient, 0.1), 0.9)
            # At this size a step is as long as Adam's usually is.
            length = group["lr"] * 0.2 * max(gradient.shape) ** 0.5
            weight.mul_(1 - group["lr"] * group["weight_decay"])
            weight.sub_(orthogonalised(ahead).view(weight.shape), alpha=length)


def orthogonalised(matrix: Tensor) -> Tensor:
    """The same singular vectors, with values near one, by a Newton-Schulz iteration."""
    is_tall = matrix.shape[0] > matrix.shape[1]
    x = (matrix.T if is_tall else matrix) / matrix.norm().clamp(min=1e-20)
    x = x.bfloat16() if has_fast_bfloat16(x.device) else x
    for _ in range(4):
        gram = x @ x.T
        x = x.addmm(gram.addmm(gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return (x.T if is_tall else x).float().contiguous()


def _relative_groups(tensors: list[Tensor], rate: float, decay: float) -> Iterator[dict[str, Any]]:
    """A tensor's rate is a share of its size at the start, so the input's units do not matter."""
    for tensor in tensors:
        is_matrix = tensor.ndim > 1
        size = tensor.detach().square().mean().sqrt().item()
        size = max(size, 1e-8) if is_matrix else max(size / 10, 0.05)
        peak = rate * size if tensor.ndim else _GAIN_RATE
        yield {"params": tensor, "peak": peak, "weight_decay": is_matrix * decay / size}


def _adamw(tensors: list[Tensor], rate: float, decay: float) -> list[torch.optim.Optimizer]:
    return [
        torch.optim.AdamW(_relative_groups(tensors, rate, decay), betas=(0.9, 0.99), fused=True)
    ]


def _muon(tensors: list[Tensor], rate: float, decay: float) -> list[torch.optim.Optimizer]:
    def is_large(tensor: Tensor) -> bool:
        return tensor.ndim > 1 and min(len(tensor), tensor[0].numel()) >= _SMALLEST_ORTHOGONALISED

    large, rest = ([t for t in tensors if is_large(t) == wanted] for wanted in (True, False))
    muon = [Muon(_relative_groups(large, rate, decay))] if large else []
    return muon + (_adamw(rest, rate / 2, decay * 2) if rest else [])


def _adam(tensors: list[Tensor], rate: float, decay: float) -> list[torch.optim.Optimizer]:
    return [torch.optim.AdamW([{"params": tensors, "peak": rate}], weight_decay=decay, fused=True)]


def _sgd(tensors: list[Tensor], rate: float, decay: float) -> list[torch.optim.Optimizer]:
    return [torch.optim.SGD([{"params": tensors, "peak": rate}], momentum=0.9, weight_decay=decay)]


class Method(NamedTuple):
    make: Callable[[list[Tensor], float, float], list[torch.optim.Optimizer]]
    course: Callable[[float], float]
    """From the share of the run that is done, the share of the peak rate."""
    rate: float
    decay: float | None
    """None follows the size of the data."""
    tuning: float
    """The share of the rate for a given model."""
    finishing: float
    """And for one that is robust already."""


OPTIMISERS: dict[str, Method] = {
    "muon": Method(_muon, _soon_down, 0.16, None, 0.19, 0.1),
    "adamw": Method(_adamw, _soon_down, 0.08, None, 0.375, 0.1),
    "adam": Method(_adam, lambda _: 1.0, 1e-3, 0.0, 0.1, 0.1),
    "sgd": Method(_sgd, _triangle, 0.1, 2e-4, 0.1, 0.01),
}


class Optimiser:
    def __init__(
        self, method: Method, tensors: Iterable[Tensor], rate: float, decay: float
    ) -> None:
        self._tensors = [tensor for tensor in tensors if tensor.requires_grad]
        self._parts, self._course = method.make(self._tensors, rate, decay), method.course

    def slopes(self, loss: Tensor) -> list[Tensor]:
        slopes = torch.autograd.grad(loss, self._tensors, materialize_grads=True)
        return list(map(_laid_like, self._tensors, slopes))

    def step(self, slopes: list[Tensor], done: float) -> None:
        for tensor, slope in zip(self._tensors, slopes, strict=True):
            tensor.grad = slope
        for part in self._parts:
            for group in part.param_groups:
                group["lr"] = group["peak"] * self._course(done)
            part.step()

    def state(self) -> list[dict[str, Tensor]]:
        return [state for _, state in self._states()]

    def restore(self, saved: list[dict[str, Tensor]]) -> None:
        for (tensor, state), values in zip(self._states(), saved, strict=True):
            for name, value in values.items():
                fits = value.shape == tensor.shape
                state[name] = _laid_like(tensor, value) if fits else value.to(tensor.device)

    def _states(self) -> Iterator[tuple[Tensor, dict[str, Tensor]]]:
        for part in self._parts:
            for group in part.param_groups:
                yield from ((tensor, part.state[tensor]) for tensor in group["params"])


def _laid_like(tensor: Tensor, values: Tensor) -> Tensor:
    """Fused optimisers take it for granted that a weight, its slope and its state lie alike."""
    is_alike = (values.stride(), values.device) == (tensor.stride(), tensor.device)
    return values if is_alike else torch.empty_like(tensor).copy_(values)
