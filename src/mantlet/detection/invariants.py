"""The value and provenance invariants of NIC (Ma et al., 2019), from clean data alone."""

import warnings
from collections.abc import Iterator
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax

from mantlet.detection.evidence import Evidence, Layer
from mantlet.detection.graph import Detector, Formula
from mantlet.network.onnx_writer import Emitter

_SVM_SAMPLES = 1500
_OUTLIER_SHARE = 0.03
# The kernel falls to 1/e over these squared distances: per standardised feature for a value
# invariant, and in all for a provenance invariant, where two sure probes that differ lie 2 apart.
_VALUE_REACH, _PROVENANCE_REACH = 1.0, 0.5


def value_invariants(evidence: Evidence) -> Iterator[Detector]:
    """For each layer: do its activations lie where those of clean inputs do?"""
    for layer in evidence.layers:
        reach = _VALUE_REACH * layer.clean.shape[1]
        yield Detector("value invariant", (layer.name,), _svm(layer.clean, reach, layer.features))


def provenance_invariants(evidence: Evidence) -> Iterator[Detector]:
    """For two successive layers: do classifiers on each agree as they do on clean inputs?"""
    probes = [_Probe(layer, evidence.clean.y) for layer in evidence.layers]
    for first, second in pairwise(probes):

        def both(g: Emitter, first: _Probe = first, second: _Probe = second) -> str:
            return g.node("Concat", first.probabilities(g), second.probabilities(g), axis=1)

        formula = _svm(np.hstack([first.clean, second.clean]), _PROVENANCE_REACH, both)
        yield Detector("provenance invariant", (first.layer.name, second.layer.name), formula)


class _Probe:
    """NIC's derived model: a softmax classifier on one layer."""

    def __init__(self, layer: Layer, labels: NDArray) -> None:
        from sklearn.linear_model import LogisticRegression

        with warnings.catch_warnings(action="ignore"):  # a probe need not have converged
            fitted = LogisticRegression(max_iter=50).fit(layer.clean, labels)
        self.layer, self._weight, self._bias = layer, fitted.coef_, fitted.intercept_
        if len(self._bias) == 1:  # two classes come as one score, against zero
            self._weight = np.pad(self._weight, ((1, 0), (0, 0)))
            self._bias = np.pad(self._bias, (1, 0))
        self.clean = softmax(layer.clean @ self._weight.T + self._bias, axis=1)

    def probabilities(self, g: Emitter) -> str:
        scores = g.node("Gemm", self.layer.features(g), self._weight, self._bias, transB=1)
        return g.node("Softmax", scores, axis=1)


def _svm(clean: NDArray, reach: float, features: Formula) -> Formula:
    """-log sum_i a_i exp(-|x - s_i|^2 / reach), over a one-class SVM's support vectors.

    It orders inputs as the SVM's decision function does, and goes on rising where that is flat.
    """
    from sklearn.svm import OneClassSVM

    svm = OneClassSVM(gamma=1 / reach, nu=_OUTLIER_SHARE).fit(clean[:_SVM_SAMPLES])
    vectors = svm.support_vectors_
    bias = np.log(svm.dual_coef_[0]) - np.square(vectors).sum(1) / reach

    def formula(g: Emitter) -> str:
        x = features(g)
        exponents = g.node("Gemm", x, 2 / reach * vectors, bias, transB=1)
        length = g.node("Div", g.node("ReduceSumSquare", x, axes=[1]), reach)
        return g.node("Sub", length, g.node("ReduceLogSumExp", exponents, axes=[1]))

    return formula
