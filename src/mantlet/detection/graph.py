"""A detector exists only as ONNX nodes: what is fitted and calibrated is what ships."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, TensorProto, helper

from mantlet.network import INPUT, Network, to_onnx
from mantlet.network.onnx_writer import Emitter
from mantlet.network.runner import open_session

SCORE, FLAG = "score", "flag"
_VALUES_A_BATCH = 1 << 20

Formula = Callable[[Emitter], str]
"""Adds nodes that read the network's values, and names a result with a row for each sample."""


@dataclass(frozen=True)
class Detector:
    kind: str
    layers: tuple[str, ...]
    formula: Formula
    """Gives one column, higher for a more suspicious input."""


def values(network: Network, formulas: Sequence[Formula], x: NDArray) -> list[NDArray]:
    """Each formula's result on `x`."""
    model, emitter = to_onnx(network), Emitter(network.shapes)
    names = [emitter.node("Identity", formula(emitter)) for formula in formulas]
    _attach(model, emitter, [helper.make_empty_tensor_value_info(name) for name in names])
    return run(model, network, names, x)


def run(model: ModelProto, network: Network, names: Sequence[str], x: NDArray) -> list[NDArray]:
    """The named outputs of a model that extends `network`."""
    session = open_session(model.SerializeToString())
    size = max(1, _VALUES_A_BATCH // max(map(math.prod, network.shapes.values())))
    batches = (x[start : start + size] for start in range(0, len(x), size))
    parts = [session.run(names, {INPUT: np.ascontiguousarray(batch)}) for batch in batches]
    return [np.concatenate(column) for column in zip(*parts, strict=True)]


def fuse(network: Network, score: Formula, threshold: float, record: Mapping) -> ModelProto:
    """The network's own graph, with the outputs `score` and `flag` after `logits`."""
    provenance = {**network.provenance, "guard": {"threshold": threshold, **record}}
    model, emitter = to_onnx(replace(network, provenance=provenance)), Emitter(network.shapes)
    flat = emitter.node("Reshape", score(emitter), emitter.integers(-1))
    # Not `Greater`: a score that is NaN must raise the flag.
    flag = emitter.node("Not", emitter.node("LessOrEqual", flat, threshold))
    outputs = []
    for source, name, kind in (flat, SCORE, TensorProto.FLOAT), (flag, FLAG, TensorProto.BOOL):
        emitter.nodes.append(helper.make_node("Identity", [source], [name], name))
        outputs.append(helper.make_tensor_value_info(name, kind, ["batch"]))
    _attach(model, emitter, outputs)
    return model


def _attach(model: ModelProto, emitter: Emitter, outputs: Sequence[Any]) -> None:
    model.graph.node.extend(emitter.nodes)
    model.graph.initializer.extend(emitter.constants)
    model.graph.output.extend(outputs)
