import pytest

import mantlet
from mantlet.data import demo_digits


@pytest.fixture(scope="session")
def digits():
    return demo_digits()


@pytest.fixture(scope="session")
def network(digits):
    return mantlet.train(digits, arch="mlp", defence="none", widths=[48, 32], epochs=4).network
