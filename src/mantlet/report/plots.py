"""The report's pictures, as data URLs. No text of the user's is drawn into them."""

import base64
import io
from collections.abc import Mapping

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, PercentFormatter
from numpy.typing import NDArray
from PIL import Image

from mantlet.detection import Guard
from mantlet.evaluation import Evaluation
from mantlet.side_channel.findings import Outcome
from mantlet.side_channel.tvla import Tvla

_INK, _BLUE, _ORANGE, _GREEN, _RED = "#57606a", "#1f62c4", "#c96a10", "#1a7f4b", "#c2272d"
_LARGEST_PICTURE = 256
_MOST_POINTS = 1000


def accuracy_against_eps(evaluation: Evaluation) -> str:
    axes, curve = _axes("eps", "Accuracy"), evaluation.curve
    eps = [point.eps for point in curve]
    axes.plot(eps, [p.robust_accuracy for p in curve], "o-", color=_BLUE, label="Under attack")
    if evaluation.certified_accuracy is not None:
        certified = np.array([p.certified_accuracy for p in curve], float)
        axes.plot(eps, certified, "s--", color=_GREEN, ms=4, label="Certified (float model)")
    axes.axvline(evaluation.eps, color=_INK, lw=0.8, ls=":")
    axes.set_ylim(0, 1.03)
    axes.locator_params(axis="x", nbins=5)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return _svg(axes)


def detection_curves(guard: Guard) -> str:
    axes = _axes("False alarms on clean inputs", "Successful attacks flagged")
    thresholds = np.quantile(guard.clean_scores, 1 - np.linspace(0, 1, 200) ** 2)
    alarms = (guard.clean_scores[:, None] > thresholds).mean(0)
    for found in guard.detection:
        if found.successful:
            axes.plot(alarms, (found.scores[:, None] > thresholds).mean(0), label=found.attack)
    axes.axvline(guard.false_alarms, color=_INK, lw=0.8, ls=":")
    axes.set(xlim=(0, min(max(0.25, 2 * guard.false_alarms), 1)), ylim=(0, 1.03))
    for axis in axes.xaxis, axes.yaxis:
        axis.set_major_formatter(PercentFormatter(1, decimals=0))
    return _svg(axes)


def t_curves(test: Outcome, control: Outcome) -> str:
    axes = _axes("Instruction", "Largest |t|")
    curves: Mapping[str, Outcome] = {"Control": control, "Firmware": test}
    for (label, outcome), colour in zip(curves.items(), (_ORANGE, _BLUE), strict=True):
        # Dots, since a line would cross the stretches that were not tested.
        t = np.clip(outcome.curve_abs_t, 1, 1000)
        axes.plot(outcome.curve_steps, t, ".", ms=2.5, color=colour, label=label)
    return _against(test.threshold, axes)


def _against(threshold: float, axes: Axes, markerscale: float = 3) -> str:
    axes.axhline(threshold, color=_RED, lw=1, ls="--", label="Threshold")
    axes.set_yscale("log")
    axes.set_ylim(0.9, max(2 * axes.get_ylim()[1], 4 * threshold))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.yaxis.set_major_formatter("{x:,.0f}")
    axes.minorticks_off()
    return _svg(axes, markerscale)


def measured_t(test: Tvla, control: Tvla | None) -> str:
    axes = _axes("Sample", "Largest |t|")
    for label, result, colour in ("Control", control, _ORANGE), ("Capture", test, _BLUE):
        if result:
            starts = np.arange(0, result.samples, -(-result.samples // _MOST_POINTS))
            peaks = np.maximum.reduceat(np.abs(result.t), starts)
            axes.plot(starts, np.clip(peaks, 1, 1000), ".", ms=2.5, color=colour, label=label)
    return _against(test.threshold, axes)


def growth_of_t(test: Tvla, control: Tvla | None) -> str:
    axes = _axes("Traces", "Largest |t|")
    for label, result, colour in ("Control", control, _ORANGE), ("Capture", test, _BLUE):
        if result:
            peaks = np.clip([step.max_abs_t for step in result.growth], 1, 1000)
            counts = [step.traces for step in result.growth]
            axes.plot(counts, peaks, "o-", ms=3, color=colour, label=label)
    axes.set_xlim(left=0)
    return _against(test.threshold, axes, markerscale=1)


def picture(image: NDArray) -> str:
    """Of a (channels, height, width) image in [0, 1]."""
    pixels = np.rint(255 * image).astype(np.uint8)
    shown = Image.fromarray(pixels[:3].transpose(1, 2, 0) if len(pixels) >= 3 else pixels[0])
    shown.thumbnail((_LARGEST_PICTURE, _LARGEST_PICTURE))
    shown.save(file := io.BytesIO(), "png")
    return _url("image/png", file)


def _axes(across: str, up: str) -> Axes:
    axes = Figure(figsize=(4.8, 3.2), layout="constrained").add_subplot()
    axes.set_prop_cycle(color=[_BLUE, _ORANGE, _GREEN, _RED] * 2, linestyle=["-"] * 4 + ["--"] * 4)
    axes.set_xlabel(across, color=_INK)
    axes.set_ylabel(up, color=_INK)
    axes.tick_params(colors=_INK, length=0)
    axes.spines[:].set_visible(False)
    axes.grid(color="#e4e7eb")
    return axes


def _svg(axes: Axes, markerscale: float = 1) -> str:
    if axes.get_legend_handles_labels()[0]:
        axes.legend(
            loc="lower left",
            bbox_to_anchor=(0, 1),
            borderaxespad=0.2,
            ncols=3,
            frameon=False,
            fontsize=9,
            columnspacing=1,
            handletextpad=0.4,
            markerscale=markerscale,
        )
    with mpl.rc_context({"svg.hashsalt": "mantlet"}):
        axes.figure.savefig(file := io.BytesIO(), format="svg", metadata={"Date": None})  # type: ignore[union-attr]
    return _url("image/svg+xml", file)


def _url(kind: str, file: io.BytesIO) -> str:
    return f"data:{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
