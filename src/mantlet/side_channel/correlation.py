"""A correlation power attack on one neuron of the first layer, from simulated traces.

The attacker knows the inputs and the code, and sees the Hamming weight of the neuron's running sum
after each product. The low bits of such a sum depend only on the low bits of the bias and the
weights, so all of them are guessed together, from the lowest bit up.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from mantlet.errors import InputError
from mantlet.masking import open_compiled
from mantlet.masking.program import Convolution, Program
from mantlet.progress import Progress
from mantlet.side_channel.campaign import Crew, check_traces
from mantlet.side_channel.simulator.program import Span
from mantlet.side_channel.subject import Device, Secrets, Words, subject_of
from mantlet.side_channel.survey import Survey, survey

_WEIGHTS_ATTACKED = 8
_STRETCH = 1024  # steps
_MOST_TRACES = 200_000


@dataclass(frozen=True)
class Cpa:
    recovered: int
    """How many of the guesses are exactly right."""
    weights: tuple[int, ...]
    guesses: tuple[int, ...]
    correlation: float
    """Of the guesses' running sums with the traces."""
    layer: str
    traces: int


def cpa(folder: str | Path, traces: int = 1_000, *, seed: int = 0) -> Cpa:
    """Tries to recover the first neuron's first eight weights from a Cortex-M folder's traces.

    The attacker is told which samples to use: those that follow the true running sums best, in as
    many other traces. That favours the attack, and cannot make a guess right by itself.
    """
    check_traces(traces, _MOST_TRACES)
    compiled, rng = open_compiled(folder), np.random.default_rng(seed)
    device, neuron = Device(subject_of(compiled), rng), _Neuron(compiled.model.program)
    spans = _first_runs(survey(device, rng), neuron.layer)
    covariance, scatter = np.zeros(1), np.zeros(1)

    def profile(codes: Words, samples: NDArray) -> None:
        nonlocal covariance, scatter
        centred = samples - samples.mean(1, keepdims=True, dtype=np.float32)
        expected = _unit(np.bitwise_count(neuron.running_sums(codes)))
        covariance = covariance + expected @ centred.T
        scatter = scatter + np.einsum("ij,ij->i", centred, centred)

    _capture(device, spans, traces, rng, profile)
    points = (covariance / np.sqrt(np.maximum(scatter, 1))).argmax(1)
    seen: list[tuple[Words, NDArray]] = []
    _capture(device, spans, traces, rng, lambda x, y: seen.append((neuron.inputs(x), y[points])))
    guesses, correlation = guess_weights(*map(np.hstack, zip(*seen, strict=True)))
    return Cpa(
        recovered=int((guesses == neuron.weights).sum()),
        weights=tuple(neuron.weights.tolist()),
        guesses=tuple(guesses.tolist()),
        correlation=correlation,
        layer=neuron.layer,
        traces=traces,
    )


def guess_weights(inputs: Words, samples: NDArray) -> tuple[NDArray[np.int32], float]:
    """The weights whose running sums best explain the samples, and their mean correlation.

    Both arguments are weights by traces: `samples[j]` is taken just after product j.
    """
    count, observed = len(inputs), _unit(samples)
    guesses = np.zeros((1, 1 + count), np.uint32)  # the bias, then the weights
    scores = np.zeros((1, count))
    progress = Progress("Guessing weights", 32)
    for bit in range(32):
        one, low_bits = np.uint32(1 << bit), np.uint32((2 << bit) - 1)
        kept = max(256 >> bit // 2, 8)  # the first bits are the least certain
        guesses, scores = _twice(guesses), _twice(scores)
        guesses[len(guesses) // 2 :, 0] |= one
        sums = guesses[:, :1]
        for place in range(1, 1 + count):
            guesses, scores, sums = _twice(guesses), _twice(scores), _twice(sums)
            guesses[len(guesses) // 2 :, place] |= one
            sums = sums + guesses[:, place, None] * inputs[place - 1]
            scores[:, place - 1] = _unit(np.bitwise_count(sums & low_bits)) @ observed[place - 1]
            best = np.argsort(-scores.sum(1), kind="stable")[:kept]
            guesses, scores, sums = guesses[best], scores[best], sums[best]
        progress.advance()
    return guesses[0, 1:].view(np.int32), float(scores[0].mean())


def _twice(rows: NDArray) -> NDArray:
    return np.vstack([rows, rows])


def _unit(rows: NDArray) -> NDArray[np.float32]:
    """Centred and of length one, so that a dot product is a correlation. A constant row is zero."""
    centred = rows - rows.mean(-1, keepdims=True, dtype=np.float32)
    length = np.sqrt(np.einsum("ij,ij->i", centred, centred))
    return centred / np.maximum(length, 1e-6)[:, None]


class _Neuron:
    """The first output of the first layer with weights. Its inputs depend on no secret weight."""

    def __init__(self, program: Program) -> None:
        if not program.convolutions:
            raise InputError("this model has no weights to attack")
        step: Convolution = program.convolutions[0]
        self._program, self._source, self.layer = program, step.sources[0], step.layer
        pixels, channels = step.grid.taps[0], step.weights.shape[2]
        taps = np.flatnonzero(pixels >= 0)
        if any(step.padding):  # its products would shift the sums between one row and the next
            taps = taps[taps - taps[0] == np.arange(len(taps))]
        places = pixels[taps, None] * step.grid.channels + np.arange(channels)
        self._places = places.ravel()[:_WEIGHTS_ATTACKED]
        self.weights = step.weights[0, taps].ravel()[:_WEIGHTS_ATTACKED]
        padding = np.array(step.padding[:channels] or 0)
        self._start = step.bias[0] + (step.weights[0, : taps[0]] * padding).sum()

    def inputs(self, codes: Words) -> Words:
        return self._program.run(codes.T, self._source).T[self._places].astype(np.uint32)

    def running_sums(self, codes: Words) -> Words:
        products = self.weights[:, None] * self.inputs(codes)
        return (self._start + products.cumsum(0)).astype(np.uint32)


def _first_runs(course: Survey, layer: str) -> list[Span]:
    """The stretches in which each of the layer's loops first runs, and those just after them."""
    visits = course.first_visits
    numbers = visits[course.layers_at(visits) == course.layer_names.index(layer)] // _STRETCH
    spans = (course.window(number, _STRETCH) for number in np.union1d(numbers, numbers + 1))
    return [span for span in spans if span.start < span.end]


def _capture(
    device: Device,
    spans: list[Span],
    traces: int,
    rng: np.random.Generator,
    use: Callable[[Words, NDArray], None],
) -> None:
    """Hands each batch's random inputs and samples to `use`, one batch at a time."""
    crew, secrets = Crew(device), Secrets(None, device.shipped)
    batches = crew.batches(traces)
    progress, lock = Progress("Simulating traces", traces), threading.Lock()

    def run(job: tuple[int, np.random.Generator]) -> None:
        thread, rng = job
        machine = device.machine(max(batches) + 1)
        for size in batches[thread :: crew.threads]:
            device.switch_on(machine, secrets, rng)
            codes = device.start(machine, secrets, rng)
            samples = np.vstack([crew.record(machine, span, True).samples for span in spans])
            with lock:
                use(codes[:, 1 : 1 + size], samples[:, 1 : 1 + size])
                progress.advance(size)

    crew.map(run, enumerate(rng.spawn(crew.threads)))
