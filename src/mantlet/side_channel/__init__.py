"""Leakage tests, on simulated and on measured traces."""

from importlib import import_module
from typing import Any

from mantlet.side_channel.tvla import Tvla, tvla

__all__ = ["Tvla", "check_traces", "cpa", "leakage", "tvla"]

# The simulator is imported only when it is asked for.
_HOMES = {"check_traces": "assessment", "leakage": "assessment", "cpa": "correlation"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
