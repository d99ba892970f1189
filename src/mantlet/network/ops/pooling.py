"""Operators that summarise a window or an axis."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from mantlet.network.ops.base import F, Monotone, Shape, op, require

if TYPE_CHECKING:
    from torch import Tensor

Pads = tuple[int, int, int, int]


def window_shape(
    shape: Shape, kernel: Shape, strides: Shape, pads: Pads, dilations: Shape = (1, 1)
) -> Shape:
    """Height and width after sliding a window over a (channels, height, width) map."""
    require(len(shape) == 3, f"it takes channels, height and width, not shape {shape}")
    require(min(*kernel, *strides, *dilations) > 0 <= min(pads), "its window is senseless")
    reach = [dilations[i] * (kernel[i] - 1) + 1 for i in (0, 1)]
    size = [(shape[i + 1] + pads[i] + pads[i + 2] - reach[i]) // strides[i] + 1 for i in (0, 1)]
    require(min(size) > 0, f"its window {kernel} is larger than its input {shape[1:]}")
    return tuple(size)


def is_symmetric(pads: Pads) -> bool:
    return pads[:2] == pads[2:]


def pad_map(x: Tensor, pads: Pads, value: float = 0.0) -> Tensor:
    top, left, bottom, right = pads
    return F.pad(x, (left, right, top, bottom), value=value)


class Pool(Monotone):
    kernel: tuple[int, int]
    strides: tuple[int, int]
    pads: Pads

    def output_shape(self, *shapes: Shape) -> Shape:
        inside = all(pad < size for pad, size in zip(self.pads, self.kernel * 2, strict=True))
        require(inside, "its padding is as large as its window")
        return (shapes[0][0], *window_shape(shapes[0], self.kernel, self.strides, self.pads))

    def _torch_can_pad(self) -> bool:
        (top, left, _, _), (height, width) = self.pads, self.kernel
        return is_symmetric(self.pads) and 2 * top <= height and 2 * left <= width

    def _window(self) -> dict[str, Any]:
        return {"kernel_shape": self.kernel, "strides": self.strides, "pads": self.pads}


@op
class MaxPool(Pool):
    kernel: tuple[int, int]
    strides: tuple[int, int]
    pads: Pads = (0, 0, 0, 0)

    def run(self, w: Any, x: Tensor) -> Tensor:
        if self._torch_can_pad():
            return F.max_pool2d(x, self.kernel, self.strides, self.pads[:2])
        return F.max_pool2d(pad_map(x, self.pads, -math.inf), self.kernel, self.strides)

    def emit(self, g: Any, x: str) -> str:
        return g.node("MaxPool", x, **self._window())


@op
class AveragePool(Pool):
    kernel: tuple[int, int]
    strides: tuple[int, int]
    pads: Pads = (0, 0, 0, 0)
    count_pads: bool = False

    def run(self, w: Any, x: Tensor) -> Tensor:
        if x.shape[2:] == self.kernel and not any(self.pads):
            return x.mean((2, 3), keepdim=True)
        if self._torch_can_pad():
            return F.avg_pool2d(x, self.kernel, self.strides, self.pads[:2], False, self.count_pads)
        mean = F.avg_pool2d(pad_map(x, self.pads), self.kernel, self.strides)
        if self.count_pads:
            return mean
        inside = pad_map(x.new_ones(1, 1, *x.shape[2:]), self.pads)
        return mean / F.avg_pool2d(inside, self.kernel, self.strides)

    def emit(self, g: Any, x: str) -> str:
        if g.shape(x)[1:] == self.kernel and not any(self.pads):
            return g.node("GlobalAveragePool", x)
        return g.node("AveragePool", x, count_include_pad=int(self.count_pads), **self._window())
