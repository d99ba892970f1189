"""Calibrates a network, picks its approximation, and measures what the integers cost it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from mantlet.data.dataset import Dataset, Domain, Split
from mantlet.errors import CheckError, InputError
from mantlet.masking.approximations import LADDER, Approximation
from mantlet.masking.coding import InputCoding
from mantlet.masking.lowering import has_curves, lower, require_supported
from mantlet.masking.program import Program
from mantlet.masking.values import Span
from mantlet.network import ops
from mantlet.network.graph import INPUT, Network
from mantlet.network.runner import Runner, as_batch
from mantlet.progress import Progress

_CALIBRATION_SAMPLES = 2_000
_CHECK_SAMPLES = 60_000
_CHECK_MULTIPLICATIONS = 1e11
"""Large networks are checked on fewer samples, but never on fewer than are calibrated on."""
_ROUND = 2_000
_EXAMPLES = 4
_CONFIDENCE = 1.645
"""Standard errors, for 95% on one side."""


@dataclass(frozen=True)
class Fidelity:
    """The integer model beside the float one, on training samples. All are fractions."""

    samples: int
    float_accuracy: float
    integer_accuracy: float
    disagreement: float
    """The share of samples that the two label differently."""
    loss_error: float
    """The standard error of `loss`."""

    @property
    def loss(self) -> float:
        return self.float_accuracy - self.integer_accuracy


@dataclass(frozen=True)
class IntegerModel:
    read_network: Callable[[], Network]
    coding: InputCoding
    program: Program
    class_names: tuple[str, ...] | None
    approximation: str | None
    fidelity: Fidelity
    examples: NDArray[np.int32]
    """A few training samples as rows of codes, for the test vectors."""

    @cached_property
    def network(self) -> Network:
        """The float model that it was made from."""
        return self.read_network()

    @property
    def domain(self) -> Domain:
        return self.coding.domain

    def scores(self, x: NDArray) -> NDArray[np.int32]:
        """Integers that rank the classes as the firmware does."""
        x = as_batch(np.asarray(x), self.domain.low.shape)
        return _scores(self.program, self.coding, x)

    def predict(self, x: NDArray) -> NDArray[np.int64]:
        return self.scores(x).argmax(1)


def quantise(
    network: Network,
    dataset: Dataset,
    *,
    approximation: str | None = None,
    max_loss: float | None = None,
) -> IntegerModel:
    """The cheapest integer model whose loss on training data is confidently under half the limit.

    Failing that, the most accurate one, unless even that loses more than the limit. `max_loss` is
    in points of accuracy: by default 0.1 for one hidden dense layer, and 0.3 for anything deeper.
    """
    require_supported(network)
    limit = loss_limit(network, max_loss)
    expanded, coding = network.expanded(), InputCoding(dataset.domain)
    ladder = (Approximation.parse(approximation),) if approximation else LADDER
    affordable = int(_CHECK_MULTIPLICATIONS / max(expanded.multiplications, 1))
    count = min(max(affordable, _CALIBRATION_SAMPLES), _CHECK_SAMPLES)
    samples = dataset.train[np.random.default_rng(0).permutation(len(dataset.train))[:count]]
    seen = extremes(expanded, samples.x[:_CALIBRATION_SAMPLES])
    check = _Check(Runner(network), coding, samples, limit / 2)
    for candidate in ladder if has_curves(expanded) else ladder[-1:]:
        program = lower(expanded, coding, seen, candidate)
        is_last = candidate is ladder[-1]
        fidelity, is_good = check.run(program, may_give_up=not is_last)
        if is_good:
            break
    # In a small data set one sample may weigh more than the limit, and it proves nothing.
    if fidelity.loss > max(limit, 1.5 / fidelity.samples):
        raise CheckError(
            f"the integer model loses {100 * fidelity.loss:.2f} points of accuracy on "
            f"{fidelity.samples:,} training samples, and the limit is {100 * limit:g}; "
            "--max-loss sets another"
        )
    chosen = str(candidate) if has_curves(expanded) else None
    examples = coding.flat(samples.x[:_EXAMPLES])
    names = network.class_names
    return IntegerModel(lambda: network, coding, program, names, chosen, fidelity, examples)


def loss_limit(network: Network, points: float | None) -> float:
    if points is None:
        weighted = [node.op for node in network.nodes if isinstance(node.op, ops.Dense | ops.Conv)]
        shallow = len(weighted) <= 2 and all(isinstance(op, ops.Dense) for op in weighted)
        points = 0.1 if shallow else 0.3
    if not 0 < points <= 100:
        raise InputError(
            f"--max-loss is in points of accuracy, above 0 and up to 100, not {points}"
        )
    return points / 100


def _scores(program: Program, coding: InputCoding, x: NDArray) -> NDArray[np.int32]:
    starts = range(0, max(len(x), 1), _ROUND)
    parts = (program.run(coding.flat(x[at : at + _ROUND]), program.scores) for at in starts)
    return np.concatenate(list(parts))


def extremes(network: Network, x: NDArray) -> dict[str, Span]:
    """The least and the greatest of each of the network's values on these samples."""
    runner = Runner(network, [node.name for node in network.nodes])
    batch = max(1, (1 << 22) // sum(map(math.prod, network.shapes.values())))
    seen = {INPUT: (float(x.min()), float(x.max()))}
    for start in range(0, len(x), batch):
        for name, values in runner(x[start : start + batch]).items():
            low, high = float(values.min()), float(values.max())
            if not math.isfinite(low + high):
                raise InputError(f"{name} gives NaN or infinity on the training data")
            before = seen.get(name, (low, high))
            seen[name] = min(low, before[0]), max(high, before[1])
    return seen


class _Check:
    """Compares labels a round of samples at a time, until the answer is clear."""

    def __init__(self, runner: Runner, coding: InputCoding, samples: Split, target: float) -> None:
        self._runner, self._coding, self._samples, self._target = runner, coding, samples, target
        self._float_labels = np.empty(0, np.int64)

    def run(self, program: Program, may_give_up: bool) -> tuple[Fidelity, bool]:
        """The fidelity so far, and whether the loss is confidently under the target."""
        labels = np.empty(0, np.int64)
        progress = Progress("Checking the integer model", len(self._samples))
        while len(labels) < len(self._samples):
            x = self._samples.x[len(labels) : len(labels) + _ROUND]
            if len(self._float_labels) == len(labels):
                self._float_labels = np.append(self._float_labels, self._runner(x).argmax(1))
            labels = np.append(labels, _scores(program, self._coding, x).argmax(1))
            progress.advance(len(x))
            fidelity = self._fidelity(labels)
            if fidelity.loss + _CONFIDENCE * fidelity.loss_error < self._target:
                return fidelity, True
            if may_give_up and fidelity.loss - _CONFIDENCE * fidelity.loss_error > self._target:
                break
        return fidelity, False

    def _fidelity(self, labels: NDArray) -> Fidelity:
        count = len(labels)
        truth, floats = self._samples.y[:count], self._float_labels[:count]
        changed = int(np.count_nonzero((floats == truth) != (labels == truth)))
        # Three more than were seen, so that a short run without any is not taken for proof.
        error = math.sqrt(changed + 3) / count
        before, after = (float(np.mean(found == truth)) for found in (floats, labels))
        return Fidelity(count, before, after, float(np.mean(labels != floats)), error)
