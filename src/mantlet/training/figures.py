"""The two figures of `explain`."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from mantlet.training.causal import FEATURES


def draw_accuracy(clean: float, accuracy: Mapping[str, Mapping[str, float]], path: Path) -> None:
    figure = Figure(figsize=(7, 3.2), layout="constrained")
    axes, places = figure.subplots(), np.arange(len(accuracy))
    for offset, kind in enumerate(FEATURES):
        heights = [100 * of[kind] for of in accuracy.values()]
        bars = axes.bar(places + (offset - 1.5) / 5, heights, 0.19, label=kind)
        axes.bar_label(bars, fmt="%.0f", fontsize=8)
    axes.axhline(100 * clean, color="black", linestyle="--", linewidth=0.8, label="No attack")
    axes.set_xticks(places, list(accuracy))
    axes.set(ylabel="Accuracy, %", ylim=(0, 108))
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(path)


def draw_features(
    pictures: Mapping[str, NDArray], labels: Mapping[str, Sequence[str]], path: Path
) -> None:
    """A row for each sample, a column for each kind of feature."""
    rows, columns = len(pictures["Image"]), len(pictures)
    figure = Figure(figsize=(1.1 * columns, 1.2 * rows + 0.3), layout="constrained")
    grid = figure.subplots(rows, columns, squeeze=False, subplot_kw={"xticks": [], "yticks": []})
    for column, (kind, images) in zip(grid.T, pictures.items(), strict=True):
        column[0].set_title(kind)
        for axes, image, label in zip(column, images, labels[kind], strict=True):
            shown = image.transpose(1, 2, 0) if len(image) == 3 else image.mean(0)
            axes.imshow(shown, cmap="gray", vmin=0, vmax=1)
            axes.set_xlabel(label[:16], fontsize=8, parse_math=False)
    figure.savefig(path)
