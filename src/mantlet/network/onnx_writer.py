"""Network -> ONNX: standard operators, one float32 input with a free batch axis, `logits` first."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from mantlet import __version__
from mantlet.network.graph import INPUT, LOGITS, Network, Node, needed
from mantlet.network.ops import Shape
from mantlet.output import MARK, new_file
from mantlet.results import plain

if TYPE_CHECKING:
    from onnx import ModelProto

ONNX_FORMAT = 1
OPSET = 17
_IR_VERSION = 8  # the oldest that holds the opset, for the sake of old runtimes on devices
CLASS_NAMES, PROVENANCE = "class_names", "mantlet_provenance"


class Emitter:
    """Collects ONNX nodes. An input is a value's name, or numbers, which become float32."""

    def __init__(self, shapes: dict[str, Shape]) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self._shapes = shapes
        self._stem = ""

    def shape(self, name: str) -> Shape:
        return self._shapes[name]

    def integers(self, *values: int) -> str:
        return self._constant(np.array(values, np.int64))

    def doubles(self, values: Any) -> str:
        return self._constant(np.asarray(values, np.float64))

    def node(self, kind: str, *inputs: Any, **attributes: Any) -> str:
        from onnx.helper import make_node

        names = [i if isinstance(i, str) else self._constant(np.asarray(i, "f4")) for i in inputs]
        name = self._fresh(f"{kind}{len(self.nodes)}")
        self.nodes.append(make_node(kind, names, [name], name, **attributes))
        return name

    def write(self, node: Node) -> None:
        self._stem = node.name
        node.op.emit(self, *node.inputs)
        self.nodes[-1].output[0] = self.nodes[-1].name = node.name

    def _constant(self, array: np.ndarray) -> str:
        from onnx.numpy_helper import from_array

        self.constants.append(from_array(array, self._fresh(f"constant{len(self.constants)}")))
        return self.constants[-1].name

    def _fresh(self, part: str) -> str:
        name = f"{self._stem}.{part}"
        while name in self._shapes:
            name += "_"
        return name


def to_onnx(network: Network, outputs: Sequence[str] | None = None) -> ModelProto:
    """Values keep their nodes' names. `outputs` names values to give in place of `logits`."""
    from onnx import helper

    shapes, last = network.shapes, network.nodes[-1].name
    shapes[LOGITS] = shapes[last]
    outputs = list(dict.fromkeys(outputs or [LOGITS]))
    nodes = needed(network.nodes, [last if name == LOGITS else name for name in outputs])
    model = part_to_onnx(nodes, shapes, [INPUT], outputs)
    if LOGITS in outputs and last != LOGITS:
        model.graph.node.append(helper.make_node("Identity", [last], [LOGITS], LOGITS))
    metadata = {MARK: str(ONNX_FORMAT), PROVENANCE: json.dumps(plain(network.provenance))}
    if network.class_names:
        metadata[CLASS_NAMES] = json.dumps(plain(network.class_names))
    helper.set_model_props(model, metadata)
    return model


def part_to_onnx(
    nodes: Sequence[Node], shapes: dict[str, Shape], inputs: Sequence[str], outputs: Sequence[str]
) -> ModelProto:
    """Some of a network's nodes, between any of its values."""
    from onnx import TensorProto, helper

    emitter = Emitter(shapes)
    for node in nodes:
        emitter.write(node)

    def ports(names: Sequence[str]) -> list[Any]:
        kind = TensorProto.FLOAT
        return [helper.make_tensor_value_info(n, kind, ["batch", *shapes[n]]) for n in names]

    model = helper.make_model(
        helper.make_graph(emitter.nodes, "mantlet", ports(inputs), ports(outputs)),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=_IR_VERSION,
        producer_name="mantlet",
        producer_version=__version__,
    )
    while emitter.constants:  # one at a time, so that a large model is not held twice
        model.graph.initializer.append(emitter.constants.pop())
    return model


def save(model: Network | ModelProto, path: str | Path) -> None:
    """A ModelProto must have come from `to_onnx`, whose metadata marks the file as mantlet's."""
    proto = to_onnx(model) if isinstance(model, Network) else model
    with new_file(path) as scratch:
        scratch.write_bytes(proto.SerializeToString())
