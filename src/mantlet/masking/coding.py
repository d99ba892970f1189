"""How an input becomes the integers that firmware takes."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from mantlet.data.dataset import Domain
from mantlet.masking.values import storage_order

_CACHED_VALUES = 1 << 16


@dataclass(frozen=True)
class InputCoding:
    """x = offset + step * code. Codes fill their C type, so that no value is out of range."""

    domain: Domain

    @property
    def levels(self) -> int:
        return 1 << 8 if self.domain.is_image else 1 << 16

    @cached_property
    def offset(self) -> NDArray[np.float64]:
        return self.domain.low.astype(np.float64)

    @cached_property
    def step(self) -> NDArray[np.float64]:
        return (self.domain.high - self.offset) / (self.levels - 1)

    @cached_property
    def order(self) -> NDArray[np.intp]:
        """Each element's place in the firmware's input: only images are reordered."""
        shape = self.offset.shape
        flat = np.arange(self.offset.size).reshape(shape)
        return storage_order(shape) if self.domain.is_image else flat

    def encode(self, x: NDArray) -> NDArray[np.int32]:
        """The nearest codes, in x's shape."""
        steps = (x - self.offset) / np.where(self.step > 0, self.step, np.inf)
        return np.rint(steps).clip(0, self.levels - 1).astype(np.int32)

    def decode(self, codes: NDArray) -> NDArray[np.float32]:
        return (self.offset + self.step * codes).astype(np.float32)

    def flat(self, x: NDArray) -> NDArray[np.int32]:
        """One row of codes a sample, as firmware takes it."""
        size, columns = self.order.size, np.argsort(self.order, axis=None)
        codes, step = np.empty((len(x), size), np.int32), max(1, _CACHED_VALUES // size)
        for rows in (slice(start, start + step) for start in range(0, len(x), step)):
            codes[rows] = self.encode(x[rows]).reshape(-1, size).take(columns, axis=1)
        return codes
