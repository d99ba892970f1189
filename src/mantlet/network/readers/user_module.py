"""A user's own nn.Module, made to give raw scores from a Dataset's samples."""

import copy
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from mantlet.data.dataset import Domain
from mantlet.errors import InputError, blaming, one_line
from mantlet.network.inputs import Layout, Preprocessing
from mantlet.network.ops import show_shape
from mantlet.network.readers.source import TRAINING_MODE
from mantlet.network.readers.value import squeezed
from mantlet.network.self_check import probes
from mantlet.network.torch_module import Layer
from mantlet.progress import log

_SQUASHING = {"softmax", "log_softmax", "sigmoid", "log_sigmoid", "tanh", "log", "exp", "softplus"}
_VIEWS = {"view", "reshape", "flatten", "squeeze", "unsqueeze", "contiguous", "float", "to"}


class _Unsquasher(TorchFunctionMode):
    """Watches a forward pass, to find what its result was before the final squashing."""

    def __init__(self) -> None:
        super().__init__()
        self._steps: dict[int, tuple[Tensor, Tensor, bool]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        if (name in _SQUASHING or name in _VIEWS) and args and result is not args[0]:
            self._steps[id(result)] = (result, args[0], name in _SQUASHING)
        return result

    def before(self, output: Tensor) -> Tensor:
        scores = output
        while id(output) in self._steps:
            _, output, squashes = self._steps[id(output)]
            scores = output if squashes else scores
        return scores


def _scores_in(output: Any) -> Tensor:
    if isinstance(output, Mapping) and output:
        output = output.get("logits", next(iter(output.values())))
    output = getattr(output, "logits", output)
    output = output[0] if isinstance(output, tuple | list) and output else output
    if not isinstance(output, Tensor) or not output.is_floating_point():
        found = output.dtype if isinstance(output, Tensor) else type(output).__name__
        raise InputError(f"it returns {found}, and must return scores, or an object with .logits")
    return output


class Scores(nn.Module):
    """The module's output as a tensor with a row a sample; with `unsquash`, before squashing."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module, self.unsquash, self.training = module, False, False

    def forward(self, x: Tensor) -> Tensor:
        weight = next((p for p in self.module.parameters() if p.is_floating_point()), x)
        given = x.to(weight.dtype)
        if self.unsquash:
            with _Unsquasher() as watcher:
                scores = watcher.before(_scores_in(self.module(given)))
        else:
            scores = _scores_in(self.module(given))
        rows = scores.reshape(x.shape[0], -1)
        if not torch.jit.is_tracing() and rows.shape[1] not in (1, *scores.shape[len(x) > 1 :]):
            raise InputError(
                f"its output has shape {show_shape(scores.shape)} for {len(x)} samples, "
                "but a classifier gives one score a class"
            )
        return rows.to(x.dtype)


class UserModule(nn.Module):
    """A frozen copy in evaluation mode: the user's own module is never touched."""

    def __init__(self, module: nn.Module, domain: Domain, preprocessing: Preprocessing) -> None:
        super().__init__()
        preprocess = preprocessing.affine(domain.low.shape)
        self.preprocess = None if preprocessing.changes_nothing else Layer(preprocess, False)
        self.scores = Scores(_frozen_copy(module))
        self.eval()
        x = self.probes = torch.from_numpy(probes(domain.low.shape, domain, preprocess))
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            self.layout = self._find_layout(x[:2])
            squashed = self._seeded(x)
            if not squashed.isfinite().all(1).any():
                raise InputError("the model gives NaN or infinite scores")
            self.is_random = not _same(squashed, self(x))
            self._notice_training_mode(module, x, squashed)
            self.scores.unsquash = True
            raw = self._seeded(x)
        top = squashed.gather(1, raw.argmax(1, True)), squashed.amax(1, True)
        lone = not squashed[:, 0].any() and raw.shape[1] == 2
        self.scores.unsquash = (lone or _same(*top) or self.is_random) and not _same(raw, squashed)
        self.classes = raw.shape[1]

    def forward(self, x: Tensor) -> Tensor:
        scores = self.scores(self.fed(x))
        return torch.cat([torch.zeros_like(scores), scores], 1) if scores.shape[1] == 1 else scores

    def train(self, mode: bool = True) -> "UserModule":
        for part in self.modules():  # not part.train(), which exported modules refuse
            part.training = mode
        return self

    def fed(self, x: Tensor) -> Tensor:
        """What the user's module is given."""
        x = x if self.preprocess is None else self.preprocess(x)
        x = x.permute(0, 2, 3, 1) if self.layout.channels_last else x
        return x.reshape(len(x), *self.layout.theirs).contiguous()  # the module may call .view()

    def _seeded(self, x: Tensor) -> Tensor:
        torch.default_generator.manual_seed(0)
        return self(x)

    def _find_layout(self, x: Tensor) -> Layout:
        shape = tuple(x.shape[1:])
        layouts = [Layout(shape, s) for s in (shape, squeezed(shape), (math.prod(shape),))]
        layouts.append(Layout(shape, (1, *squeezed(shape))))
        if len(shape) == 3:
            layouts.append(Layout(shape, (*shape[1:], shape[0]), channels_last=True))
        failures = []
        for self.layout in layouts:
            try:
                self(x)
            except Exception as error:  # whatever the user's code raises
                failures.append(error)
            else:
                return self.layout
        raise InputError(
            f"the model does not run on the data's samples, of shape {show_shape(shape)}: "
            f"{one_line(failures[0], 400)}"
        ) from failures[0]

    def _notice_training_mode(self, module: nn.Module, x: Tensor, expected: Tensor) -> None:
        if any(part.training for part in module.modules()):
            state = {name: value.clone() for name, value in self.named_buffers()}
            for ours, theirs in zip(self.scores.module.modules(), module.modules(), strict=False):
                ours.training = theirs.training
            if not _same(expected, self._seeded(x)):
                log.warning(TRAINING_MODE)
            for name, value in self.eval().named_buffers():
                value.copy_(state[name])


def _same(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and torch.allclose(a, b, rtol=1e-5, atol=1e-7, equal_nan=True)


def _frozen_copy(module: nn.Module) -> nn.Module:
    # Computed attributes, as under weight_norm, cannot be copied while they hold a graph.
    held = (value for part in module.modules() for value in vars(part).values())
    memo = {id(v): v.detach() for v in held if isinstance(v, Tensor) and not v.is_leaf}
    if any(map(nn.parameter.is_lazy, module.parameters())):
        raise InputError("the model has lazy layers without weights: run it on one batch first")
    with blaming("the model cannot be copied"), torch.no_grad():
        duplicate = copy.deepcopy(module, memo).cpu()
    for parameter in duplicate.parameters():
        parameter.requires_grad_(False)
    return duplicate
