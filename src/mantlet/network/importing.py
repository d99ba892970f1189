"""A model file -> a checked Network."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mantlet.data.dataset import Domain
from mantlet.errors import InputError, blaming, one_line
from mantlet.network import head, limits, ops, self_check
from mantlet.network.graph import Network
from mantlet.network.inputs import Preprocessing, find_layout
from mantlet.network.readers.source import Label, Source
from mantlet.network.readers.value import Tracer, Value
from mantlet.network.runner import Runner, as_batch
from mantlet.network.simplify import simplify
from mantlet.progress import log


@dataclass(frozen=True)
class Imported:
    network: Network
    original: Callable[[NDArray], NDArray]
    """Samples -> the untouched model's final scores under its own runtime; one-hot for a label."""


def import_source(source: Source, domain: Domain | None, preprocessing: Preprocessing) -> Imported:
    layout = find_layout(source.shape, source.channels_last, domain)
    preprocess = preprocessing.affine(layout.seen)
    tracer = Tracer(layout.ours)
    tracer.stem = "preprocess"
    with blaming("it cannot be read"), np.errstate(all="ignore"):
        output, tensors = source.trace(
            layout.feed(tracer.input().affine(preprocess.scale, preprocess.shift))
        )
        scores = _scores(tracer, output)
        network = simplify(tracer.network(_class_names(source, output), source.provenance))
    _check_weights(network)
    threshold = _threshold(tracer, output)

    def as_theirs(x: NDArray) -> NDArray:
        x = as_batch(np.asarray(x, np.float32), layout.ours)
        return layout.feed(x * np.float32(preprocess.scale) + np.float32(preprocess.shift))

    x = self_check.probes(layout.ours, domain, preprocess)
    key, scale, shift = _find_scores(tracer, scores, tensors)
    with blaming(f"{source.runtime_name} cannot run it"):
        final, inner = source.runtime(key)(as_theirs(x))
        inner = inner * scale + shift
        final = _as_scores(final, output, threshold)
        ours = Runner(network)(x)
    inner = np.hstack([np.zeros_like(inner), inner]) if inner.shape[1] == 1 else inner
    last, rounded = network.nodes[-1].op, source.half_precision or self_check.rounds(network)
    step = last.scale if isinstance(last, ops.Quantize) else 0
    self_check.compare(ours, inner, source.runtime_name, rounded, step)
    self_check.compare_labels(inner, final, source.runtime_name)
    runtime = cache(source.runtime)
    return Imported(network, lambda x: _as_scores(runtime()(as_theirs(x))[0], output, threshold))


def _scores(tracer: Tracer, output: Value | Label | None) -> str:
    """End the traced graph at one raw score a class. Returns the node that holds the file's."""
    value = output.scores if isinstance(output, Label) else output
    if not isinstance(value, Value):
        raise ValueError("its output does not depend on its input")
    if value.size not in value.shape and value.shape:
        raise ValueError(
            f"its output has shape {ops.show_shape(value.shape)} for one sample, "
            "but a classifier gives one score a class"
        )
    scores = head.unsquashed(tracer.nodes, value.node)
    size = math.prod(tracer.shape(scores))
    flat = tracer.add(ops.Reshape((size,)), scores, name="scores")
    if size == 1:
        if scores == value.node:
            log.info("The model has one output: mantlet reads a value above 0 as class 1.")
        head.add_second_class(tracer, flat)
    return scores


def _threshold(tracer: Tracer, output: Value | Label) -> float:
    """Where a lone output changes class."""
    name = output.node if isinstance(output, Value) else ""
    while name in tracer.nodes and head.keeps_order(tracer.nodes[name].op):
        name = tracer.nodes[name].inputs[0]
    return 0.5 if name in tracer.nodes and isinstance(tracer.nodes[name].op, ops.Sigmoid) else 0.0


def _find_scores(tracer: Tracer, name: str, tensors: Mapping[Any, Any]) -> tuple[Any, Any, Any]:
    """The file's tensor that holds the scores, and the scale and shift between the two."""
    keys = {v.node: key for key, v in tensors.items() if isinstance(v, Value) and v.in_order}
    scale, shift = 1.0, 0.0
    while name not in keys:
        node = tracer.nodes.get(name)
        if node is None or not isinstance(node.op, ops.Reshape | ops.Affine):
            raise InputError("its scores cannot be found among its tensors")
        if isinstance(node.op, ops.Affine):
            scale, shift = scale * node.op.scale.ravel(), scale * node.op.shift.ravel() + shift
        name = node.inputs[0]
    return keys[name], scale, shift


def _as_scores(final: NDArray, output: Value | Label, threshold: float) -> NDArray:
    if isinstance(output, Label):
        classes = output.classes or range(output.scores.size)
        return (final.astype(str) == np.array([str(name) for name in classes])).astype(np.float32)
    final = final.astype(np.float32)
    return np.hstack([np.full_like(final, threshold), final]) if final.shape[1] == 1 else final


def _class_names(source: Source, output: Value | Label) -> tuple[str, ...] | None:
    if isinstance(output, Label) and output.classes:
        plain = output.classes == tuple(range(len(output.classes)))
        return None if plain else tuple(map(str, output.classes))
    return source.class_names


def _check_weights(network: Network) -> None:
    limits.check_bytes("as float32 it", 4 * network.parameters)
    limits.check_multiplications(network.multiplications)
    for node in network.nodes:
        if not all(np.isfinite(array).all() for array in node.op.arrays().values()):
            raise InputError(f"its weights at '{one_line(node.name)}' hold NaN or infinity")
    if network.class_names and len(network.class_names) != network.classes:
        raise InputError(f"it names {len(network.class_names)} classes and has {network.classes}")
