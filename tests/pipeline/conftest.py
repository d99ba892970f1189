import numpy as np
import pytest
from sklearn.datasets import load_wine


@pytest.fixture(scope="session")
def wine(tmp_path_factory):
    """Thirteen features whose sizes span four orders of magnitude."""
    path = tmp_path_factory.mktemp("wine") / "wine.npz"
    x, y = load_wine(return_X_y=True)
    np.savez(path, x=x, y=y)
    return path
