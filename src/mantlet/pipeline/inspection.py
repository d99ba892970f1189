"""`inspect`: a model's layers and size, and what each stage can do with it."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mantlet import masking
from mantlet.data import Bounds, Domain, load_data
from mantlet.errors import InputError
from mantlet.network import Guarded, Network, read_guarded, read_network


@dataclass(frozen=True)
class Layer:
    name: str
    operator: str
    inputs: tuple[str, ...]
    shape: tuple[int, ...]
    parameters: int


@dataclass(frozen=True)
class Inspection:
    input_shape: tuple[int, ...]
    classes: int
    class_names: tuple[str, ...] | None
    parameters: int
    multiplications: int
    layers: tuple[Layer, ...]
    stages: Mapping[str, str]
    """For each command, a sentence that starts with yes or no."""
    provenance: Mapping[str, object]


def inspect(model: Any, data: Any = None, *, bounds: Bounds = None) -> Inspection:
    """Describes a model file, a compiled folder, a `Network` or an `nn.Module`.

    `data` gives the input's shape where the model leaves it open.
    """
    dataset = None if data is None else load_data(data, bounds=bounds, fitting=False)
    if isinstance(model, str | os.PathLike) and Path(model).is_dir():
        compiled = masking.open_compiled(Path(model))
        network, stages = (
            read_network(compiled.model.network, dataset),
            _of_build(compiled.firmware),
        )
    else:
        network = read_network(model, dataset)
        stages = _of_model(
            network, read_guarded(model, dataset), dataset.domain if dataset else None
        )
    return Inspection(
        input_shape=network.input_shape,
        classes=network.classes,
        class_names=network.class_names,
        parameters=network.parameters,
        multiplications=network.multiplications,
        layers=tuple(
            Layer(node.name, node.op.describe(), node.inputs, node.shape, node.op.parameters)
            for node in network.nodes
        ),
        stages=stages,
        provenance=network.provenance,
    )


def _of_model(network: Network, guarded: Guarded | None, domain: Domain | None) -> dict[str, str]:
    learns = any(node.op.learned for node in network.nodes)
    stages = {
        "predict": "yes",
        "evaluate": "yes",
        "train": "yes, with --from" if learns else "no: it has no weights",
        "guard": "yes, and it is guarded already" if guarded else "yes",
    }
    stages["compile"] = _of_compiling(guarded or network, domain)
    # `harden` fits a detector of its own.
    if (_of_compiling(network, domain) if guarded else stages["compile"]).startswith("no"):
        return stages | {"harden": "no: it does not compile"}
    return stages | {"harden": "yes" if learns else stages["train"]}


def _of_compiling(model: Network | Guarded, domain: Domain | None) -> str:
    try:
        needs = masking.footprint(model, "cortex-m4", None, domain)
    except InputError as error:
        return f"no: {error}"
    ram, flash = (math.ceil(size / 1024) for size in (needs.ram_bytes, needs.flash_bytes))
    return f"yes: masked, at most {ram:,} KB of RAM and {flash:,} KB of flash on a Cortex-M4"


def _of_build(firmware: masking.Firmware) -> dict[str, str]:
    kind = "a masked" if firmware.masked else "an unmasked"
    return {
        "predict": f"yes, with the integer model of {kind} {firmware.target} build"
        + ", and its flag" * firmware.guarded,
        "evaluate": "yes",
        "leakage": "no: it needs a Cortex-M build" if firmware.target == "host" else "yes",
    }
