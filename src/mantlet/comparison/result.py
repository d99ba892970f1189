"""What `compare` returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mantlet.results import NOT_IN_JSON, aligned
from mantlet.training.trained import Trained

_HEADINGS = "Clean", "Robust", "Certified"


@dataclass(frozen=True)
class Estimate:
    """A mean over runs and test samples, with its 95% interval."""

    value: float
    low: float
    high: float

    @property
    def excludes_zero(self) -> bool:
        """For a difference: whether it is more than noise."""
        return self.low > 0 or self.high < 0


@dataclass(frozen=True)
class Run(Trained):
    """One defence, trained from one seed."""

    seed: int
    clean_accuracy: float
    robust_accuracy: float
    certified_accuracy: float | None
    epochs: float
    seconds: float
    """Of training."""
    signs: tuple[str, ...]
    """Of hidden gradients, as `evaluate` met them."""
    file: Path | None
    """The ONNX file in `out`."""
    outcomes: Mapping[str, Any] = field(repr=False, compare=False, metadata=NOT_IN_JSON)
    """As in `Evaluation`."""


@dataclass(frozen=True)
class Row:
    clean_accuracy: Estimate
    robust_accuracy: Estimate
    certified_accuracy: Estimate | None
    seconds: float
    """The median run's training time."""
    recipe: Mapping[str, Any]
    """Every setting of the first run."""
    runs: tuple[Run, ...]


@dataclass(frozen=True)
class Difference:
    """`defence` less `baseline`, on the same samples and seeds."""

    defence: str
    baseline: str
    clean_accuracy: Estimate
    robust_accuracy: Estimate
    certified_accuracy: Estimate | None


@dataclass(frozen=True)
class Comparison:
    """`print` shows it as two tables."""

    samples: int
    eps: float
    runs: int
    attacks: tuple[str, ...]
    effort: str
    rows: dict[str, Row]
    """By the defence's name."""
    differences: tuple[Difference, ...]
    """Of each defence from each one before it."""

    def difference(self, defence: str, baseline: str) -> Difference:
        """`baseline` is the one that was named first."""
        return {(d.defence, d.baseline): d for d in self.differences}[defence, baseline]

    def __str__(self) -> str:
        rows = [
            (name, *_cells(row, ""), f"{row.seconds:,.1f} s") for name, row in self.rows.items()
        ]
        lines = [
            f"Per cent of {self.samples:,} test samples at eps {self.eps:.4g}, with 95% intervals",
            *aligned([("Defence", *_HEADINGS, "Training"), *rows]),
        ]
        if self.differences:
            pairs = [(f"{d.defence} - {d.baseline}", *_cells(d, "+")) for d in self.differences]
            lines += ["", *aligned([("Difference", *_HEADINGS), *pairs])]
            lines.append("* The interval excludes zero. The other differences may be noise.")
        lines.append(
            f"Intervals cover the choice of test samples, and the seed over {self.runs} runs."
            if self.runs > 1
            else "One run each: intervals cover the choice of test samples, and not the seed."
        )
        if "cascade" not in self.attacks:
            lines.append("Only the chosen attacks ran; the default cascade may break more.")
        return "\n".join(lines)


def _cells(row: Row | Difference, sign: str) -> list[str]:
    def cell(estimate: Estimate | None) -> str:
        if estimate is None:
            return "-"
        value, low, high = (f"{100 * share:{sign}.1f}" for share in vars(estimate).values())
        return f"{value} ({low} to {high})" + " *" * bool(sign and estimate.excludes_zero)

    return [cell(row.clean_accuracy), cell(row.robust_accuracy), cell(row.certified_accuracy)]
