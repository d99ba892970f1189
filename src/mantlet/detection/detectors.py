"""The kinds of detector. Each is a function in `KINDS` that fits its candidates."""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from mantlet.detection.evidence import SENSOR_NOISE, Evidence
from mantlet.detection.graph import Detector
from mantlet.detection.invariants import provenance_invariants, value_invariants
from mantlet.network import INPUT
from mantlet.network.onnx_writer import Emitter

_PATCH, _DIRECTIONS = 3, 4
_PATCHES = 200_000
_RESPONSE_FLOOR = 0.1


def logit_margin(evidence: Evidence) -> Iterator[Detector]:
    """An attack that stops once it has won leaves the two best classes almost level."""
    logits = evidence.network.nodes[-1].name

    def formula(g: Emitter) -> str:
        best = g.node("TopK", logits, g.integers(2))
        g.nodes[-1].output.append(f"{best}.places")
        return g.node("MatMul", best, [[-1], [1]])

    yield Detector("logit margin", (logits,), formula)


def patch_filter(evidence: Evidence) -> Iterator[Detector]:
    """The mean log response along the directions in which clean patches vary least."""
    if not evidence.domain.is_image or min(evidence.clean.x.shape[2:]) < _PATCH:
        return
    _, channels, height, width = evidence.clean.x.shape
    images = evidence.clean.x[: max(_PATCHES // (height * width), 16)]
    windows = sliding_window_view(images, (channels, _PATCH, _PATCH), axis=(1, 2, 3))
    variances, directions = np.linalg.eigh(np.cov(windows.reshape(-1, channels * _PATCH**2).T))
    whitened = directions[:, :_DIRECTIONS] / np.sqrt(variances[:_DIRECTIONS] + SENSOR_NOISE**2)
    kernels = whitened.T.reshape(_DIRECTIONS, channels, _PATCH, _PATCH)

    def formula(g: Emitter) -> str:
        size = g.node("Add", g.node("Abs", g.node("Conv", INPUT, kernels)), _RESPONSE_FLOOR)
        return g.node("ReduceMean", g.node("Flatten", g.node("Log", size)), axes=[1])

    yield Detector("patch filter", (INPUT,), formula)


KINDS: tuple[Callable[[Evidence], Iterator[Detector]], ...] = (
    logit_margin,
    patch_filter,
    value_invariants,
    provenance_invariants,
)
