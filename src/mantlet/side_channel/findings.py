"""The results of simulated tests, and how t values become leaks with a place."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mantlet.side_channel.simulator.micro import Channel
from mantlet.side_channel.subject import Subject
from mantlet.side_channel.survey import Survey
from mantlet.side_channel.windows import Window

_CURVE_POINTS = 1000
_PLACES_LISTED = 50


@dataclass(frozen=True)
class Leak:
    """One instruction of one layer that leaks on one channel, however often it runs."""

    channel: str
    """One of the seven, or `branch` or `address` where those differ between traces."""
    layer: str | None
    gadget: str | None
    function: str
    instruction: str
    address: int
    source: str | None
    step: int
    """The number of instructions run before it first leaks."""
    abs_t: float | None
    fixed_value: str | None
    """The fixed value that shows it best."""
    points: int


@dataclass(frozen=True)
class Outcome:
    """One test, or one control. Every t is the smaller of the two halves'."""

    leaks: bool
    max_abs_t: float
    threshold: float
    traces: int
    coverage: float
    points: int
    leaky_points: int
    leaky_places: int
    places: tuple[Leak, ...]
    """The strongest of them."""
    channels: dict[str, float]
    """The largest |t| of each."""
    curve_steps: tuple[int, ...]
    curve_abs_t: tuple[float, ...]
    """The largest |t| in the stretch that starts at each of `curve_steps`, where it was tested."""


@dataclass(frozen=True)
class Leakage:
    leaks: bool | None
    """None where a control or the coverage leaves the answer open."""
    verdict: str
    max_abs_t: float
    """Over the tests that were not waived."""
    threshold: float
    traces: int
    instructions: int
    coverage: float
    target: str
    order: int
    noise: float
    waived: tuple[str, ...]
    tests: dict[str, Outcome]
    controls: dict[str, Outcome]
    """The same tests without randomness, each up to where it was flagged."""
    seconds: float


class Summary(NamedTuple):
    """What is kept of one window's t values, in a form that a checkpoint holds."""

    steps: int
    points: int
    first_bin: int
    peaks: list[float]
    """The largest t in each of the curve's bins that the window touches."""
    channels: list[float]
    places: list[tuple[int, int, int, int, float, int, int]]
    """The layer, address and channel of each, and then a `_Place`."""


class _Place(NamedTuple):
    step: int
    abs_t: float
    fixed_value: int
    points: int

    def joined(self, later: "_Place") -> "_Place":
        strongest = later if later.abs_t > self.abs_t else self
        return strongest._replace(step=self.step, points=self.points + later.points)


class Findings:
    """Gathers a test's windows. Any thread may summarise one; they are added in their order."""

    def __init__(
        self, subject: Subject, survey: Survey, fixed_values: Sequence[str], threshold: float
    ) -> None:
        self._subject, self._survey = subject, survey
        self._fixed_values, self._threshold = fixed_values, threshold
        self._stride = math.ceil(survey.instructions / _CURVE_POINTS)
        self._curve = np.full(math.ceil(survey.instructions / self._stride), -1, np.float32)
        self._channels = np.zeros(len(Channel), np.float32)
        self._places: dict[tuple[int, int, int], _Place] = {}
        self._steps = self._points = 0
        self.divergence: tuple[int, str, int] | None = None
        """The step, kind and address at which the traces left lock-step."""

    @property
    def leaks(self) -> bool:
        return bool(self._places or self.divergence)

    def summary(self, window: Window, by_value: NDArray[np.float32]) -> Summary:
        t = by_value.max(0)
        first, end = window.span
        bins = np.arange(first // self._stride, (end - 1) // self._stride + 1)
        edges = window.starts[np.maximum(bins * self._stride - first, 0)].astype(int)
        peaks = np.maximum.reduceat(np.append(t, 0), edges) * (np.diff(edges, append=len(t)) > 0)
        channels = np.zeros_like(self._channels)
        np.maximum.at(channels, window.channels, t)
        places = list(self._leaky(window, t, by_value))
        return Summary(end - first, len(t), int(bins[0]), peaks.tolist(), channels.tolist(), places)

    def add(self, window: Summary) -> None:
        self._steps += window.steps
        self._points += window.points
        curve = self._curve[window.first_bin :][: len(window.peaks)]
        np.maximum(curve, window.peaks, out=curve)
        np.maximum(self._channels, window.channels, out=self._channels)
        for layer, address, channel, *rest in window.places:
            key, place = (layer, address, channel), _Place._make(rest)
            self._places[key] = self._places[key].joined(place) if key in self._places else place

    def _leaky(self, window: Window, t: NDArray, by_value: NDArray) -> Iterator[tuple]:
        leaky = np.flatnonzero(t > self._threshold)
        steps = np.searchsorted(window.starts, leaky, "right") - 1
        layers = self._survey.layers_at(window.span.start + steps)
        addresses, channels = window.path[steps].astype(np.int64), window.channels[leaky]
        keys = layers << 40 | addresses << 8 | channels
        order = np.argsort(keys, kind="stable")
        for group in np.split(order, np.flatnonzero(np.diff(keys[order])) + 1) if len(keys) else ():
            earliest, strongest = group[0], leaky[group[t[leaky[group]].argmax()]]
            key = int(layers[earliest]), int(addresses[earliest]), int(channels[earliest])
            step = window.span.start + int(steps[earliest])
            fixed_value = int(by_value[:, strongest].argmax())
            yield *key, step, float(t[strongest]), fixed_value, len(group)

    def outcome(self, traces: int) -> Outcome:
        ranked = sorted(self._places.items(), key=lambda item: (-item[1].abs_t, item[0]))
        places = [
            self._leak(Channel(channel).name.lower(), address, place.step, place)
            for (_, address, channel), place in ranked[:_PLACES_LISTED]
        ]
        if self.divergence:
            step, kind, address = self.divergence
            places.insert(0, self._leak(kind, address, step, None))
        tested = np.flatnonzero(self._curve >= 0)
        return Outcome(
            leaks=self.leaks,
            max_abs_t=float(self._channels.max()),
            threshold=self._threshold,
            traces=traces,
            coverage=self._steps / self._survey.instructions,
            points=self._points,
            leaky_points=sum(place.points for place in self._places.values()),
            leaky_places=len(self._places) + bool(self.divergence),
            places=tuple(places),
            channels={channel.name.lower(): float(self._channels[channel]) for channel in Channel},
            curve_steps=tuple((tested * self._stride).tolist()),
            curve_abs_t=tuple(round(t, 2) for t in self._curve[tested].tolist()),
        )

    def _leak(self, channel: str, address: int, step: int, place: _Place | None) -> Leak:
        program = self._subject.program
        function = program.function_at(address)
        return Leak(
            channel=channel,
            layer=self._survey.layer_names[self._survey.layers_at(np.array(step))],
            gadget=self._subject.gadgets.get(function),
            function=function,
            instruction=program.texts[address],
            address=address,
            source=program.source_at(address),
            step=step,
            abs_t=place.abs_t if place else None,
            fixed_value=self._fixed_values[place.fixed_value] if place else None,
            points=place.points if place else 1,
        )
