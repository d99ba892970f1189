from pathlib import Path
from typing import TYPE_CHECKING

import mantlet
from mantlet.cli.common import Json, save_json, say, table

if TYPE_CHECKING:
    from mantlet.side_channel.tvla import Tvla


def tvla(
    traces: Path,
    random: Path | None = None,
    /,
    *,
    groups: str | None = None,
    plot: Path | None = None,
    json: Json = None,
) -> int:
    """Test measured power traces for leakage. A first-order leak gives status 1.

    Args:
        traces: A .npy, .npz, .h5, .ets, .trs or .cwp file. FILE:NAME picks one array of several.
        random: The random group's traces, if the first file holds only the fixed group.
        groups: Each trace's group: a .npy, .txt or .csv file, or a field of the traces' metadata.
        plot: Draw the t curves, and their peaks against the number of traces, to a .png or .svg.
    """
    from mantlet.side_channel.traces.plot import check_plot, save_plot

    if plot:
        check_plot(plot)
    result = mantlet.tvla(traces, random, groups=groups)
    save_json(json, result)
    if plot:
        save_plot(result, plot)
    show(result)
    return int(result.leaks)


def show(result: "Tvla") -> None:
    first, second = result.group_sizes
    say(
        "LEAK at first order" if result.leaks else "No first-order leak found",
        f"{result.traces:,} traces ({first:,} and {second:,}) of {result.samples:,} samples; "
        f"the limit on |t| at this size is {result.threshold:.2f}",
        "",
    )
    orders = {"First": result, "Second": result.second_order}
    rows = [
        (name, f"{test.max_abs_t:.3f}", test.peak_sample, f"{test.leaking_samples:,}")
        for name, test in orders.items()
    ]
    table([("Order", "Max |t|", "At sample", "Leaking samples"), *rows])
    say("")
    steps = [
        (f"{step.traces:,}", f"{step.max_abs_t:.2f}", f"{step.second_order_max_abs_t:.2f}")
        for step in result.growth
    ]
    table([("Traces", "Max |t|", "Second order"), *steps])
    if any(test.max_abs_t > result.threshold and not test.leaks for test in orders.values()):
        say("", "A peak passes the limit only as the groups differ in size; capture them equally.")
    if result.second_order.leaks and not result.leaks:
        say("", "Two shares are expected to leak at second order; it does not set the status.")
