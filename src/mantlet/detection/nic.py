"""Neural-network invariant checking (Ma et al., 2019): on whole layers, from clean data alone.

One layer's activations are held at a time, for as many samples as fit in `_WORKING_BYTES`.
"""

import math
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax

from mantlet.detection.evidence import Evidence, flattening, layers
from mantlet.detection.graph import Detector, Extension, dense
from mantlet.network import Runner, ops
from mantlet.progress import Progress, log

VALUE, PROVENANCE = "value invariant", "provenance invariant"
_OUTLIER_SHARE = 0.05
_WORKING_BYTES = 1 << 27
_STORED_BYTES = 1 << 29  # all the value invariants together
_FEWEST_SAMPLES, _MOST_SAMPLES = 100, 2000


class _DerivedModel(NamedTuple):
    layer: str
    steps: tuple[ops.Op, ...]
    clean: NDArray
    """Its answers for samples that it was not fitted to."""


def invariants(evidence: Evidence) -> Iterator[Detector]:
    """A value invariant for each layer, and a provenance invariant for each two in a row."""
    network, clean = evidence.network, evidence.clean
    cut = min(len(clean) // 2, _MOST_SAMPLES)
    names, before, room = layers(network), None, _STORED_BYTES
    progress = Progress("Fitting the invariants", len(names))
    for name in names:
        size, flatten = math.prod(network.shapes[name]), flattening(network.shapes[name])
        count = _WORKING_BYTES // (4 * size)
        if count < _FEWEST_SAMPLES:
            log.info("The layer %s has too many values for an SVM, and is left out.", name)
            continue
        run = partial(_activations, Runner(network, [name]), name)
        known = clean[: min(cut, count)]
        x = run(known.x)
        svm = one_class_svm(x)
        if svm.vectors.nbytes <= room:
            room -= svm.vectors.nbytes
            yield _decision(VALUE, (name,), partial(_flat, name, flatten), svm)
        else:
            log.info("The value invariant of %s would not fit in the file, and is left out.", name)
        probe = _softmax_probe(x, known.y, network.classes)
        del x
        others = np.array_split(clean.x[cut : 2 * cut], math.ceil(cut / count))
        scores = np.concatenate([run(part) @ probe.weight.T + probe.bias for part in others])
        derived = _DerivedModel(name, (*flatten, probe, ops.Softmax()), softmax(scores, axis=1))
        if before:
            svm = one_class_svm(np.hstack([before.clean, derived.clean]))
            yield _decision(PROVENANCE, (before.layer, name), partial(_both, before, derived), svm)
        before = derived
        progress.advance()


class Svm(NamedTuple):
    """Its decision function is the sum of weight * exp(-gamma |x - vector|^2), less a constant."""

    vectors: NDArray
    weights: NDArray
    gamma: float


def one_class_svm(x: NDArray) -> Svm:
    """The kernel comes from one matrix product: libsvm's own loops would take far longer."""
    from sklearn.metrics.pairwise import rbf_kernel
    from sklearn.svm import OneClassSVM

    squares = np.einsum("ij,ij->", x, x, dtype=np.float64) / len(x)
    spread = squares - np.square(x.mean(0, dtype=np.float64)).sum()
    gamma = 1 / spread if spread > 1e-9 * squares else 1.0
    svm = OneClassSVM(kernel="precomputed", nu=_OUTLIER_SHARE).fit(rbf_kernel(x, gamma=gamma))
    return Svm(x[svm.support_], svm.dual_coef_[0], float(gamma))


def _decision(
    kind: str, names: tuple[str, ...], features: Callable[[Extension], str], svm: Svm
) -> Detector:
    vectors, weights, gamma = svm
    cross = dense(2 * gamma * vectors, -gamma * np.einsum("ij,ij->i", vectors, vectors))
    length = dense(np.full(vectors.shape[1], -gamma))

    def kernels(extension: Extension) -> str:
        x = features(extension)
        own = extension.chain(extension.add(ops.Mul(), x, x), length)
        return extension.add(ops.Exp(), extension.add(ops.Add(), extension.chain(x, cross), own))

    return Detector(kind, names, kernels, -weights)


def _softmax_probe(x: NDArray, labels: NDArray, classes: int) -> ops.Dense:
    """Overwrites `x`. A class that has no sample gets no weight."""
    from sklearn.linear_model import LogisticRegression

    weight, bias = np.zeros((classes, x.shape[1])), np.full(classes, -30.0)
    if len(present := np.unique(labels)) > 1:
        centre = x.mean(0)
        x -= centre
        gain = 10 / (math.sqrt(np.einsum("ij,ij->", x, x, dtype=np.float64) / len(x)) or 1)
        x *= gain
        with warnings.catch_warnings(action="ignore"):  # a probe need not have converged
            fitted = LogisticRegression(C=0.1, max_iter=20).fit(x, labels)
        bias[present] = 0
        scored = present[-len(fitted.coef_) :]  # two classes come as one score, against zero
        weight[scored] = gain * fitted.coef_
        bias[scored] = fitted.intercept_ - weight[scored] @ centre
    return dense(weight, bias)


def _activations(runner: Runner, name: str, x: NDArray) -> NDArray:
    return runner(x)[name].reshape(len(x), -1)


def _flat(name: str, flatten: tuple[ops.Op, ...], extension: Extension) -> str:
    return extension.chain(name, *flatten)


def _both(first: _DerivedModel, second: _DerivedModel, extension: Extension) -> str:
    answers = [extension.chain(model.layer, *model.steps) for model in (first, second)]
    return extension.add(ops.Concat(0), *answers)
