"""The file from which a killed run resumes: arrays and JSON in a zip, with no pickle."""

import hashlib
import json
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from mantlet.errors import InputError
from mantlet.output import MARK, new_file
from mantlet.results import check_format

STATE_FORMAT = 1


def digest_of(settings: object, arrays: Iterable[NDArray]) -> str:
    digest = hashlib.sha256(repr(settings).encode())
    for array in arrays:
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()[:12]


def state_path(beside: Path, digest: str) -> Path:
    """Named after the job, so that no other job resumes from it or overwrites it."""
    return beside.with_name(f"{beside.name}.{digest}.checkpoint")


def save_state(path: Path, state: Any) -> None:
    """`state` is what JSON holds, with tensors anywhere in it."""
    arrays: dict[str, Any] = {MARK: STATE_FORMAT}

    def set_aside(tensor: torch.Tensor) -> dict[str, str]:
        arrays[name := f"tensor{len(arrays)}"] = tensor.detach().cpu().numpy()
        return {"tensor": name}

    arrays["state"] = json.dumps(state, default=set_aside)
    with new_file(path) as scratch, scratch.open("wb") as file:
        np.savez(file, **arrays)


def load_state(path: Path) -> Any:
    def restore(found: dict[str, Any]) -> Any:
        return torch.from_numpy(arrays[found["tensor"]]) if list(found) == ["tensor"] else found

    try:
        with path.open("rb") as file, np.load(file) as arrays:
            check_format(path, int(arrays[MARK]), STATE_FORMAT)
            return json.loads(str(arrays["state"]), object_hook=restore)
    except InputError:
        raise
    except (zipfile.BadZipFile, ValueError, KeyError, EOFError) as error:
        raise InputError(f"{path} is damaged: delete it to start the run again") from error
