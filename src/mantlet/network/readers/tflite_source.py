"""Traces a TFLite model, and runs it with LiteRT's reference kernels for comparison."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from numpy.typing import NDArray

from mantlet.errors import InputError, blaming, one_line
from mantlet.network import limits
from mantlet.network.ops.base import require
from mantlet.network.readers import functions as fn
from mantlet.network.readers import litert
from mantlet.network.readers.source import (
    Label,
    Runtime,
    Source,
    as_type,
    batched,
    by_sample,
    refuse_unsupported,
)
from mantlet.network.readers.tflite_ops import CONVERTERS, FUSED
from mantlet.network.readers.tflite_rounding import accumulator, input_rounding
from mantlet.network.readers.value import Value

_OPERATORS = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
_TYPES = {
    getattr(schema.TensorType, name.upper()): np.dtype(name)
    for name in ("float16", "float32", "float64", "int8", "uint8", "int16", "int32", "int64")
}


def _name(tensor: Any) -> str:
    return one_line((tensor.name or b"").decode(errors="replace"))


def _shape(tensor: Any) -> tuple[int, ...]:
    shape = () if tensor.shape is None else tuple(map(int, tensor.shape))
    require(all(size >= 0 for size in shape), f"tensor '{_name(tensor)}' has a negative size")
    return shape


def _dtype(tensor: Any) -> np.dtype:
    require(tensor.type in _TYPES, f"tensor '{_name(tensor)}' has an unsupported type")
    return _TYPES[tensor.type]


def _coding(tensor: Any) -> tuple[NDArray, NDArray] | None:
    """The scale and zero point of a quantised tensor, ready to broadcast."""
    given = tensor.quantization
    if _dtype(tensor).kind == "f" or given is None or given.scale is None or not len(given.scale):
        return None
    rank = len(_shape(tensor))
    shape = (-1,) + (1,) * (rank - 1 - given.quantizedDimension) if len(given.scale) > 1 else ()
    zero = np.zeros(len(given.scale)) if given.zeroPoint is None else given.zeroPoint
    return np.reshape(given.scale.astype("f8"), shape), np.reshape(zero.astype("f8"), shape)


def _real(stored: NDArray, tensor: Any) -> NDArray:
    coding = _coding(tensor)
    return stored if coding is None else (stored - coding[1]) * coding[0]


def _as_stored(x: Any, tensor: Any, exact: Any = None) -> Any:
    """What is left of a computed value once it is held in `tensor`."""
    coding = _coding(tensor)
    if not isinstance(x, Value) or _dtype(tensor).kind == "f":
        return x
    require(coding or _dtype(tensor).itemsize < 4, "it computes with plain integers")
    scale, zero = coding or (1.0, 0)
    return fn.quantise(x, scale, zero, _dtype(tensor), exact)


class TfliteSource(Source):
    runtime_name = "LiteRT"
    channels_last = True

    def __init__(self, content: bytes) -> None:
        self._content = content
        self._model = schema.ModelT.InitFromPackedBuf(content, 0)
        self._graph = graph = self._model.subgraphs[0]
        limits.check_nodes(len(graph.operators))
        if len(graph.inputs) != 1:
            raise InputError(f"it has {len(graph.inputs)} inputs; a model must have one")
        self._input, self._output = int(graph.inputs[0]), int(graph.outputs[0])
        self._whole = _shape(graph.tensors[self._input])
        limits.check_values(self._whole)
        output = _shape(graph.tensors[self._output])
        has_batch = len(self._whole) > 1 and self._whole[:1] in ((1,), output[:1])
        self._batch = self._whole[0] if has_batch else 1
        self.shape = self._whole[has_batch:]

    def _kind(self, operator: Any) -> str:
        code = self._model.operatorCodes[operator.opcodeIndex]
        if code.customCode:
            return str(code.customCode.decode(errors="replace"))
        return _OPERATORS.get(max(code.builtinCode, code.deprecatedBuiltinCode), "unknown")

    def trace(self, x: Value) -> tuple[Value | Label, Mapping[Any, Any]]:
        table = self._graph.tensors
        nodes = [(self._kind(op), _name(table[op.outputs[0]]), op) for op in self._graph.operators]
        refuse_unsupported([(kind, name) for kind, name, _ in nodes if kind not in CONVERTERS])
        x = x.reshape((self._whole[0] // self._batch, *self._whole[1:]))
        x.tracer.stem = "quantised_input"
        values: dict[int, Any] = {self._input: _as_stored(x, table[self._input])}
        self._stored_bytes = 0
        for kind, name, operator in nodes:
            x.tracer.stem = name.split(";")[0] or None  # fused operators join their names
            with blaming(f"{kind} at '{name}'"):
                inputs: list[Any] = [
                    values[i] if i in values else self._stored(i) for i in operator.inputs
                ]
                codings = [_coding(table[i]) for i in (*operator.inputs[:2], operator.outputs[0])]
                if rounding := input_rounding(kind, operator.builtinOptions, codings):
                    inputs[0] = inputs[0].map(rounding)
                results = self._convert(kind, operator, inputs)
                exact = accumulator(kind, operator.builtinOptions, inputs, results[0], codings)
                for index, result in zip(operator.outputs, results, strict=True):
                    values[int(index)] = _as_stored(result, table[index], exact)
        return values.get(self._output), values  # type: ignore[return-value]

    def _convert(self, kind: str, operator: Any, inputs: list[Any]) -> list[Any]:
        options = operator.builtinOptions
        if kind == "RESHAPE" and self._batch > 1:
            first, *rest = _shape(self._graph.tensors[operator.outputs[0]])
            inputs = [inputs[0], np.array([first // self._batch, *rest])]
        result = CONVERTERS[kind](options, *inputs)
        if isinstance(result, list):
            return result
        if isinstance(result, np.generic):
            return [np.asarray(result)]
        return [FUSED[getattr(options, "fusedActivationFunction", 0)](result)]

    def _stored(self, index: int) -> NDArray | None:
        if index < 0:
            return None
        tensor = self._graph.tensors[index]
        require(tensor.sparsity is None, "sparse weights are not supported")
        buffer, shape = self._model.buffers[tensor.buffer], _shape(tensor)
        data = buffer.data
        if buffer.offset > 1:  # after the flatbuffer
            data = self._content[buffer.offset : buffer.offset + buffer.size]
        require(data is not None or 0 in shape, f"nothing computes its input '{_name(tensor)}'")
        self._stored_bytes += 4 * math.prod(shape)
        limits.check_bytes("as float32 the model", self._stored_bytes)
        stored = np.frombuffer(b"" if data is None else data, _dtype(tensor))
        return _real(stored.reshape(shape), tensor)

    def runtime(self, *inner: Any) -> Runtime:
        table, wanted = self._graph.tensors, (self._output, *inner)
        scale, zero = _coding(table[self._input]) or (1, 0)
        invoke = litert.run_apart if inner else litert.run_here

        def run(x: NDArray) -> list[NDArray]:
            codes = as_type(x / np.float32(scale), _dtype(table[self._input]), zero)
            results = invoke(self._content, batched(codes, self._batch), wanted)
            reals = (_real(stack, table[i]) for i, stack in zip(wanted, results, strict=True))
            return [by_sample(stack, self._batch)[: len(x)] for stack in reals]

        return run
