"""Reads a `torch.export` archive without `torch.export.load`.

That function unpickles parts of the archive and evaluates its strings as Python. The graph is
JSON and the weights are raw bytes, so this runs them directly, with PyTorch's operators alone.
"""

import json
import math
import operator
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from mantlet.errors import InputError, blaming
from mantlet.network import limits
from mantlet.network.ops.base import require
from mantlet.network.readers.onnx_source import OnnxSource
from mantlet.network.readers.source import RANDOM, TRAINING_MODE, refuse_unsupported
from mantlet.network.readers.torch_export import export
from mantlet.progress import log

_PICKLED = (
    "its weights are pickled (it is from an older PyTorch, or has custom tensors), and mantlet "
    "never unpickles. Save it again with a newer PyTorch, or export it with torch.onnx.export"
)
_DTYPES = dict(enumerate([torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64], 1))
_DTYPES |= {6: torch.half, 7: torch.float, 8: torch.double, 12: torch.bool, 13: torch.bfloat16}
_SIZE_ARITHMETIC = {
    f"_operator.{name}": getattr(operator, name)
    for name in (
        "add",
        "sub",
        "mul",
        "floordiv",
        "mod",
        "truediv",
        "eq",
        "ne",
        "le",
        "ge",
        "lt",
        "gt",
    )
}
_POSITIONAL = 1


def read_pt2(path: Path) -> OnnxSource:
    with blaming("it is damaged"), zipfile.ZipFile(path) as archive:
        limits.check_bytes("unpacked, it", sum(item.file_size for item in archive.infolist()))
        program = Program(archive)
    batch, *shape = program.input_shape
    x = torch.rand(4, *shape, generator=torch.Generator().manual_seed(0))
    return export(program, x, batch)


class Program(nn.Module):
    def __init__(self, archive: zipfile.ZipFile) -> None:
        super().__init__()
        graphs = [n for n in archive.namelist() if Path(n).match("models/*.json")]
        if len(graphs) != 1:
            raise InputError(f"it holds {len(graphs)} exported programs; it must hold one")
        module = json.loads(archive.read(graphs[0]))["graph_module"]
        self._nodes = [n for n in module["graph"]["nodes"] if "assert" not in n["target"]]
        limits.check_nodes(len(self._nodes))
        refuse_unsupported(
            [(n["target"], n.get("name", "")) for n in self._nodes if not _function(n["target"])]
        )
        self._set_for_inference()
        self._read_inputs(module, _stored_tensors(archive, Path(graphs[0])))
        outputs = (spec.get("user_output") for spec in module["signature"]["output_specs"])
        self._output = next(filter(None, outputs))["arg"]

    def _read_inputs(self, module: dict[str, Any], stored: dict[str, Tensor]) -> None:
        self._weights, inputs = {}, []
        for spec in module["signature"]["input_specs"]:
            ((kind, entry),) = spec.items()
            if kind == "user_input":
                inputs.append(entry["arg"]["as_tensor"]["name"])
            elif kind != "constant_input":
                self._weights[entry["arg"]["name"]] = stored[entry[f"{kind}_name"]]
        if len(inputs) != 1:
            raise InputError(f"it has {len(inputs)} inputs; a model must have one")
        self._input = inputs[0]
        described = module["graph"]["tensor_values"][self._input]
        self._dtype, self.input_shape = _DTYPES[described["dtype"]], _sizes(described["sizes"])
        limits.check_values(self.input_shape)

    def _set_for_inference(self) -> None:
        training = False
        for node in self._nodes:
            given = {item["name"]: item["arg"] for item in node["inputs"]}
            for switch in (given[name] for name in ("train", "training") if name in given):
                has_statistics = "as_none" not in given.get("running_mean", {})
                if switch.get("as_bool") and has_statistics:
                    switch["as_bool"], training = False, True
            if any(
                word in node["target"] for word in (".rand", "normal.", "normal_.", "bernoulli")
            ):
                raise InputError(f"its {RANDOM}")
        if training:
            log.warning(TRAINING_MODE)

    def forward(self, x: Tensor) -> Tensor:
        values: dict[str, Any] = self._weights | {self._input: x.to(self._dtype, copy=True)}
        for node in self._nodes:
            given = [(item, _argument(item["arg"], values)) for item in node["inputs"]]
            ordered = [value for item, value in given if item["kind"] == _POSITIONAL]
            named = {item["name"]: value for item, value in given if item["kind"] != _POSITIONAL}
            results = _function(node["target"])(*ordered, **named)
            _store(node["outputs"], results if len(node["outputs"]) > 1 else [results], values)
        return _argument(self._output, values).float()


def _function(target: str) -> Any:
    if target == "torch.ops.aten.sym_size.int":
        return lambda x, axis: int(x.shape[axis])
    parts = target.split(".")
    if parts[:3] != ["torch", "ops", "aten"] or len(parts) != 5:
        return _SIZE_ARITHMETIC.get(target)
    found = getattr(getattr(torch.ops.aten, parts[3], None), parts[4], None)
    schema = getattr(found, "_schema", None)
    # Operators that return no tensor, or take a file name, are there for their side effects.
    computes = (
        schema and "Tensor" in str(schema).partition("->")[2] and "filename" not in str(schema)
    )
    return found if computes else None


def _argument(given: dict[str, Any], values: dict[str, Any]) -> Any:
    ((kind, content),) = given.items()
    match kind:
        case "name" | "as_name":
            return values[content]
        case "as_none" | "as_layout" | "as_memory_format" | "as_device":
            return {"as_device": "cpu", "as_memory_format": torch.contiguous_format}.get(kind)
        case "as_scalar_type":
            return _DTYPES[content]
        case "as_float":
            return float(content)  # infinities are stored as words
    if isinstance(content, list):
        return [_argument(item, values) if isinstance(item, dict) else item for item in content]
    return _argument(content, values) if isinstance(content, dict) else content


def _store(places: list[Any], results: Any, values: dict[str, Any]) -> None:
    for place, result in zip(places, results, strict=False):
        ((kind, content),) = place.items()
        if kind in ("name", "as_name"):
            values[content] = result
        elif isinstance(content, list):
            _store(content, result, values)
        elif isinstance(content, dict):
            _store([content], [result], values)


def _sizes(sizes: list[dict[str, Any]]) -> list[int]:
    """A free size takes the value that it had in the example."""
    return [int(size.get("as_expr", {}).get("hint", size)["as_int"]) for size in sizes]


def _stored_tensors(archive: zipfile.ZipFile, graph: Path) -> dict[str, Tensor]:
    tensors, total = {}, 0
    for kind in ("weights", "constants"):
        folder = (graph.parents[1] / "data" / kind).as_posix()
        listing = f"{folder}/{graph.stem}_{kind}_config.json"
        if listing not in archive.namelist():
            raise InputError(_PICKLED)
        for name, entry in json.loads(archive.read(listing))["config"].items():
            if entry["use_pickle"]:
                raise InputError(_PICKLED)
            meta = entry["tensor_meta"]
            sizes, dtype = _sizes(meta["sizes"]), _DTYPES[meta["dtype"]]
            content = bytearray(archive.read(f"{folder}/{entry['path_name']}"))
            total += max(len(content), 4 * math.prod(sizes))
            limits.check_bytes("as float32 it", total)
            require(content or 0 in sizes, f"weights '{name}' are empty")
            flat = (
                torch.frombuffer(content, dtype=dtype) if content else torch.empty(0, dtype=dtype)
            )
            offset = _sizes([meta["storage_offset"]])[0]
            tensors[name] = flat.as_strided(sizes, _sizes(meta["strides"]), offset)
    return tensors
