from pathlib import Path
from typing import TYPE_CHECKING

import mantlet
from mantlet.cli.common import Json, Seed, save_json, say, table

if TYPE_CHECKING:
    from mantlet.side_channel.findings import Leakage, Outcome

_PLACES_SHOWN = 5


def leakage(
    folder: Path,
    /,
    *,
    traces: int | None = None,
    seconds: float | None = None,
    order: int = 1,
    noise: float = 0.0,
    seed: Seed = 0,
    json: Json = None,
) -> int:
    """Test a Cortex-M firmware for power leakage of its inputs and weights, in simulation.

    Args:
        folder: A folder that compile wrote for cortex-m4 or cortex-m0.
        traces: Each test's total. Lifts the time budget: every instruction is tested.
        seconds: The time budget, 120 s unless given. It allows up to 10,000 traces.
        order: 2 tests pairs of points, and is expected to find the two shares.
        noise: The standard deviation of Gaussian noise on each sample, in bits.
    """
    result = mantlet.leakage(folder, traces, seconds=seconds, order=order, noise=noise, seed=seed)
    save_json(json, result)
    show(result)
    return 0 if result.leaks is False else 1


def show(result: "Leakage") -> None:
    say(
        result.verdict,
        f"One inference is {result.instructions:,} {result.target} instructions.",
        "",
    )
    rows = [("Test", "Result", "Max |t|", "Threshold", "Traces", "Coverage")]
    for name, test in result.tests.items():
        finding = "leaks" if test.leaks else "no leak found"
        rows.append(_row(name, finding + " (waived)" * (name in result.waived), test))
    for name, control in result.controls.items():
        finding = "flagged, as it must be" if control.leaks else "not flagged"
        rows.append(_row(f"{name}, no randomness", finding, control))
    table(rows)
    for name, test in result.tests.items():
        if test.leaks:
            _show_places(name, test)


def _row(name: str, finding: str, test: "Outcome") -> tuple[str, str, str, str, str, str]:
    t, limit = f"{test.max_abs_t:.1f}", f"{test.threshold:.1f}"
    return name, finding, t, limit, f"{test.traces:,}", f"{test.coverage:.1%}"


def _show_places(name: str, test: "Outcome") -> None:
    shown = test.places[:_PLACES_SHOWN]
    say("", f"Where the {name} leak ({len(shown)} of {test.leaky_places:,} places):")
    rows = [("|t|", "Channel", "Layer", "Gadget", "Instruction", "Source")]
    for leak in shown:
        t = "-" if leak.abs_t is None else f"{leak.abs_t:.1f}"
        where = leak.layer or "-", leak.gadget or leak.function
        rows.append(
            (t, leak.channel, *where, leak.instruction, leak.source or f"{leak.address:#x}")
        )
    table(rows)
