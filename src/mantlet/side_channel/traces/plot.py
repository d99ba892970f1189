"""The two pictures of a `tvla` result: t along the trace, and its peak as traces accumulate."""

from pathlib import Path

import numpy as np

from mantlet.errors import InputError
from mantlet.output import MARK, check_file, new_file
from mantlet.results import JSON_FORMAT
from mantlet.side_channel.tvla import Tvla

_COLUMNS = 2000


def check_plot(path: Path) -> None:
    if path.suffix.lower() not in (".png", ".svg"):
        raise InputError(f"--plot writes .png or .svg, and was given {path}")
    check_file(path)


def save_plot(result: Tvla, path: Path) -> None:
    from matplotlib.figure import Figure

    check_plot(path)
    figure = Figure(figsize=(10, 5.5), layout="constrained")
    rows = figure.subplots(2, 2, width_ratios=(2, 1), sharex="col")
    orders = (
        ("First order", result.t, [step.max_abs_t for step in result.growth]),
        ("Second order", result.second_order.t, [s.second_order_max_abs_t for s in result.growth]),
    )
    # Each column of the picture spans its samples' extremes, so that no peak is lost.
    starts = np.arange(0, result.samples, -(-result.samples // _COLUMNS))
    for (along, growth), (name, t, peaks) in zip(rows, orders, strict=True):
        extremes = np.column_stack([np.minimum.reduceat(t, starts), np.maximum.reduceat(t, starts)])
        along.plot(starts.repeat(2), extremes.ravel(), linewidth=0.6)
        along.set(title=name, ylabel="t")
        growth.plot([step.traces for step in result.growth], peaks, marker="o")
        growth.set(ylabel="max |t|", xscale="log")
        for axes, sign in ((along, 1), (along, -1), (growth, 1)):
            axes.axhline(sign * result.threshold, color="tab:red", linestyle="--", linewidth=0.8)
    along.set_xlabel("Sample")
    growth.set_xlabel("Traces")
    with new_file(path) as scratch:
        figure.savefig(scratch, metadata={"Description": f"{MARK} {JSON_FORMAT}"})
