"""Calibrates a network, picks its approximation, and measures what the integers cost it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mantlet.data.dataset import Dataset, Domain, Split
from mantlet.errors import CheckError, InputError
from mantlet.masking.approximations import LADDER, Approximation
from mantlet.masking.coding import InputCoding
from mantlet.masking.lowering import Model, expanded, has_curves, lower, require_supported, whole
from mantlet.masking.program import Program
from mantlet.masking.values import Span
from mantlet.network import Guarded, ops
from mantlet.network.graph import INPUT, Network
from mantlet.network.runner import Runner, as_batch
from mantlet.progress import Progress, log

_CALIBRATION_SAMPLES = 2_000
_CHECK_SAMPLES = 60_000
_CHECK_MULTIPLICATIONS = 1e11
"""Large networks are checked on fewer samples, unless those put them past a limit by chance."""
_ROUND = 2_000
_EXAMPLES = 4
_FEW_CODES = 1_000
_ROUNDING = ops.Quantize, ops.DynamicQuantize
_CONFIDENCE = 1.645
"""Standard errors, for 95% on one side."""
_FLAG_LIMIT = 0.01
"""The share of inputs on which the firmware's flag may differ from the float model's."""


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
    flag_disagreement: float | None = None
    """The share of samples that only one of the two flags; None without a guard."""
    flag_gain: float | None = None
    """The share that the integer model flags, less the float model's."""

    @property
    def loss(self) -> float:
        return self.float_accuracy - self.integer_accuracy


@dataclass(frozen=True)
class IntegerModel:
    read_source: Callable[[], Model]
    coding: InputCoding
    program: Program
    class_names: tuple[str, ...] | None
    approximation: str | None
    fidelity: Fidelity
    examples: NDArray[np.int32]
    """A few training samples as rows of codes, for the test vectors."""

    @cached_property
    def source(self) -> Model:
        """The float model that it was made from."""
        return self.read_source()

    @property
    def network(self) -> Network:
        """The float model, without any detector."""
        return classifier_of(self.source)

    @property
    def guarded(self) -> Guarded | None:
        return self.source if isinstance(self.source, Guarded) else None

    @property
    def domain(self) -> Domain:
        return self.coding.domain

    def scores(self, x: NDArray) -> NDArray[np.int32]:
        """Integers that rank the classes as the firmware does."""
        return self._run(x, self.program.scores)

    def predict(self, x: NDArray) -> NDArray[np.int64]:
        return self.scores(x).argmax(1)

    def flags(self, x: NDArray) -> NDArray[np.bool_]:
        """What the firmware's guard flags. Without a guard, nothing."""
        return (
            self._run(x, self.program.flag)[:, 0] > 0
            if self.program.flag
            else np.zeros(len(x), bool)
        )

    def _run(self, x: NDArray, tensor: int) -> NDArray[np.int32]:
        x = as_batch(np.asarray(x), self.domain.low.shape)
        rounds = (x[at : at + _ROUND] for at in range(0, max(len(x), 1), _ROUND))
        return np.concatenate([self.program.run(self.coding.flat(part), tensor) for part in rounds])


def classifier_of(model: Model) -> Network:
    return model.classifier if isinstance(model, Guarded) else model


def quantise(
    model: Model,
    dataset: Dataset,
    *,
    approximation: str | None = None,
    max_loss: float | None = None,
) -> IntegerModel:
    """The cheapest integer model whose loss on training data is confidently under half the limit.

    Failing that, the most accurate one, unless even that loses more than the limit. `max_loss` is
    in points of accuracy: by default 0.1 for one hidden dense layer, and 0.3 for anything deeper.
    A guard's flags are held in the same way to a limit of 1% of the samples, or to `max_loss` if
    that is more. For an int8 model that limit is on the change in the share that is flagged.
    """
    require_supported(whole(model))
    limit = loss_limit(classifier_of(model), max_loss)
    spelt_out, coding = expanded(model), InputCoding(dataset.domain)
    graph = whole(spelt_out)
    ladder = (Approximation.parse(approximation),) if approximation else LADDER
    check = _Check(model, coding, dataset.train, limit)
    seen = extremes(graph, check.samples(slice(_CALIBRATION_SAMPLES)).x)
    for candidate in ladder if has_curves(graph) else ladder[-1:]:
        program = lower(spelt_out, coding, seen, candidate)
        is_last = candidate is ladder[-1]
        fidelity, is_good = check.run(program, may_give_up=not is_last)
        if is_good:
            break
    check.require_limits(fidelity)
    if (differing := fidelity.flag_disagreement or 0) > _FLAG_LIMIT:
        log.warning("The firmware's flag is not the model's on %.1f%% of samples.", 100 * differing)
    chosen = str(candidate) if has_curves(graph) else None
    examples = coding.flat(check.examples())
    return IntegerModel(
        lambda: model, coding, program, graph.class_names, chosen, fidelity, examples
    )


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


class _Figure(NamedTuple):
    fault: str
    share: float
    doubt: float
    limit: float


class _Check:
    """Compares labels and flags a round of samples at a time, until the answer is clear."""

    def __init__(self, model: Model, coding: InputCoding, train: Split, limit: float) -> None:
        self._runner, self._coding, self._train = Runner(whole(model)), coding, train
        self._order = np.random.default_rng(0).permutation(len(train))[:_CHECK_SAMPLES]
        self._affordable = _CHECK_MULTIPLICATIONS / max(whole(model).multiplications, 1)
        self._limit, self._classes = limit, classifier_of(model).classes
        self._rounds = any(isinstance(n.op, _ROUNDING) for n in whole(model).nodes)
        self._floats = np.empty((0, 2), np.int64)
        """A label and a flag for each sample, as far as any run has come."""

    def samples(self, rows: slice | list[int]) -> Split:
        return self._train[self._order[rows]]

    def run(self, program: Program, may_give_up: bool) -> tuple[Fidelity, bool]:
        """The fidelity so far, and whether it is confidently within half of each limit."""
        integers = np.empty((0, 2), np.int64)
        progress = Progress("Checking the integer model", len(self._order))
        while len(integers) < len(self._order):
            x = self.samples(slice(len(integers), len(integers) + _ROUND)).x
            if len(self._floats) == len(integers):
                scores, alarms = np.hsplit(self._runner(x), [self._classes])
                self._floats = _extended(self._floats, scores, alarms)
            scores, flags = program.run_all(self._coding.flat(x), [program.scores, program.flag])
            integers = _extended(integers, scores, flags[:, : bool(program.flag)])
            progress.advance(len(x))
            fidelity = self._fidelity(integers, bool(program.flag))
            figures = self._figures(fidelity)
            if all(f.share + f.doubt < f.limit / 2 for f in figures):
                return fidelity, True
            if any(f.share - f.doubt > f.limit / (2 if may_give_up else 1) for f in figures):
                break
            is_within = all(f.share <= f.limit for f in figures)
            if len(integers) >= self._affordable and (is_within or may_give_up):
                break
        return fidelity, False

    def require_limits(self, fidelity: Fidelity) -> None:
        for fault, share, _, limit in reversed(self._figures(fidelity)):
            # In a small data set one sample may weigh more than the limit, and it proves nothing.
            if share > max(limit, 1.5 / fidelity.samples):
                raise CheckError(
                    f"the integer model {fault.format(100 * share)} on {fidelity.samples:,} "
                    f"training samples, and the limit is {100 * limit:g}; --max-loss sets another"
                    + self._coarse_inputs()
                )

    def _coarse_inputs(self) -> str:
        """Names wide bounds as the likely cause, where some input spans few of its codes."""
        spans = np.ptp(self._train.x, axis=0)
        narrow = np.count_nonzero((spans > 0) & (spans < _FEW_CODES * self._coding.step))
        if self._coding.domain.is_image or not narrow:
            return ""
        return (
            f". Firmware divides --bounds into {self._coding.levels:,} steps, and {narrow:,} of "
            f"the inputs span under {_FEW_CODES:,} of them: give narrower bounds, or --bounds data"
        )

    def _figures(self, fidelity: Fidelity) -> list[_Figure]:
        doubt = _CONFIDENCE * fidelity.loss_error
        figures = [_Figure("loses {:.2f} points of accuracy", fidelity.loss, doubt, self._limit)]
        if (share := fidelity.flag_disagreement) is not None:
            doubt = _CONFIDENCE * _standard_error(share * fidelity.samples, fidelity.samples)
            limit = max(self._limit, _FLAG_LIMIT)
            fault = "changes {:.2f}% of the flags"
            if self._rounds:  # one step that differs spreads, and turns close calls both ways
                fault, share = (
                    "moves the false alarms by {:.2f} points",
                    abs(fidelity.flag_gain or 0),
                )
            figures.append(_Figure(fault, share, doubt, limit))
        return figures

    def examples(self) -> NDArray:
        """A few samples; where there is a flagged one, it is among them."""
        flagged = np.flatnonzero(self._floats[:, 1])[:1].tolist()
        rows = dict.fromkeys([*flagged, *range(len(self._floats))])
        return self.samples(list(rows)[:_EXAMPLES]).x

    def _fidelity(self, integers: NDArray, is_guarded: bool) -> Fidelity:
        count = len(integers)
        truth, floats = self._train.y[self._order[:count]], self._floats[:count]
        before, after = floats[:, 0] == truth, integers[:, 0] == truth
        error = _standard_error(int(np.sum(before != after)), count)
        labels, flags = (integers != floats).mean(0).tolist()
        accuracies = float(before.mean()), float(after.mean())
        gain = float(np.mean(integers[:, 1] - floats[:, 1]))
        return Fidelity(count, *accuracies, labels, error, *((flags, gain) if is_guarded else ()))


def _extended(answers: NDArray, scores: NDArray, alarms: NDArray) -> NDArray:
    return np.vstack([answers, np.column_stack([scores.argmax(1), (alarms > 0).any(1)])])


def _standard_error(events: float, count: int) -> float:
    """With three more than were seen, so that a short run without any is not taken for proof."""
    return math.sqrt(events + 3) / count
