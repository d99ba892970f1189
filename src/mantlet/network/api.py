"""The ways in: whatever the user has -> a Network or a PyTorch module."""

from __future__ import annotations

import copy
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mantlet.data.dataset import Dataset, Domain
from mantlet.errors import CheckError, InputError, blaming, one_line
from mantlet.network import ops
from mantlet.network.fit import match_classes
from mantlet.network.graph import INPUT, Network
from mantlet.network.importing import Imported, import_source
from mantlet.network.inputs import FreeShapeError, Numbers, Preprocessing, find_layout
from mantlet.network.readers.formats import format_of
from mantlet.network.readers.source import RANDOM, Source
from mantlet.network.readers.value import Tracer
from mantlet.network.simplify import simplify

if TYPE_CHECKING:
    from torch import Tensor, nn

    from mantlet.network.readers.user_module import UserModule
    from mantlet.network.torch_module import NetworkModule


def to_module(network: Network, trainable: bool = False) -> NetworkModule:
    from mantlet.network.torch_module import NetworkModule

    return NetworkModule(network, trainable)


def load(
    path: str | Path, scale: Numbers = None, mean: Numbers = None, std: Numbers = None
) -> nn.Module:
    """A model file as a frozen module: pixels in [0, 1], channels first, in; raw scores out.

    The model itself is fed (pixel * scale - mean) / std.
    """
    from mantlet.network.torch_module import AnySizeModule

    preprocessing = Preprocessing.of(scale, mean, std)

    def read(domain: Domain | None) -> Network:
        return _import(Path(path), domain, preprocessing).network

    try:
        network = read(None)
    except FreeShapeError:
        return AnySizeModule(read)
    # A flat row that could be a colour image: its order depends on the shape that it comes in.
    size, *rest = network.input_shape
    side = math.isqrt(size // 3)
    return (
        AnySizeModule(read) if not rest and side > 8 and size == 3 * side**2 else to_module(network)
    )


def import_file(
    path: str | Path,
    dataset: Dataset | None = None,
    *,
    scale: Numbers = None,
    mean: Numbers = None,
    std: Numbers = None,
) -> Imported:
    """As `read_network`, and keeps the means to run the untouched file."""
    imported = _import(Path(path), _domain(dataset), Preprocessing.of(scale, mean, std))
    return replace(imported, network=_with_classes(imported.network, dataset))


def _domain(dataset: Dataset | None) -> Domain | None:
    return None if dataset is None else dataset.domain


def _import(path: Path, domain: Domain | None, preprocessing: Preprocessing) -> Imported:
    with naming(path):
        return import_source(_open(path), domain, preprocessing)


@contextmanager
def naming(model: object) -> Iterator[None]:
    try:
        yield
    except (InputError, CheckError) as error:
        raise type(error)(f"{one_line(model, 1000)}: {error}") from error


def _open(path: Path) -> Source:
    try:
        kind = format_of(path)
    except OSError as error:
        raise InputError(f"it cannot be opened: {error.strerror}") from error
    if kind == "pt2":
        from mantlet.network.readers.pt2 import read_pt2

        return read_pt2(path)
    if kind == "tflite":
        from mantlet.network.readers.tflite_source import TfliteSource

        with blaming("it is damaged or cut short"):
            return TfliteSource(path.read_bytes())
    with blaming("it is damaged"):
        from mantlet.network.readers.onnx_file import read_proto
        from mantlet.network.readers.onnx_source import OnnxSource

        return OnnxSource(read_proto(path))


def read_network(
    model: Any,
    dataset: Dataset | None = None,
    *,
    scale: Numbers = None,
    mean: Numbers = None,
    std: Numbers = None,
) -> Network:
    """`model` is a path, a Network, an nn.Module or a ModelProto. A dataset shapes the input."""
    if isinstance(model, str | os.PathLike):
        return import_file(Path(model), dataset, scale=scale, mean=mean, std=std).network
    preprocessing, domain = Preprocessing.of(scale, mean, std), _domain(dataset)
    if is_proto(model):
        from mantlet.network.readers.onnx_source import OnnxSource

        with blaming("the model is damaged"):
            source = OnnxSource(copy.deepcopy(model))
        return _with_classes(import_source(source, domain, preprocessing).network, dataset)
    if _is_users_own(model):
        return _with_classes(
            _exported(_wrapped(model, domain, preprocessing), domain, preprocessing), dataset
        )
    network = model if isinstance(model, Network) else model.to_network()
    return _with_classes(_refitted(network, domain, preprocessing), dataset)


def read_with_data(
    model: Any,
    dataset: Dataset,
    *,
    scale: Numbers = None,
    mean: Numbers = None,
    std: Numbers = None,
) -> tuple[Network, Dataset]:
    """`read_network`, and the data with its labels numbered as the model's classes."""
    network = read_network(model, dataset, scale=scale, mean=mean, std=std)
    return network, match_classes(network, dataset)


def as_module(
    model: Any,
    dataset: Dataset | None = None,
    *,
    scale: Numbers = None,
    mean: Numbers = None,
    std: Numbers = None,
    allow_random: bool = False,
) -> nn.Module:
    """A frozen module of the caller's own, from the dataset's samples to raw scores.

    A user's own module is copied and wrapped, not exported, so it may hold any operator. One with
    random outputs is refused, unless `allow_random`; the result's `is_random` then says so.
    """
    if _is_users_own(model):
        return _wrapped(model, _domain(dataset), Preprocessing.of(scale, mean, std), allow_random)
    return to_module(read_network(model, dataset, scale=scale, mean=mean, std=std))


def interval_bounds(
    model: Network | NetworkModule, low: Tensor, high: Tensor
) -> dict[str, ops.Box]:
    """Bounds on every node's output for batches of inputs in [low, high], in `low`'s precision.

    They hold in exact arithmetic: no margin is added for rounding.
    """
    module = to_module(model).to(low.dtype) if isinstance(model, Network) else model
    return module.bounds(low, high)


def is_proto(model: Any) -> bool:
    return type(model).__name__ == "ModelProto"  # by name, to spare the import of onnx


def _is_users_own(model: Any) -> bool:
    if isinstance(model, str | os.PathLike | Network) or is_proto(model):
        return False
    from torch import nn

    from mantlet.network.torch_module import NetworkModule

    if not isinstance(model, nn.Module):
        raise InputError(f"the model must be a file name or an nn.Module: {type(model).__name__}")
    return not isinstance(model, NetworkModule)


def _wrapped(
    module: nn.Module,
    domain: Domain | None,
    preprocessing: Preprocessing,
    allow_random: bool = False,
) -> UserModule:
    from mantlet.network.readers.user_module import UserModule

    if domain is None:
        raise InputError("an nn.Module does not say what shape it takes: give data with it")
    wrapped = UserModule(module, domain, preprocessing)
    if wrapped.is_random and not allow_random:
        raise InputError(f"the model's {RANDOM}")
    return wrapped


def _exported(wrapped: UserModule, domain: Domain | None, preprocessing: Preprocessing) -> Network:
    from mantlet.network.readers.torch_export import export
    from mantlet.network.readers.user_module import Scores

    if any(weight.element_size() > 4 for weight in wrapped.parameters()):
        wrapped.float()  # onnxruntime has no convolution in double precision
    with naming(type(wrapped.scores.module).__name__):
        source = export(Scores(wrapped.scores.module), wrapped.fed(wrapped.probes))
        source.channels_last = wrapped.layout.channels_last
        return import_source(source, domain, preprocessing).network


def _refitted(network: Network, domain: Domain | None, preprocessing: Preprocessing) -> Network:
    """With preprocessing and the data's shape in front."""
    layout = find_layout(network.input_shape, False, domain) if domain else None
    shape = layout.ours if layout else network.input_shape
    if shape == network.input_shape and preprocessing.changes_nothing:
        return network
    tracer = Tracer(shape)
    tracer.stem = "preprocess"
    x = tracer.input().affine(**preprocessing.affine(layout.seen if layout else shape).arrays())
    names = {INPUT: (layout.feed(x) if layout else x).laid_out(network.input_shape)}
    for node in network.nodes:
        names[node.name] = tracer.add(node.op, *map(names.__getitem__, node.inputs), name=node.name)
    return simplify(tracer.network(network.class_names, network.provenance))


def _with_classes(network: Network, dataset: Dataset | None) -> Network:
    names = dataset.class_names if dataset else None
    if names and not network.class_names and len(names) == network.classes:
        return replace(network, class_names=names)
    return network
