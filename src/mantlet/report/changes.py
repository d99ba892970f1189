"""Figures before and after: what hardening cost, and what got worse since a baseline."""

from collections.abc import Mapping
from typing import Any

from mantlet.masking import DEVICES, Firmware
from mantlet.report.record import Change, Report, Unit

_ACCURACIES = {
    "clean_accuracy": "Clean accuracy",
    "robust_accuracy": "Accuracy under attack",
    "certified_accuracy": "Certified, float model",
}
_DETECTOR_FAULTS = {"false_alarms": "False alarms", "wrong_and_unflagged": "Wrong and unflagged"}
_LEAK_TESTS = {"tvla": "Measured traces", "leakage": "Simulated traces"}
_LEAST_TRACES = 0.9  # of the baseline's: a shorter capture can hide a leak


def cost_of_hardening(report: Report) -> tuple[Change, ...]:
    before, changes = report.before, []
    if before and before.evaluation and report.evaluation:
        changes += [
            Change(name, "share", getattr(before.evaluation, key), getattr(report.evaluation, key))
            for key, name in _ACCURACIES.items()
        ]
    if before and (firmware := report.firmware):
        earlier = _needs(before.firmware, firmware.device) if before.firmware else {}
        changes += [
            Change(*figure, earlier.get(figure), value)
            for figure, value in _needs(firmware, firmware.device).items()
        ]
    return tuple(changes)


def _needs(firmware: Firmware, device: str | None) -> dict[tuple[str, Unit], float]:
    needs: dict[tuple[str, Unit], float] = {
        ("Weights", "count"): firmware.parameters,
        ("RAM, stack included", "bytes"): firmware.ram_bytes + firmware.stack_bytes,
        ("Flash", "bytes"): firmware.flash_bytes,
        ("Cycles, estimated", "count"): firmware.cycles,
    }
    if device in DEVICES and (clock := DEVICES[device].megahertz):
        needs[f"Time at {clock} MHz, estimated", "seconds"] = firmware.cycles / clock / 1e6
    return needs


def since(
    baseline: Mapping[str, Any], now: Mapping[str, Any], tolerance: float
) -> tuple[Change, ...]:
    """Between two reports in their JSON form. A figure that has gone is a regression."""
    changes = []

    def compare(old: Any, new: Any, names: Mapping[str, str], better: int) -> None:
        for key, name in names.items():
            if (before := (old or {}).get(key)) is not None:
                after = (new or {}).get(key)
                is_worse = after is None or round(better * (before - after), 9) > tolerance
                changes.append(Change(name, "share", before, after, is_worse))

    old, new = baseline.get("evaluation") or {}, now.get("evaluation") or {}
    compare(old, new, _ACCURACIES, 1)
    compare(old.get("guard"), new.get("guard"), _DETECTOR_FAULTS, -1)
    for key, name in _LEAK_TESTS.items():
        if baseline.get(key):
            before, after = baseline[key]["traces"], now[key] and now[key]["traces"]
            is_fewer = (after or 0) < _LEAST_TRACES * before
            changes.append(Change(name, "count", before, after, is_fewer))
    return tuple(changes)
