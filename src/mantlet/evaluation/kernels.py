"""The same network in forms whose input gradients are cheaper to take."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from mantlet.network.graph import INPUT, Builder, Network, Node
from mantlet.network.ops import (
    Clip,
    Conv,
    Dense,
    Linear,
    MatMul,
    Op,
    Quantize,
    Reshape,
    Shape,
    Transpose,
)
from mantlet.network.ops.base import op
from mantlet.network.torch_module import NetworkModule

_WORTH_BFLOAT16 = 200_000  # multiplications a sample, in the whole network
_WORTH_LOWERING = 20_000  # multiplications a sample


@op
class MirroredConv(Conv):
    """Takes its gradient by a forward convolution, which CPUs run several times as fast.

    Each phase of the stride is a channel of that convolution; the phases are then interleaved.
    """

    mirror: NDArray | None = None

    @classmethod
    def of(cls, conv: Conv) -> "MirroredConv":
        outputs, inputs, height, width = conv.weight.shape
        down, across = conv.strides
        padded = np.pad(conv.weight, [(0, 0), (0, 0), (0, -height % down), (0, -width % across)])
        taps = padded.reshape(outputs, inputs, -1, down, padded.shape[3] // across, across)
        mirror = taps[:, :, ::-1, :, ::-1].transpose(3, 5, 1, 0, 2, 4)
        return cls(**conv.settings(), mirror=mirror.reshape(-1, *mirror.shape[3:]))

    def run(self, w: Any, x: Tensor) -> Tensor:
        return _MirroredGradient.apply(x, self, w)

    def transposed(self, w: Any, gradient: Tensor, shape: Shape) -> Tensor:
        """The gradient for an input of `shape`, given that for the output."""
        channels, height, width = shape
        (down, across), (top, left) = self.strides, self.pads[:2]
        taps = w.mirror.shape[2:]
        # Whole strides of the input's padding need not be computed at all.
        skip = [
            min(pad // stride, tap - 1, max(0, size + tap - 1 - math.ceil((pad + kept) / stride)))
            for pad, stride, tap, size, kept in zip(
                (top, left), self.strides, taps, gradient.shape[2:], shape[1:], strict=True
            )
        ]
        top, left = top - skip[0] * down, left - skip[1] * across
        padding = taps[0] - 1 - skip[0], taps[1] - 1 - skip[1]
        phases = F.conv2d(channels_last(gradient), w.mirror, padding=padding)
        rows, _, tall, wide = phases.shape
        whole = phases.permute(0, 2, 3, 1).reshape(rows, tall, wide, down, across * channels)
        whole = whole.transpose(2, 3).reshape(rows, tall * down, wide * across, channels)
        unread = max(0, top + height - tall * down), max(0, left + width - wide * across)
        if any(unread):
            whole = F.pad(whole, (0, 0, 0, unread[1], 0, unread[0]))
        return whole[:, top : top + height, left : left + width].permute(0, 3, 1, 2)


def channels_last(x: Tensor) -> Tensor:
    # With one channel `contiguous` would keep the old strides, and the output would follow them.
    return x.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)


class _MirroredGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, conv: MirroredConv, w: Any) -> Tensor:
        ctx.conv, ctx.w, ctx.shape = conv, w, x.shape[1:]
        return conv.apply(channels_last(x), w.weight, w.bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.conv.transposed(ctx.w, gradient, ctx.shape), None, None


def streamlined(network: Network) -> Network:
    """The same scores, with mirrored convolutions and maps flattened in their memory order."""
    shapes, uses = network.shapes, network.uses
    nodes: dict[str, Node] = {}
    for node in network.nodes:
        layer, before = node.op, nodes.get(node.inputs[0])
        if isinstance(layer, Conv) and layer.groups == 1 and layer.dilations == (1, 1):
            node = replace(node, op=MirroredConv.of(layer))
        elif isinstance(layer, Dense) and before and isinstance(before.op, Reshape):
            source = shapes[before.inputs[0]]
            if len(source) == 3 and _follows_conv(before, nodes) and uses[before.name] == 1:
                name, turned = f"{before.name}/turned", (*source[1:], source[0])
                del nodes[before.name]
                nodes[name] = Node(name, Transpose((1, 2, 0)), before.inputs, turned)
                nodes[before.name] = replace(before, inputs=(name,))
                weight = layer.weight.reshape(-1, *source).transpose(0, 2, 3, 1)
                node = replace(node, op=Dense(weight.reshape(layer.weight.shape), layer.bias))
        nodes[node.name] = node
    return replace(network, nodes=tuple(nodes.values()))


def _follows_conv(node: Node, nodes: dict[str, Node]) -> bool:
    """Whether the node's input lies channels last in memory."""
    while (source := nodes.get(node.inputs[0])) and not isinstance(source.op, Reshape | Transpose):
        if isinstance(source.op, Conv):
            return True
        node = source
    return False


@op
class _Cast(Op):
    dtype: torch.dtype

    def run(self, w: Any, x: Tensor) -> Tensor:
        return x.to(self.dtype)


def has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def gains_from_bfloat16(network: Network, device: torch.device) -> bool:
    return network.multiplications >= _WORTH_BFLOAT16 and has_fast_bfloat16(device)


def in_bfloat16(network: Network) -> NetworkModule:
    """Runs the large layers in bfloat16, with no rounding to integers between them.

    The small layers keep float32, so that the scores can still tell close points apart.
    """
    builder, names, lowered = Builder(network.input_shape), {INPUT: INPUT}, set()
    for node in network.nodes:
        layer, inputs = node.op, [names[name] for name in node.inputs]
        is_large = isinstance(layer, Linear) and (
            math.prod(node.shape) * layer.weight[0].size >= _WORTH_LOWERING
        )
        if isinstance(layer, Quantize):
            layer = Clip(layer.low * layer.scale, layer.high * layer.scale)
        elif layer.learned or isinstance(layer, MatMul):
            cast = _Cast(torch.bfloat16 if is_large else torch.float32)
            inputs = [builder.add(cast, name) for name in inputs]
        names[node.name] = builder.add(layer, *inputs)
        lowered |= {builder.last} if is_large else set()
    builder.add(_Cast(torch.float32))
    module = NetworkModule(builder.network())
    for node, part in zip(module.network.nodes, module.layers, strict=True):
        if node.name in lowered:
            part.to(torch.bfloat16)
    return module
