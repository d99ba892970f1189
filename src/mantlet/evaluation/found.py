"""The adversarial examples that are kept: a few to show, or all if they are to be saved."""

from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mantlet.data import Split
from mantlet.data.formats.arrays import EXAMPLES_FORMAT
from mantlet.evaluation.ledger import Ledger
from mantlet.evaluation.result import Example
from mantlet.output import MARK, new_file

_SHOWN = 8


def kept(ledger: Ledger, keeps_all: bool) -> list[NDArray]:
    """Places in the batch, their examples, and the verdicts on those."""
    moved = (ledger.examples != ledger.x).reshape(len(ledger.y), -1).any(1)
    places = ledger.broken.nonzero()[0] if keeps_all else moved.nonzero()[0][:_SHOWN]
    return [places, ledger.examples[places], ledger.verdicts[places]]


class Found:
    """In the order of the test data. A batch is its rows there, and what was `kept` of it."""

    def __init__(self, test: Split, batches: Iterable[tuple[NDArray, list[NDArray]]]) -> None:
        parts = ((rows[places], *rest) for rows, (places, *rest) in batches)
        rows, examples, verdicts = map(np.concatenate, zip(*parts, strict=True))
        order = rows.argsort()
        self._samples, self._x, self._verdicts = test[rows[order]], examples[order], verdicts[order]

    def shown(self) -> tuple[Example, ...]:
        samples = self._samples
        rows = zip(samples.source_rows, samples.x, self._x, samples.y, self._verdicts, strict=True)
        examples = (
            Example(int(index), original.copy(), example.copy(), int(label), int(verdict))
            for index, original, example, label, verdict in rows
            if (example != original).any()
        )
        return tuple(islice(examples, _SHOWN))

    def save(self, path: Path) -> None:
        arrays: dict[str, Any] = {"index": self._samples.source_rows, "x": self._x}
        arrays |= {"y": self._samples.y, MARK: EXAMPLES_FORMAT}
        with new_file(path) as scratch, scratch.open("wb") as file:
            np.savez(file, **arrays)
