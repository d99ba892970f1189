"""What every operator defines: its shape, its PyTorch run, its ONNX and its interval bound."""

from __future__ import annotations

from dataclasses import dataclass, fields
from importlib import import_module
from typing import TYPE_CHECKING, Any, ClassVar, dataclass_transform

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from torch import Tensor

Shape = tuple[int, ...]
Box = tuple["Tensor", "Tensor"]
"""Lower and upper bounds, with a batch axis."""


class _Deferred:
    """A module that is imported on first use: only running an operator needs PyTorch."""

    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # tools that walk a module's globals must not load PyTorch
            raise AttributeError(name)
        setattr(self, name, getattr(import_module(self._module), name))
        return getattr(self, name)


torch: Any = _Deferred("torch")
F: Any = _Deferred("torch.nn.functional")


@dataclass_transform(frozen_default=True, eq_default=False)
def op(cls: Any) -> Any:
    return dataclass(frozen=True, eq=False)(cls)


class Op:
    """`w` holds the operator's arrays as tensors, under the same names.

    Tensors and ONNX values have a batch axis; shapes and axes in fields do not.
    """

    learned: ClassVar[bool] = False
    """Whether training may change the arrays."""
    statistics: ClassVar[tuple[str, ...]] = ()
    """Arrays that a learned operator keeps up to date itself, with no gradient."""

    def output_shape(self, *shapes: Shape) -> Shape:
        """Raises ValueError for inputs that do not fit."""
        return shapes[0]

    def run(self, w: Any, *x: Any, **_: Any) -> Tensor:
        raise NotImplementedError

    def emit(self, g: Any, *x: Any, **_: Any) -> str:
        """Write standard ONNX with `g`, an `onnx_writer.Emitter`; the last node is the result."""
        raise NotImplementedError

    def bound(self, w: Any, *x: Any, **_: Any) -> Box:
        """A box that holds every output for inputs in the boxes `x`. Differentiable."""
        raise NotImplementedError

    def expand(self, builder: Any, *x: Any, **_: Any) -> str | None:
        """Add the same function in simpler operators to `builder`, if there is such a form."""
        return None

    def settings(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}  # type: ignore[arg-type]

    def arrays(self) -> dict[str, NDArray]:
        return {name: v for name, v in self.settings().items() if isinstance(v, np.ndarray)}

    @property
    def parameters(self) -> int:
        return sum(array.size for array in self.arrays().values())

    def describe(self) -> str:
        """One line, such as `Conv 8x1x3x3 strides=2,2`."""
        words = [type(self).__name__]
        for field in fields(self):  # type: ignore[arg-type]
            value = getattr(self, field.name)
            if field.name == "weight":
                words.append(show_shape(value.shape))
            elif isinstance(value, tuple | int | float) and value != field.default:
                items = value if isinstance(value, tuple) else (value,)
                shown = ",".join(f"{item:g}" for item in items[:6]) + ",..." * (len(items) > 6)
                words.append(f"{field.name}={shown}")
        return " ".join(words)


class Monotone(Op):
    """No output falls when an input rises, so the corners of a box bound it exactly."""

    def bound(self, w: Any, *x: Box) -> Box:
        return self.run(w, *(low for low, _ in x)), self.run(w, *(high for _, high in x))


class Valley(Op):
    """Elementwise; falls until `bottom`, then rises."""

    @property
    def bottom(self) -> float:
        raise NotImplementedError

    def bound(self, w: Any, x: Box) -> Box:
        low, high = x
        nearest = high.minimum(low.clamp(min=self.bottom))
        return self.run(w, nearest), self.run(w, low).maximum(self.run(w, high))


def show_shape(shape: tuple[object, ...]) -> str:
    return "x".join("?" if size is None else str(size) for size in shape) or "1"


def centre_and_radius(x: Box) -> Box:
    return (x[0] + x[1]) / 2, (x[1] - x[0]) / 2


def require(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(problem)
