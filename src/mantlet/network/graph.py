"""The one small graph that every stage works on, whatever file the model came from."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from mantlet.network.ops import Conv, Dense, MatMul, Op, RowDense, Shape

INPUT = "input"
LOGITS = "logits"
_RESERVED = (INPUT, LOGITS, "score", "flag")  # the inputs and outputs of written files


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

    @property
    def shapes(self) -> dict[str, Shape]:
        """Of every value, the input included."""
        return {INPUT: self.input_shape} | {node.name: node.shape for node in self.nodes}

    @property
    def uses(self) -> Counter[str]:
        return Counter(name for node in self.nodes for name in node.inputs)

    @property
    def parameters(self) -> int:
        return sum(node.op.parameters for node in self.nodes)

    @property
    def multiplications(self) -> int:
        """In the dense layers, convolutions and matrix products of one inference."""
        shapes, total = self.shapes, 0
        for node in self.nodes:
            if isinstance(node.op, Conv | Dense | RowDense):
                total += math.prod(node.shape) * node.op.weight[0].size
            elif isinstance(node.op, MatMul):
                total += math.prod(node.shape) * shapes[node.inputs[0]][-1]
            else:
                total += getattr(node.op, "multiplications", 0)
        return total

    def up_to(self, name: str) -> "Network":
        """The part that computes the named node."""
        return replace(self, nodes=needed(self.nodes, [name]))

    def expanded(self) -> "Network":
        """The same function, with each composite operator spelt out in simpler ones."""
        builder, renamed = Builder(self.input_shape), {INPUT: INPUT}
        for node in self.nodes:
            inputs = [renamed[name] for name in node.inputs]
            builder.stem = node.name
            spelt_out = node.op.expand(builder, *inputs)
            renamed[node.name] = spelt_out or builder.add(node.op, *inputs)
        return builder.network(self.class_names, self.provenance)


def needed(nodes: Iterable[Node], names: Iterable[str]) -> tuple[Node, ...]:
    """The nodes that the named values depend on, in order."""
    wanted, kept = set(names), []
    for node in reversed(list(nodes)):
        if node.name in wanted:
            wanted.update(node.inputs)
            kept.append(node)
    return tuple(reversed(kept))


class Builder:
    """Makes a `Network` node by node, inferring shapes.

    builder = Builder((1, 28, 28))
    builder.add(Reshape((784,)))
    builder.add(Dense(weight, bias))
    network = builder.network()
    """

    _suffix = "_"

    def __init__(self, input_shape: Shape) -> None:
        self.input_shape = tuple(map(int, input_shape))
        self.nodes: dict[str, Node] = {}
        self.last = INPUT
        self.stem: str | None = None
        """What unnamed nodes are called after; by default, their operator."""
        self._repeats: Counter[str] = Counter()

    def shape(self, name: str | None = None) -> Shape:
        """Of the named value; by default, of the last."""
        name = name or self.last
        return self.input_shape if name == INPUT else self.nodes[name].shape

    def add(self, op: Op, *inputs: str, name: str | None = None) -> str:
        """Apply `op` to `inputs` (by default, the last node). Returns the name, made unique."""
        inputs = inputs or (self.last,)
        shape = tuple(map(int, op.output_shape(*map(self.shape, inputs))))
        name = stem = name or self.stem or type(op).__name__.lower()
        while name in self.nodes or name in _RESERVED:
            self._repeats[stem] += 1
            name = f"{stem}{self._suffix}{self._repeats[stem]}"
        self.nodes[name] = Node(name, op, inputs, shape)
        self.last = name
        return name

    def network(
        self,
        class_names: tuple[str, ...] | None = None,
        provenance: Mapping[str, object] | None = None,
    ) -> Network:
        """Ends at the last node, and leaves out what that does not need."""
        nodes = needed(self.nodes.values(), [self.last])
        return Network(self.input_shape, nodes, class_names, provenance or {})
