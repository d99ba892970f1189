"""A classifier with its detector, and the ONNX file that holds the two."""

from __future__ import annotations

import copy
import json
import os
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from mantlet.data.dataset import Dataset
from mantlet.errors import InputError, blaming
from mantlet.network import ops
from mantlet.network.api import is_proto, naming, read_network
from mantlet.network.graph import LOGITS, Network, Node, needed
from mantlet.network.inputs import Numbers
from mantlet.network.onnx_writer import CLASS_NAMES, Emitter, to_onnx
from mantlet.network.readers.formats import format_of
from mantlet.network.runner import Runner
from mantlet.output import MARK

if TYPE_CHECKING:
    from onnx import ModelProto

SCORE, FLAG = "score", "flag"


@dataclass(frozen=True, eq=False)
class Guarded:
    """An input is flagged unless every alarm is zero or less."""

    joint: Network
    """Its last node joins the logits and the alarms, which are one value each."""

    @classmethod
    def of(cls, classifier: Network, detector: list[Node], alarms: list[str]) -> Guarded:
        logits = classifier.nodes[-1].name
        size = classifier.classes + len(alarms)
        last = Node(SCORE, ops.Concat(0), (logits, *alarms), (size,))
        nodes = needed([*classifier.nodes, *detector, last], [SCORE])
        return cls(replace(classifier, nodes=nodes))

    @property
    def logits(self) -> str:
        return self.joint.nodes[-1].inputs[0]

    @property
    def alarms(self) -> tuple[str, ...]:
        return self.joint.nodes[-1].inputs[1:]

    @property
    def classifier(self) -> Network:
        return self.joint.up_to(self.logits)

    @property
    def detector(self) -> tuple[Node, ...]:
        """The nodes that only the alarms need."""
        own = set(self.classifier.nodes)
        return tuple(node for node in self.joint.nodes[:-1] if node not in own)

    def scores(self, x: NDArray) -> NDArray[np.float32]:
        """The highest alarm for each sample, under onnxruntime."""
        return self._runner(x)[:, -len(self.alarms) :].max(1)

    def flags(self, x: NDArray) -> NDArray[np.bool_]:
        return ~(self.scores(x) <= 0)

    @cached_property
    def _runner(self) -> Runner:
        return Runner(self.joint)

    def to_onnx(self) -> ModelProto:
        """The classifier's own graph, with the outputs `score` and `flag` after `logits`."""
        from onnx import TensorProto, helper

        model, g = to_onnx(self.classifier), Emitter(self.joint.shapes)
        for node in self.detector:
            g.write(node)
        g.node("Reshape", g.node("Max", *self.alarms), g.integers(-1))
        g.nodes[-1].output[0] = SCORE
        g.node("Not", g.node("LessOrEqual", SCORE, 0))  # unlike `Greater`, this flags NaN
        g.nodes[-1].output[0] = FLAG
        model.graph.node.extend(g.nodes)
        while g.constants:
            model.graph.initializer.append(g.constants.pop())
        for name, kind in (SCORE, TensorProto.FLOAT), (FLAG, TensorProto.BOOL):
            model.graph.output.append(helper.make_tensor_value_info(name, kind, ["batch"]))
        return model


def read_guarded(
    model: Any,
    dataset: Dataset | None = None,
    *,
    scale: Numbers = None,
    mean: Numbers = None,
    std: Numbers = None,
) -> Guarded | None:
    """From what `read_network` takes, or a `Guarded`. None for a model that has no detector."""
    preprocessing = {"scale": scale, "mean": mean, "std": std}
    if isinstance(model, Guarded):
        joint = read_network(replace(model.joint, class_names=None), dataset, **preprocessing)
        return Guarded(replace(joint, class_names=model.joint.class_names))
    if is_proto(model):
        return _from_proto(copy.deepcopy(model), dataset, preprocessing)
    if not isinstance(model, str | os.PathLike) or not Path(model).is_file():
        return None
    from mantlet.network.readers.onnx_file import read_proto

    with naming(model):
        if format_of(Path(model)) != "onnx":
            return None
        return _from_proto(read_proto(Path(model)), dataset, preprocessing)


def _from_proto(model: ModelProto, dataset: Dataset | None, preprocessing: dict) -> Guarded | None:
    """Reads the graph as a classifier with a class more for each alarm."""
    graph, metadata = model.graph, {entry.key: entry.value for entry in model.metadata_props}
    if MARK not in metadata or FLAG not in [output.name for output in graph.output]:
        return None
    first = copy.deepcopy(graph.output[0])
    try:
        with blaming("its flag is not a threshold on the highest of its alarms"):
            alarms, threshold = _alarms(graph)
        with blaming("it is damaged"):
            _join_outputs(model, alarms, threshold)
        joint = read_network(model, dataset, **preprocessing)
    except InputError as error:
        graph.output[0].CopyFrom(first)
        read_network(model, dataset, **preprocessing)  # raises if the fault is the classifier's
        raise InputError(f"its detector cannot be read ({error}): run guard on it again") from error
    with blaming("its class names are damaged"):
        names = tuple(map(str, json.loads(metadata.get(CLASS_NAMES, "[]")))) or None
    classifier = replace(Guarded(joint).classifier, class_names=names)
    if names and len(names) != classifier.classes:
        raise InputError(f"it names {len(names)} classes and has {classifier.classes}")
    return Guarded(replace(joint, class_names=read_network(classifier, dataset).class_names))


def _alarms(graph: Any) -> tuple[list[str], str]:
    """The inputs of the `Max` behind the flag, and the threshold."""
    makers, name = {node.output[0]: node for node in graph.node}, FLAG
    for kind in "Not", "LessOrEqual", "Reshape", "Max":
        node = makers[name]
        if node.op_type != kind:
            raise ValueError(f"it has {node.op_type} in place of {kind}")
        name = node.input[0]
    return list(node.input), makers[makers[FLAG].input[0]].input[1]


def _join_outputs(model: ModelProto, alarms: list[str], threshold: str) -> None:
    """Leaves one output: the logits, and then each alarm less the threshold."""
    from onnx import TensorProto, helper

    graph, joined = model.graph, f"{FLAG}."
    makers = [helper.make_node("Sub", [name, threshold], [joined + name]) for name in alarms]
    parts = [LOGITS, *(maker.output[0] for maker in makers)]
    graph.node.extend([*makers, helper.make_node("Concat", parts, [joined], axis=1)])
    kept = {entry.key: entry.value for entry in model.metadata_props if entry.key != CLASS_NAMES}
    helper.set_model_props(model, kept)
    del graph.output[:]
    graph.output.append(helper.make_tensor_value_info(joined, TensorProto.FLOAT, None))
