"""The one small graph that every stage works on, whatever file the model came from."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from mantlet.network.ops import Op

INPUT = "input"


@dataclass(frozen=True, eq=False)
class Node:
    name: str
    """Unique; also names the node's one output."""
    op: Op
    inputs: tuple[str, ...]
    shape: tuple[int, ...]
    """Of the output for one sample. Shapes and axes never count the batch."""


@dataclass(frozen=True, eq=False)
class Network:
    """Nodes in running order, from `INPUT` to the last node: a score a class, unsquashed."""

    input_shape: tuple[int, ...]
    nodes: tuple[Node, ...]
    class_names: tuple[str, ...] | None = None
    provenance: Mapping[str, object] = field(default_factory=dict)
    """How the model was made; kept in the ONNX metadata."""

    @property
    def classes(self) -> int:
        return self.nodes[-1].shape[0]
