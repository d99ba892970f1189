"""What a compiled folder says about itself, and reading one back."""

import io
import json
import secrets
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from mantlet.data.dataset import Domain
from mantlet.errors import InputError
from mantlet.masking import gadgets
from mantlet.masking.coding import InputCoding
from mantlet.masking.integer_model import Fidelity, IntegerModel
from mantlet.masking.lowering import Model
from mantlet.masking.plan import Options, Plan
from mantlet.masking.program import STEP_KINDS, Axis, Grid, Program
from mantlet.network import read_guarded, read_network, to_onnx
from mantlet.packing import packed, unpacked
from mantlet.results import JSON_FORMAT, check_format, to_json

RECORD, REFERENCE = "firmware.json", "reference.npz"
_STORED_TYPES = STEP_KINDS | gadgets.KINDS | {kind.__name__: kind for kind in (Axis, Grid, Domain)}


@dataclass(frozen=True)
class Symbols:
    """What the leak test needs to find in firmware.elf."""

    weights: tuple[str, ...]
    key: str | None
    pool: str | None
    layers: Mapping[str, str]
    gadgets: Mapping[str, str]


@dataclass(frozen=True)
class Firmware:
    target: str
    device: str | None
    name: str
    masked: bool
    public_input: bool
    weights: str
    cautions: tuple[str, ...]
    """What the chosen options give away."""
    inputs: int
    input_levels: int
    parameters: int
    approximation: str | None
    fidelity: Fidelity
    ram_bytes: int
    """Static; the stack comes on top."""
    flash_bytes: int
    stack_bytes: int
    device_ram_bytes: int | None
    device_flash_bytes: int | None
    instructions: int
    """Of one inference, estimated. For this and what follows, a host build gives a Cortex-M4's."""
    generator_instructions: int
    cycles: int
    random_words: int
    symbols: Symbols
    guarded: bool = False
    """Whether it holds a detector."""


@dataclass(frozen=True)
class Compiled:
    folder: Path
    firmware: Firmware
    model: IntegerModel

    def share_positions(self) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """Where each weight's two shares lie in the weight objects, joined end to end."""
        firmware = self.firmware
        options = Options.checked(firmware.target, firmware.device, weights=firmware.weights)
        plan = Plan(self.model.program, options)
        tiles = np.arange(sum(bank.stored for bank in plan.banks))[:, None] * plan.tile_words
        tile = plan.layout.tile
        first, second = ([tile.place(row, n) for row in range(tile.rows)] for n in (0, 1))
        return (tiles + first).ravel(), (tiles + second).ravel()


def write_records(folder: Path, firmware: Firmware, model: IntegerModel) -> None:
    """The reference holds the integer and float models, as two XOR shares of one archive."""
    (folder / RECORD).write_text(to_json(firmware))
    onnx = model.guarded.to_onnx() if model.guarded else to_onnx(model.network)
    arrays = {"onnx": np.frombuffer(onnx.SerializeToString(), np.uint8)}
    program, outputs = model.program, (model.program.scores, model.program.flag)
    contents = {
        "domain": model.domain,
        "program": (program.sizes[0], program.levels, tuple(program.steps), *outputs),
        "class_names": model.class_names,
        "examples": model.examples,
    }
    name_of = attrgetter("__name__")
    index = json.dumps({key: packed(value, arrays, name_of) for key, value in contents.items()})
    archive = io.BytesIO()
    np.savez(archive, index=np.array(index), allow_pickle=False, **arrays)
    plain = np.frombuffer(archive.getbuffer(), np.uint8)
    mask = np.frombuffer(secrets.token_bytes(len(plain)), np.uint8)
    np.savez(folder / REFERENCE, share0=plain ^ mask, share1=mask)


def open_compiled(folder: str | Path) -> Compiled:
    folder = Path(folder)
    if not (folder / RECORD).is_file():
        inner = ", ".join(str(path.parent) for path in sorted(folder.glob(f"firmware/*/{RECORD}")))
        cause = f"it has no {RECORD}" if folder.is_dir() else "there is no such folder"
        raise InputError(
            f"{folder} is not a compiled folder: {cause}" + (inner and f"; try {inner}")
        )
    try:
        record = json.loads((folder / RECORD).read_text())
        check_format(folder, record.pop("mantlet_format"), JSON_FORMAT)
        record |= {
            "fidelity": Fidelity(**record["fidelity"]),
            "cautions": tuple(record["cautions"]),
        }
        symbols = record["symbols"] | {"weights": tuple(record["symbols"]["weights"])}
        firmware = Firmware(**record | {"symbols": Symbols(**symbols)})
        return Compiled(folder, firmware, _read_model(folder / REFERENCE, firmware))
    except InputError:
        raise
    except (OSError, EOFError, ValueError, KeyError, TypeError, zipfile.BadZipFile) as error:
        raise InputError(f"{folder} is damaged ({error}); compile it again") from error


def _read_model(path: Path, firmware: Firmware) -> IntegerModel:
    with np.load(path) as shares, np.load(io.BytesIO(shares["share0"] ^ shares["share1"])) as plain:
        arrays = dict(plain)
    index, kind_of = json.loads(str(arrays["index"])), _STORED_TYPES.__getitem__
    stored = {key: unpacked(value, arrays, kind_of) for key, value in index.items()}

    def read_float_model() -> Model:
        import onnx

        proto = onnx.load_from_string(arrays["onnx"].tobytes())
        return read_guarded(proto) or read_network(proto)

    return IntegerModel(
        read_float_model,
        InputCoding(stored["domain"]),
        Program(*stored["program"]),
        stored["class_names"],
        firmware.approximation,
        firmware.fidelity,
        stored["examples"],
    )
