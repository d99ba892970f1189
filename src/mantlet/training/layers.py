"""Layers for new networks, among them some that exist only while a network learns."""

import math
from dataclasses import replace
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from mantlet.errors import InputError
from mantlet.evaluation.kernels import MirroredConv
from mantlet.network import Builder, Network, ops
from mantlet.network.ops import Box, Conv, Op, Shape
from mantlet.network.ops.base import centre_and_radius, op

ACTIVATIONS: dict[str, type[Op]] = {
    "relu": ops.Relu,
    "silu": ops.Silu,
    "elu": ops.Elu,
    "sigmoid": ops.Sigmoid,
    "tanh": ops.Tanh,
}
MOST_PARAMETERS = 100_000_000

_FEW_CHANNELS = 8
_VARIANCE_FLOOR = 1e-5
_FIRST_SPREAD = -2.0  # of a bottleneck, before its softplus: learning starts with little noise


@op
class LearningConv(Conv):
    """On few channels, takes its input's gradient as `MirroredConv` does: ten times as fast."""

    def apply(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        is_plain = self.groups == 1 and self.dilations == (1, 1)
        if not (x.requires_grad and is_plain and x.shape[1] <= _FEW_CHANNELS):
            return Conv.apply(self, x, weight, bias)
        return _InputGradient.apply(Conv.apply(self, x.detach(), weight, bias), x, weight, self)

    @cached_property
    def mirrored(self) -> MirroredConv:
        """Its `mirror` holds places in the flat weights, counted from one; zero is padding."""
        places = np.arange(1, self.weight.size + 1).reshape(self.weight.shape)
        return MirroredConv.of(Conv(places, self.bias, self.strides, self.pads))

    def folded(self) -> Conv:
        return self._with(self.weight, self.bias)

    def _with(self, weight: NDArray, bias: NDArray) -> Conv:
        return Conv(weight, bias, self.strides, self.pads, self.dilations, self.groups)


class _InputGradient(torch.autograd.Function):
    """Passes `y` on, and supplies the gradient for the `x` that it was computed from."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, x: Tensor, weight: Tensor, conv: LearningConv) -> Tensor:
        ctx.conv, ctx.shape = conv.mirrored, x.shape[1:]
        ctx.save_for_backward(weight)
        ctx.mark_dirty(y)
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        places = torch.from_numpy(ctx.conv.mirror.copy()).to(gradient.device)
        mirror = F.pad(ctx.saved_tensors[0].flatten(), (1, 0))[places].to(gradient.dtype)
        below = ctx.conv.transposed(SimpleNamespace(mirror=mirror), gradient, ctx.shape)
        return gradient, below, None, None


@op
class NormalisedConv(LearningConv):
    """A convolution and batch normalisation, whose shift is `bias`.

    Outside training the two fold into one convolution, so attacks pay nothing for the second.
    """

    gain: Any = None
    mean: Any = None
    variance: Any = None
    statistics = ("mean", "variance")

    def run(self, w: Any, x: Tensor) -> Tensor:
        if not w.training:
            return self.apply(x, *_folded(w, w.mean, w.variance))
        y = self.apply(x, w.weight, None)
        w.unnormalised = y
        if y.numel() == y.shape[1]:  # one value a channel has no variance
            return F.batch_norm(y, w.mean, w.variance, w.gain, w.bias, eps=_VARIANCE_FLOOR)
        return F.batch_norm(y, w.mean, w.variance, w.gain, w.bias, True, eps=_VARIANCE_FLOOR)

    def bound(self, w: Any, x: Box) -> Box:
        """In training, by the statistics of the batch that ran last (Shi et al., 2021)."""
        mean, variance = w.mean, w.variance
        if w.training:
            mean = w.unnormalised.mean((0, 2, 3), dtype=torch.float32)
            squares = w.unnormalised.square().mean((0, 2, 3), dtype=torch.float32)
            variance = (squares - mean.square()).relu()
        (weight, bias), (centre, radius) = _folded(w, mean, variance), centre_and_radius(x)
        centre, radius = self.apply(centre, weight, bias), self.apply(radius, weight.abs(), None)
        return centre - radius, centre + radius

    def folded(self) -> Conv:
        return self._with(*_folded(self, self.mean, self.variance))

    @property
    def parameters(self) -> int:
        return self.weight.size + self.bias.size


def _folded(w: Any, mean: Any, variance: Any) -> tuple[Any, Any]:
    scale = w.gain * (variance + _VARIANCE_FLOOR) ** -0.5
    return w.weight * scale[:, None, None, None], w.bias - mean * scale


@op
class Bottleneck(LearningConv):
    """A Gaussian latent (Alemi et al., 2017). This convolution gives its mean, a twin its spread.

    Training draws from it and leaves its KL divergence from a standard normal in `divergence`,
    summed over each sample's values. At any other time it is the mean alone.
    """

    spread_weight: Any = None
    spread_bias: Any = None

    def run(self, w: Any, x: Tensor) -> Tensor:
        mean = self.apply(x, w.weight, w.bias).float()
        if not w.training:
            return mean
        spread = F.softplus(self.apply(x, w.spread_weight, w.spread_bias).float()) + 1e-6
        each = (mean.square() + spread.square() - 1) / 2 - spread.log()
        w.divergence = each.flatten(1).sum(1)
        if getattr(w, "noise", None) is None:
            w.noise = torch.randn_like(mean)
        return torch.addcmul(mean, spread, w.noise)


def deployable(network: Network) -> Network:
    """With plain convolutions in place of the layers above."""
    nodes = (
        replace(node, op=node.op.folded()) if isinstance(node.op, LearningConv) else node
        for node in network.nodes
    )
    return replace(network, nodes=tuple(nodes))


def learnable(network: Network) -> Network:
    nodes = (
        replace(node, op=LearningConv(**node.op.settings())) if type(node.op) is Conv else node
        for node in network.nodes
    )
    return replace(network, nodes=tuple(nodes))


class Layers(Builder):
    """Adds freshly drawn layers. Sizes are given at full width, and scaled by `width`."""

    def __init__(self, input_shape: Shape, seed: int = 0) -> None:
        super().__init__(input_shape)
        self.width = 1.0
        self.activation: type[Op] = ops.Relu
        self._random = np.random.default_rng(seed)
        self._drawn = 0

    @classmethod
    def after(cls, network: Network, seed: int = 0) -> "Layers":
        layers = cls(network.input_shape, seed)
        for node in network.nodes:
            layers.add(node.op, *node.inputs, name=node.name)
        return layers

    def scaled(self, size: int) -> int:
        return max(2 * round(size * self.width / 2), 2)

    def activate(self) -> str:
        return self.add(self.activation())

    def conv(
        self,
        channels: int | None,
        kernel: int = 3,
        stride: int = 1,
        *,
        padded: bool = True,
        normalised: bool = True,
        activated: bool = True,
    ) -> str:
        """`channels` None is depthwise. A map too small to go unpadded is padded."""
        inputs, *sides = self.shape()
        outputs, groups = (inputs, inputs) if channels is None else (self.scaled(channels), 1)
        weight = self._weight(outputs, inputs // groups, kernel, kernel, gain=2)
        before, after = zip(
            *(
                _padding(side, kernel, stride) if padded or side < kernel else (0, 0)
                for side in sides
            ),
            strict=True,
        )
        zeros, ones = np.zeros(outputs, "f4"), np.ones(outputs, "f4")
        conv = Conv(weight, zeros, (stride, stride), (*before, *after), groups=groups)
        if normalised:
            conv = NormalisedConv(**conv.settings(), gain=ones, mean=zeros, variance=ones)
        self.add(conv, name="conv")
        return self.activate() if activated else self.last

    def dense(self, size: int) -> str:
        self.linear(self.scaled(size))
        return self.activate()

    def linear(self, outputs: int) -> str:
        """A dense layer of exactly this size, on the flattened value."""
        inputs = math.prod(self.shape())
        self.reshape(inputs)
        return self.add(ops.Dense(self._weight(outputs, inputs), np.zeros(outputs, "f4")))

    def grouped(self, outputs: int, groups: int, *, kernel: int = 1, latent: bool = False) -> str:
        """Exactly `outputs` channels, in groups that each read their own share of the input."""
        shape = outputs, self.shape()[0] // groups, kernel, kernel
        pads = 0, 0, kernel - 1, kernel - 1
        conv = Conv(self._weight(*shape), np.zeros(outputs, "f4"), pads=pads, groups=groups)
        if latent:
            spread = {
                "spread_weight": self._weight(*shape),
                "spread_bias": conv.bias + _FIRST_SPREAD,
            }
            conv = Bottleneck(**conv.settings(), **spread)
        return self.add(conv)

    def reshape(self, *shape: int) -> str:
        return self.last if shape == self.shape() else self.add(ops.Reshape(shape))

    def max_pool(self) -> str:
        window = min(self.shape()[1], 2), min(self.shape()[2], 2)
        return self.add(ops.MaxPool(window, window)) if max(window) > 1 else self.last

    def mean_pool(self) -> str:
        _, height, width = self.shape()
        return self.add(ops.AveragePool((height, width), (height, width)))

    def _weight(self, *shape: int, gain: float = 1) -> NDArray:
        self._drawn += math.prod(shape)
        if self._drawn > MOST_PARAMETERS:
            raise InputError(f"the network is too wide: the limit is {MOST_PARAMETERS:,} weights")
        spread = np.float32(math.sqrt(gain / math.prod(shape[1:])))
        return self._random.standard_normal(shape, np.float32) * spread


def _padding(side: int, kernel: int, stride: int) -> tuple[int, int]:
    """The same at both ends, which is the fast case, and enough for one output at least."""
    pad = max((kernel - stride + 1) // 2, -((side - kernel) // 2))
    return pad, pad
