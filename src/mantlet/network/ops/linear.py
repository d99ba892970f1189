"""Operators with weights."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from mantlet.network.ops.base import Box, F, Op, Shape, centre_and_radius, op, require, torch
from mantlet.network.ops.layout import Reshape, Transpose
from mantlet.network.ops.pooling import Pads, is_symmetric, pad_map, window_shape

if TYPE_CHECKING:
    from torch import Tensor


class Linear(Op):
    """apply(x, weight) + bias, with one bias for each row of the weight."""

    learned = True
    weight: NDArray
    bias: NDArray

    def apply(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(x, weight, bias)

    def run(self, w: Any, x: Tensor) -> Tensor:
        return self.apply(x, w.weight, w.bias)

    def bound(self, w: Any, x: Box) -> Box:
        centre, radius = centre_and_radius(x)
        centre, radius = self.run(w, centre), self.apply(radius, w.weight.abs(), None)
        return centre - radius, centre + radius


@op
class Dense(Linear):
    weight: NDArray  # (outputs, inputs), over a flat input
    bias: NDArray

    def output_shape(self, *shapes: Shape) -> Shape:
        wanted = self.weight.shape[1:]
        require(shapes[0] == wanted, f"the weights take shape {wanted}, not {shapes[0]}")
        require(self.bias.shape == self.weight.shape[:1], "the bias does not fit the weights")
        return self.weight.shape[:1]

    def emit(self, g: Any, x: str) -> str:
        return g.node("Gemm", x, self.weight, self.bias, transB=1)


@op
class RowDense(Linear):
    """The same dense layer on each row (token) of a (rows, inputs) value."""

    weight: NDArray
    bias: NDArray

    def output_shape(self, *shapes: Shape) -> Shape:
        return shapes[0][:1] + Dense(self.weight, self.bias).output_shape(shapes[0][1:])

    def emit(self, g: Any, x: str) -> str:
        return g.node("Add", g.node("MatMul", x, self.weight.T), self.bias)

    def expand(self, builder: Any, x: str) -> str:
        rows, inputs = builder.shape(x)
        builder.add(Transpose((1, 0)), x)
        builder.add(Reshape((inputs, 1, rows)))
        builder.add(Conv(self.weight[:, :, None, None], self.bias))
        builder.add(Reshape((len(self.weight), rows)))
        return builder.add(Transpose((1, 0)))


@op
class Conv(Linear):
    weight: NDArray  # (outputs, inputs / groups, height, width)
    bias: NDArray
    strides: tuple[int, int] = (1, 1)
    pads: Pads = (0, 0, 0, 0)  # top, left, bottom, right
    dilations: tuple[int, int] = (1, 1)
    groups: int = 1

    def output_shape(self, *shapes: Shape) -> Shape:
        outputs, inputs, *kernel = self.weight.shape
        size = window_shape(shapes[0], tuple(kernel), self.strides, self.pads, self.dilations)
        inputs *= self.groups
        require(shapes[0][0] == inputs, f"the weights take {inputs} channels, not {shapes[0][0]}")
        require(outputs % self.groups == 0, "the groups do not divide the channels")
        require(self.bias.shape == (outputs,), "the bias does not fit the weights")
        return (outputs, *size)

    def apply(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        padding = self.pads[:2]
        if not is_symmetric(self.pads):
            x, padding = pad_map(x, self.pads), (0, 0)
        return F.conv2d(x, weight, bias, self.strides, padding, self.dilations, self.groups)

    def emit(self, g: Any, x: str) -> str:
        window = {"strides": self.strides, "pads": self.pads, "dilations": self.dilations}
        kernel = self.weight.shape[2:]
        return g.node(
            "Conv", x, self.weight, self.bias, kernel_shape=kernel, group=self.groups, **window
        )


@op
class Affine(Op):
    """Fixed during training: it holds preprocessing and thresholds."""

    scale: NDArray  # both broadcast to one sample's shape
    shift: NDArray

    def output_shape(self, *shapes: Shape) -> Shape:
        together = np.broadcast_shapes(shapes[0], np.shape(self.scale), np.shape(self.shift))
        require(together == shapes[0], f"the constants do not fit shape {shapes[0]}")
        return together

    def arrays(self) -> dict[str, NDArray]:
        return {"scale": np.asarray(self.scale), "shift": np.asarray(self.shift)}

    def run(self, w: Any, x: Tensor) -> Tensor:
        return torch.mul(x, w.scale).add_(w.shift)

    def emit(self, g: Any, x: str) -> str:
        if np.all(self.scale == 1):
            return g.node("Add", x, self.shift)
        x = g.node("Mul", x, self.scale)
        return g.node("Add", x, self.shift) if np.any(self.shift) else x

    def bound(self, w: Any, x: Box) -> Box:
        ends = self.run(w, x[0]), self.run(w, x[1])
        return torch.minimum(*ends), torch.maximum(*ends)
