"""Traces an ONNX graph, and runs it with onnxruntime for comparison."""

import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from mantlet.errors import InputError, blaming, one_line
from mantlet.network import limits
from mantlet.network.graph import LOGITS
from mantlet.network.onnx_writer import CLASS_NAMES, ONNX_FORMAT, PROVENANCE
from mantlet.network.ops.base import require
from mantlet.network.readers import functions as fn
from mantlet.network.readers import onnx_file, onnx_ml  # noqa: F401 (it registers converters)
from mantlet.network.readers.onnx_batch import BakedBatch
from mantlet.network.readers.onnx_file import attributes_of, kind_of, name_of
from mantlet.network.readers.onnx_integer import unit_after
from mantlet.network.readers.onnx_ops import CONVERTERS, Call
from mantlet.network.readers.source import (
    RANDOM,
    Label,
    Runtime,
    Source,
    as_type,
    in_batches,
    refuse_unsupported,
)
from mantlet.network.readers.value import Value
from mantlet.network.runner import open_session
from mantlet.output import MARK
from mantlet.progress import log
from mantlet.results import check_format

_RANDOM = ("Random", "Bernoulli", "Multinomial")
_KEEP_LABELS = {"Identity", "Cast", "Reshape", "Squeeze", "Unsqueeze", "Flatten"}


def _sizes(port: ValueInfoProto) -> list[int | None]:
    return [d.dim_value if d.dim_value > 0 else None for d in port.type.tensor_type.shape.dim]


class OnnxSource(Source):
    runtime_name = "onnxruntime"

    def __init__(self, model: ModelProto) -> None:
        self._read_metadata({entry.key: entry.value for entry in model.metadata_props})
        self._model = onnx_file.modernise(model)
        graph = self._model.graph
        onnx_file.set_for_inference(graph)
        self._output = self._choose_output()
        nodes = onnx_file.running_order(graph, self._output.name)
        if random := [
            f"{n.op_type} at '{name_of(n)}'" for n in nodes if n.op_type.startswith(_RANDOM)
        ]:
            raise InputError(f"its {RANDOM} ({'; '.join(random)})")
        if len(graph.input) != 1:
            names = one_line(", ".join(port.name for port in graph.input))
            raise InputError(f"it has {len(graph.input)} inputs ({names}); a model must have one")
        self._input = graph.input[0]
        self._dtype = helper.tensor_dtype_to_np_dtype(self._input.type.tensor_type.elem_type)
        require(self._dtype.kind in "fiu", "its input is not numbers")
        self._find_batch_axis()
        self.half_precision = self._dtype == np.float16 or any(
            tensor.data_type == TensorProto.FLOAT16 for tensor in graph.initializer
        )
        self.channels_last = self._reads_channels_last(nodes)

    def _read_metadata(self, metadata: dict[str, str]) -> None:
        if MARK in metadata:
            check_format("it", int(metadata[MARK]), ONNX_FORMAT)
            self.provenance = dict(json.loads(metadata.get(PROVENANCE, "{}")))
            self.class_names = tuple(map(str, json.loads(metadata.get(CLASS_NAMES, "[]")))) or None

    def _choose_output(self) -> ValueInfoProto:
        outputs = self._model.graph.output
        for output in outputs:
            if output.name == LOGITS:
                return output
        if len(outputs) > 1 and "label" not in outputs[0].name:
            first = one_line(outputs[0].name)
            log.info("The model has %d outputs; mantlet uses the first, '%s'.", len(outputs), first)
        return outputs[0]

    def _find_batch_axis(self) -> None:
        """A fixed first axis is a batch only if the output has it too."""
        sizes, output = _sizes(self._input), _sizes(self._output)
        require(sizes, "its input has no declared shape")
        first = sizes[0] or 1
        shared = output[:1] in ([first], [None]) or not output
        self._has_batch = len(sizes) > 1 and (first == 1 or shared)
        self._batch = first if self._has_batch else 1
        self.shape = tuple(sizes[self._has_batch :])

    def _reads_channels_last(self, nodes: list[NodeProto]) -> bool:
        reached = {self._input.name}
        for node in nodes:
            if reached.intersection(node.input):
                if node.op_type == "Transpose" or "Conv" in node.op_type:
                    return attributes_of(node).get("perm") == [0, 3, 1, 2]
                reached.update(node.output)
        return any(name in str(self._model.producer_name) for name in ("tf2onnx", "keras"))

    def trace(self, x: Value) -> tuple[Value | Label, Mapping[Any, Any]]:
        whole = (self._batch, *x.shape[1:]) if self._has_batch else x.shape[1:]
        limits.check_values(whole)
        graph = onnx_file.fold_shapes(self._model, whole).graph
        nodes = onnx_file.running_order(graph, self._output.name)
        self._refuse_unsupported(nodes)
        x = x if self._has_batch else x.reshape(whole)
        tensors: dict[str, Any] = {self._input.name: x}
        if self._dtype.kind != "f":
            tensors[self._input.name] = fn.quantise(x, 1.0, 0, self._dtype)
        self._folded_bytes, self._baked = 0, BakedBatch(self._batch, self._input.name)
        units: dict[str, Any] = {}
        for tensor in graph.initializer:
            with blaming(f"weights '{one_line(tensor.name)}'"):
                tensors[tensor.name] = numpy_helper.to_array(tensor)
        for node in nodes:
            x.tracer.stem = one_line(node.output[0])
            with blaming(f"{one_line(node.op_type)} at '{name_of(node)}'"):
                missing = [name for name in node.input if name and name not in tensors]
                require(not missing, f"nothing computes its input {missing}")
                inputs = [tensors.get(name) for name in node.input]
                scales = [units.get(name) for name in node.input if name]
                results = self._convert(node, inputs, next(iter(scales), None))
                results = results if isinstance(results, list) else [results]
                units[node.output[0]] = unit_after(node.op_type, inputs, scales, results[0])
            tensors.update((name, v) for name, v in zip(node.output, results, strict=False) if name)
        known = {name for node in self._model.graph.node for name in node.output}
        return tensors.get(self._output.name), {n: v for n, v in tensors.items() if n in known}  # type: ignore[return-value]

    def _refuse_unsupported(self, nodes: list[NodeProto]) -> None:
        computed, unsupported = {self._input.name}, []
        for node in nodes:
            has_body = any(attribute.HasField("g") for attribute in node.attribute)
            if has_body or computed.intersection(node.input):
                if node.op_type not in ("Shape", "Size"):
                    computed.update(node.output)
                if kind_of(node) not in CONVERTERS:
                    unsupported.append((kind_of(node), name_of(node)))
        refuse_unsupported(unsupported)

    def _convert(self, node: NodeProto, inputs: list[Any], unit: Any) -> Any:
        kind, attributes = kind_of(node), attributes_of(node)
        if kind == "Constant" and "value" in attributes:
            return numpy_helper.to_array(attributes["value"])
        if kind in _KEEP_LABELS and isinstance(inputs[0], Label):
            return inputs[0]
        if kind == "Identity" and isinstance(inputs[0], np.ndarray):
            return inputs[0]
        if not any(isinstance(operand, Value | Label) for operand in inputs):
            return self._fold(node, inputs)
        if kind != "Gather" and "Extractor" not in kind:
            require(not any(isinstance(v, Label) for v in inputs), "it computes with the label")
        call = Call(attributes, onnx_file.opset_of(self._model), len(node.output), unit)
        if self._batch > 1:
            return self._baked.convert(CONVERTERS[kind], call, node, inputs)
        return CONVERTERS[kind](call, *inputs)

    def _fold(self, node: NodeProto, inputs: list[Any]) -> list[Any]:
        """Run a node on constants, such as one that dequantises or transposes weights."""
        named = {name: value for name, value in zip(node.input, inputs, strict=True) if name}
        outputs = [ValueInfoProto(name=name) for name in node.output if name]
        stored = [numpy_helper.from_array(value, name) for name, value in named.items()]
        model = helper.make_model(
            helper.make_graph([node], "constant", [], outputs, stored),
            opset_imports=self._model.opset_import,
            ir_version=self._model.ir_version,
        )
        session = open_session(model.SerializeToString(), optimise=False, threads=1)
        for output in session.get_outputs():
            self._folded_bytes += 4 * math.prod(s for s in output.shape if isinstance(s, int))
        limits.check_bytes("working out its constants", self._folded_bytes)
        return list(session.run(None, {}))

    def runtime(self, *inner: Any) -> Runtime:
        names = [self._output.name, *inner]
        outputs = self._model.graph.output
        count, given = len(outputs), {output.name for output in outputs}
        outputs.extend(ValueInfoProto(name=name) for name in inner if name not in given)
        try:
            session = open_session(self._model.SerializeToString(), optimise=not inner)
        finally:
            del outputs[count:]

        def run_batch(batch: NDArray) -> list[Any]:
            return session.run(names, {self._input.name: batch if self._has_batch else batch[0]})

        # A free batch axis gets one sample, as on a device: it is often not really free.
        return lambda x: in_batches(run_batch, as_type(x, self._dtype), self._batch)
