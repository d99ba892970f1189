"""The operators of the normalised graph. Feature maps are (channels, height, width)."""

from dataclasses import dataclass

from numpy.typing import NDArray

op = dataclass(frozen=True, eq=False)


class Op:
    pass


@op
class Dense(Op):
    weight: NDArray  # (outputs, inputs), over a flat input
    bias: NDArray


@op
class Conv(Op):
    weight: NDArray  # (outputs, inputs / groups, height, width)
    bias: NDArray
    strides: tuple[int, int] = (1, 1)
    pads: tuple[int, int, int, int] = (0, 0, 0, 0)  # top, left, bottom, right
    dilations: tuple[int, int] = (1, 1)
    groups: int = 1


@op
class Affine(Op):
    scale: NDArray  # both broadcast to one sample's shape
    shift: NDArray


@op
class MaxPool(Op):
    kernel: tuple[int, int]
    strides: tuple[int, int]
    pads: tuple[int, int, int, int] = (0, 0, 0, 0)


@op
class AveragePool(Op):
    kernel: tuple[int, int]
    strides: tuple[int, int]
    pads: tuple[int, int, int, int] = (0, 0, 0, 0)
    count_pads: bool = False


@op
class Relu(Op):
    pass


@op
class LeakyRelu(Op):
    slope: float


@op
class Clip(Op):
    low: float  # either may be infinite
    high: float


@op
class Elu(Op):
    alpha: float = 1.0


@op
class Sigmoid(Op):
    pass


@op
class Tanh(Op):
    pass


@op
class Silu(Op):
    pass


@op
class Gelu(Op):
    tanh_form: bool = False


@op
class Quantize(Op):
    """scale * clip(round(x / scale), low, high); the zero point is folded into the limits."""

    scale: float
    low: int
    high: int


@op
class Add(Op):
    pass


@op
class Mul(Op):
    pass


@op
class Concat(Op):
    axis: int


@op
class Reshape(Op):
    shape: tuple[int, ...]


@op
class Transpose(Op):
    axes: tuple[int, ...]


@op
class Slice(Op):
    axis: int
    start: int
    stop: int
    step: int = 1
