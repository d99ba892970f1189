import os
from pathlib import Path

import pytest

SHARED = Path(__file__).resolve().parents[2] / "shared"


@pytest.fixture(scope="session")
def shared():
    """The folder of public data, models and traces that lies beside the checkout."""
    if not SHARED.is_dir():
        reason = "../shared, with the public data, models and traces, is absent"
        pytest.fail(reason) if os.environ.get("CI") else pytest.skip(reason)
    return SHARED
