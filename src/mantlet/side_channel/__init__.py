"""Leakage tests, on simulated and on measured traces."""

from typing import Any

from mantlet.side_channel.tvla import Tvla, tvla

__all__ = ["Tvla", "leakage", "tvla"]


def __getattr__(name: str) -> Any:
    """The simulator is imported only when it is asked for."""
    if name != "leakage":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from mantlet.side_channel.assessment import leakage

    return leakage
