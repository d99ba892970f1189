from functools import cache

import numpy as np
import pytest

from mantlet.data import load_data
from mantlet.masking import build, quantise
from mantlet.network import Builder, ops


@pytest.fixture(scope="session")
def firmware(tmp_path_factory):
    """Builds a tiny convolutional network with the given options, once for each."""
    rng = np.random.default_rng(0)

    def weights(*shape):
        return rng.normal(0, 0.5, shape).astype("f4"), rng.normal(0, 0.2, shape[0]).astype("f4")

    network = Builder((2, 6, 6))
    network.add(ops.Conv(*weights(3, 2, 3, 3)), name="conv")
    network.add(ops.Relu())
    network.add(ops.MaxPool((2, 2), (2, 2)))
    network.add(ops.Reshape((12,)))
    network.add(ops.Dense(*weights(5, 12)), name="hidden")
    network.add(ops.Tanh())
    network.add(ops.Dense(*weights(3, 5)))
    data = load_data((rng.random((200, 2, 6, 6), np.float32), np.arange(200) % 3))
    model = quantise(network.network(), data, max_loss=100)

    @cache
    def built(target="cortex-m4", **options):
        folder = tmp_path_factory.mktemp("firmware")
        build(model, folder, target=target, **options)
        return folder

    return built
