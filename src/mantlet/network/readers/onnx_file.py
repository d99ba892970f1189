"""Reads an ONNX file safely, and prepares its graph for tracing."""

import graphlib
import heapq
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper

from mantlet.errors import InputError, blaming, one_line
from mantlet.network import limits
from mantlet.network.readers.source import TRAINING_MODE
from mantlet.progress import log

_OLDEST_OPSET = 7  # that onnxruntime runs
_SHAPE_VALUES = 1024  # shape arithmetic works on no more; weights are folded as they are traced


def read_proto(path: Path) -> ModelProto:
    with blaming("it is not an ONNX or TFLite model, or it is cut short"):
        model = ModelProto.FromString(path.read_bytes())
    if not model.graph.node or not model.graph.output or not model.opset_import:
        raise InputError("it is not an ONNX or TFLite model, or it is cut short")
    _load_external_data(model, path)
    return model


def _tensors(graph: Any) -> Iterator[TensorProto]:
    yield from getattr(graph, "initializer", ())
    for sparse in getattr(graph, "sparse_initializer", ()):
        yield from (sparse.values, sparse.indices)
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        if attribute.HasField("t"):
            yield attribute.t
        if attribute.HasField("sparse_tensor"):
            yield from (attribute.sparse_tensor.values, attribute.sparse_tensor.indices)
        if attribute.HasField("g"):
            yield from _tensors(attribute.g)


def _load_external_data(model: ModelProto, path: Path) -> None:
    wanted, total = [], path.stat().st_size
    for tensor in (t for graph in (model.graph, *model.functions) for t in _tensors(graph)):
        if tensor.data_location == TensorProto.EXTERNAL:
            entry = {item.key: item.value for item in tensor.external_data}
            file = _external_file(path, entry.get("location", ""))
            size, offset = file.stat().st_size, int(entry.get("offset", 0))
            length = int(entry.get("length", size - offset))
            if min(offset, length) < 0 or offset + length > size:
                raise InputError(f"its external data {one_line(file.name)} is cut short")
            total += length
            wanted.append((tensor, file, offset, length))
    limits.check_bytes("with its external data it", total)
    for tensor, file, offset, length in wanted:
        with file.open("rb") as stream:
            stream.seek(offset)
            tensor.raw_data = stream.read(length)
        tensor.ClearField("data_location")
        tensor.ClearField("external_data")


def _external_file(model: Path, location: str) -> Path:
    # Where the model is itself a link, as in a download cache, its data lies beside either end.
    homes = {model.parent.resolve(), model.resolve().parent}
    file = (model.parent / location).resolve()
    if not homes.intersection(file.parents):
        raise InputError(f"its external data '{one_line(location)}' is outside the model's folder")
    if not file.is_file():
        raise InputError(f"its external data '{one_line(location)}' must lie beside it")
    return file


def kind_of(node: NodeProto) -> str:
    return f"{node.domain}.{node.op_type}" if node.domain else str(node.op_type)


def name_of(node: NodeProto) -> str:
    return one_line(node.name or next(iter(node.output), ""))


def opset_of(model: ModelProto) -> int:
    return next((entry.version for entry in model.opset_import if not entry.domain), 13)


def modernise(model: ModelProto) -> ModelProto:
    """Undo what would stop onnxruntime from running the model."""
    limits.check_nodes(len(model.graph.node))
    for item in (*model.opset_import, *model.graph.node):
        item.domain = "" if item.domain == "ai.onnx" else item.domain
    model.graph.ClearField("value_info")  # often stale, and inferred again anyway
    if opset_of(model) < _OLDEST_OPSET:
        with blaming(f"its opset {opset_of(model)} cannot be upgraded"):
            model = onnx.version_converter.convert_version(model, _OLDEST_OPSET + 1)
    for node in list(model.graph.node):
        _spell_out_padding(node)
        _spell_out_erfc(node, model.graph)
        if node.op_type == "ZipMap":  # probabilities as a tensor, not as dictionaries
            node.CopyFrom(helper.make_node("Identity", node.input, node.output))
    for output in model.graph.output:
        if output.type.HasField("sequence_type"):
            output.ClearField("type")
    model.ir_version = max(model.ir_version, 4)  # from here on, a weight need not be an input
    stored = {tensor.name for tensor in model.graph.initializer}
    for index in reversed(range(len(model.graph.input))):
        if model.graph.input[index].name in stored:
            del model.graph.input[index]
    return model


def _spell_out_padding(node: NodeProto) -> None:
    """PyTorch exports dilated convolutions with "same" padding, which onnxruntime refuses."""
    given = attributes_of(node) if node.op_type == "Conv" else {}
    dilated = set(given.get("dilations", [1])) != {1} and set(given.get("strides", [1])) == {1}
    if dilated and given.get("auto_pad") == "SAME_UPPER" and "kernel_shape" in given:
        totals = (np.array(given["kernel_shape"]) - 1) * given["dilations"]
        given |= {"auto_pad": "NOTSET", "pads": np.append(totals // 2, -(-totals // 2)).tolist()}
        node.ClearField("attribute")
        node.attribute.extend(helper.make_attribute(*item) for item in given.items())


def _spell_out_erfc(node: NodeProto, graph: GraphProto) -> None:
    """Keras exports GELU with an `Erfc`, which ONNX does not have."""
    if node.op_type == "Erfc":
        erf, one = f"{node.output[0]}/erf", f"{node.output[0]}/one"
        graph.initializer.append(onnx.numpy_helper.from_array(np.ones((), np.float32), one))
        graph.node.append(helper.make_node("Erf", node.input, [erf]))
        node.CopyFrom(helper.make_node("Sub", [one, erf], node.output))


def set_for_inference(graph: GraphProto) -> None:
    """Switch off dropout and batch statistics, saying so, and scikit-learn's final squashing."""
    constants = {tensor.name: tensor for tensor in graph.initializer}
    constants |= {n.output[0]: n.attribute[0].t for n in graph.node if n.op_type == "Constant"}
    training = False
    for node in graph.node:
        settings = {attribute.name: attribute for attribute in node.attribute}
        if node.op_type == "Dropout" and len(node.input) == 3:
            mode = constants.get(node.input.pop())
            if mode is not None and onnx.numpy_helper.to_array(mode).any():
                training = True
        elif node.op_type == "BatchNormalization" and len(node.output) > 1:
            del node.output[1:]
            if "training_mode" in settings:
                settings["training_mode"].i = 0
            training = True
        elif node.op_type == "LinearClassifier" and "post_transform" in settings:
            settings["post_transform"].s = b"NONE"
    if training:
        log.warning(TRAINING_MODE)


def fold_shapes(model: ModelProto, input_shape: tuple[int, ...]) -> ModelProto:
    """Inline functions and settle shape arithmetic and branches, for an input of known shape."""
    kinds = {node.op_type for node in model.graph.node}
    if not model.functions and kinds.isdisjoint({"If", "Shape", "SplitToSequence"}):
        return model  # spares the import of the optimiser

    import onnx_ir as ir
    from onnxscript import optimizer

    def is_small(node: ir.Node) -> bool:
        shapes = [value.shape for value in (*node.inputs, *node.outputs) if value is not None]
        known = [shape.numpy() for shape in shapes if shape is not None and shape.is_static()]
        return len(known) == len(shapes) and all(math.prod(s) <= _SHAPE_VALUES for s in known)

    graph = ir.from_proto(model)
    graph.graph.inputs[0].shape = ir.Shape(input_shape)
    for output in graph.graph.outputs:
        output.shape = None
    optimizer.inline(graph)
    graph.graph.sort()
    optimizer.fold_constants(graph, onnx_shape_inference=True, should_fold=is_small)
    return ir.to_proto(graph)


def running_order(graph: GraphProto, output: str) -> list[NodeProto]:
    """The nodes that `output` depends on, each after its inputs and otherwise as in the file."""
    maker = {name: i for i, node in enumerate(graph.node) for name in node.output if name}
    order: graphlib.TopologicalSorter[int] = graphlib.TopologicalSorter()
    waiting, seen = [output], set()
    while waiting:
        index = maker.get(waiting.pop())
        if index is not None and index not in seen:
            seen.add(index)
            waiting += graph.node[index].input
            order.add(index, *(maker[name] for name in graph.node[index].input if name in maker))
    order.prepare()
    ready: list[int] = []
    nodes = []
    while order.is_active():
        for index in order.get_ready():
            heapq.heappush(ready, index)
        nodes.append(graph.node[ready[0]])
        order.done(heapq.heappop(ready))
    return nodes


def attributes_of(node: NodeProto) -> dict[str, Any]:
    def decoded(value: Any) -> Any:
        if isinstance(value, list):
            return [decoded(item) for item in value]
        return value.decode() if isinstance(value, bytes) else value

    return {a.name: decoded(helper.get_attribute_value(a)) for a in node.attribute}
