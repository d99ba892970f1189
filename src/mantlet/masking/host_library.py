"""Calls a host build from Python."""

import ctypes
import secrets
from pathlib import Path

import numpy as np
from numpy.typing import NDArray


class HostLibrary:
    def __init__(self, path: Path, name: str = "model", input_levels: int = 256) -> None:
        library = ctypes.CDLL(str(path.absolute()))
        self._predict, self._shared = library[f"{name}_predict"], library[f"{name}_predict_shared"]
        self._flagged = getattr(library, f"{name}_flagged", None)
        self._type = np.min_scalar_type(input_levels - 1)
        library[f"{name}_init"](secrets.token_bytes(32))

    def predict(self, codes: NDArray) -> list[int]:
        """A label for each row of input codes."""
        return [self._predict(row.tobytes()) for row in codes.astype(self._type)]

    def flags(self, codes: NDArray) -> list[int]:
        """A guarded build's flag for each row of input codes."""
        assert self._flagged
        return [(self.predict(row[None]), self._flagged())[1] for row in codes]

    def predict_shared(self, share0: NDArray, share1: NDArray) -> tuple[int, int]:
        label = (ctypes.c_uint32 * 2)()
        self._shared(*(np.asarray(share, np.uint32).tobytes() for share in (share0, share1)), label)
        return label[0], label[1]
