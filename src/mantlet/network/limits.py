"""Models past these sizes are refused before they can exhaust memory."""

import math
from collections.abc import Sequence

from mantlet.errors import InputError

MODEL_BYTES = 1 << 30
"""Of the file with its external data, and of the weights once they are float32."""
VALUES = 1 << 26
"""In one layer's output for one sample."""
NODES = 100_000
MULTIPLICATIONS = 200 * 10**9
"""In one inference; ResNet-50 has 4 * 10**9."""


def check_bytes(what: object, size: int) -> None:
    if size > MODEL_BYTES:
        raise InputError(
            f"{what} takes {size / 2**20:,.0f} MiB; the limit is {MODEL_BYTES >> 20:,} MiB"
        )


def check_values(shape: Sequence[int]) -> None:
    count = math.prod(map(int, shape))
    if count > VALUES:
        raise InputError(f"a layer has {count:,} values a sample; the limit is {VALUES:,}")


def check_nodes(count: int) -> None:
    if count > NODES:
        raise InputError(f"the model has {count:,} nodes; the limit is {NODES:,}")


def check_multiplications(count: int) -> None:
    if count > MULTIPLICATIONS:
        raise InputError(f"it needs {count:,} products a sample; the limit is {MULTIPLICATIONS:,}")
