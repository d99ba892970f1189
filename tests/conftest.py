import os
import shutil
from pathlib import Path

import pytest

import mantlet  # noqa: F401  (before any test imports onnxruntime, to turn its telemetry off)

SHARED = Path(__file__).resolve().parents[2] / "shared"


@pytest.fixture(scope="session")
def shared():
    """The folder of public data, models and traces that lies beside the checkout."""
    if not SHARED.is_dir():
        reason = "../shared, with the public data, models and traces, is absent"
        pytest.fail(reason) if os.environ.get("CI") else pytest.skip(reason)
    return SHARED


@pytest.fixture(scope="session")
def tool():
    """Finds a program that `make test` installs from the system's packages where it can."""

    def find(name):
        if not shutil.which(name):
            reason = f"{name} is not installed"
            pytest.fail(reason) if os.environ.get("CI") else pytest.skip(reason)
        return name

    return find


def pytest_collection_modifyitems(items):
    """The longest files start first, so that no worker waits for them at the end."""
    first = {"test_harden.py": 0, "test_guides.py": 1}
    items.sort(key=lambda item: first.get(item.path.name, 2))
