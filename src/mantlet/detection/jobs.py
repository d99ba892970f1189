"""Cuts a guarded model into stages of inference and jobs of detection, each runnable alone."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mantlet.network import INPUT, Guarded, Network, Node
from mantlet.network.graph import needed
from mantlet.network.onnx_writer import part_to_onnx
from mantlet.network.ops import Shape
from mantlet.network.runner import open_session

Values = Mapping[str, Any]
Engine = Callable[["Piece"], Callable[[Values], Values]]
"""Makes a piece ready to run: from values by name, to its outputs by name."""


@dataclass(frozen=True, eq=False)
class Piece:
    nodes: tuple[Node, ...]
    shapes: dict[str, Shape]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


@dataclass(frozen=True)
class Stage:
    layers: Piece
    jobs: tuple[Piece, ...]
    """Those that can start once it is done. A job may also read what an earlier job gives."""


def stages(guarded: Guarded) -> list[Stage]:
    """A job for each alarm. A derived model runs with the first invariant that needs it."""
    layers, detector = guarded.classifier.nodes, guarded.detector
    depth = {INPUT: 0} | {node.name: place for place, node in enumerate(layers, 1)}
    needs = {alarm: needed(detector, [alarm]) for alarm in guarded.alarms}
    ready = {a: max(depth.get(name, 0) for name in _read(needs[a])) for a in guarded.alarms}
    taken: set[Node] = set()
    result, done = [], 0
    for end in sorted({*ready.values(), len(layers)}):
        jobs = []
        for alarm in (alarm for alarm in guarded.alarms if ready[alarm] == end):
            own = [node for node in needs[alarm] if node not in taken]
            taken.update(own)
            jobs.append(_piece(guarded.joint, own))
        result.append(Stage(_piece(guarded.joint, layers[done:end]), tuple(jobs)))
        done = end
    return result


def _read(nodes: Iterable[Node]) -> dict[str, None]:
    return dict.fromkeys(name for node in nodes for name in node.inputs)


def _piece(whole: Network, nodes: Sequence[Node]) -> Piece:
    own = {node.name for node in nodes}
    wanted = _read(node for node in whole.nodes if node.name not in own)
    inputs = tuple(name for name in _read(nodes) if name not in own)
    outputs = tuple(node.name for node in nodes if node.name in wanted)
    return Piece(tuple(nodes), whole.shapes, inputs, outputs)


def on_onnxruntime(piece: Piece) -> Callable[[Values], Values]:
    """On one thread, and without Python's lock."""
    if not piece.nodes:
        return lambda values: {}
    model = part_to_onnx(piece.nodes, piece.shapes, piece.inputs, piece.outputs)
    session = open_session(model.SerializeToString(), threads=1)
    inputs, outputs = piece.inputs, list(piece.outputs)

    def run(values: Values) -> Values:
        found = session.run(outputs, {name: values[name] for name in inputs})
        return dict(zip(outputs, found, strict=True))

    return run


def on_pytorch(device: Any, piece: Piece) -> Callable[[Values], Values]:
    """On a GPU each piece has its own CUDA stream, so that jobs overlap with inference.

    A piece returns only when its stream is idle. Any other stream may then read its outputs, and
    its inputs may be freed.
    """
    import torch

    from mantlet.network.torch_module import Layer

    steps = [(node, Layer(node.op, trainable=False).to(device)) for node in piece.nodes]
    stream = torch.cuda.Stream(device) if device.type == "cuda" else None
    if stream:
        torch.cuda.synchronize(device)  # the weights came on the default stream

    def run(given: Values) -> Values:
        with torch.inference_mode(), torch.cuda.stream(stream):
            values = {name: torch.as_tensor(given[name], device=device) for name in piece.inputs}
            for node, layer in steps:
                values[node.name] = layer(*(values[name] for name in node.inputs))
        if stream:
            stream.synchronize()
        return {name: values[name] for name in piece.outputs}

    return run
