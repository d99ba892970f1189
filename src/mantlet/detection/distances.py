"""Small detectors on the network's own values. None needs more than a square, so all can be masked.

Beside the logit margin, each is the squared distance to the nearest of a few centres.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from mantlet.detection.evidence import Evidence, Summary
from mantlet.detection.graph import Detector, Extension, dense
from mantlet.detection.nic import PROVENANCE, VALUE, one_class_svm
from mantlet.network import ops

MARGIN = "logit margin"
_CENTRES = 8
_SVM_SAMPLES = 1000
_MOST_WEIGHTS = 4096  # in a whitening or a probe
_SHRINKAGE = 0.01


def logit_margin(evidence: Evidence) -> Iterator[Detector]:
    """An attack that stops once it has won leaves the two best classes almost level."""
    logits, best = evidence.network.nodes[-1].name, ops.Largest(2)
    yield Detector(MARGIN, (logits,), lambda e: e.chain(logits, best), np.array([-1.0, 1.0]))


def mahalanobis(evidence: Evidence) -> Iterator[Detector]:
    """To the nearest class's mean, under one covariance for all classes (Lee et al., 2018)."""
    for layer in evidence.summaries:
        x, labels = layer.clean.astype(np.float64), evidence.clean.y[: len(layer.clean)]
        classes, places = np.unique(labels, return_inverse=True)
        means = np.stack([x[labels == label].mean(0) for label in classes])
        variances, axes = np.linalg.eigh(np.atleast_2d(np.cov((x - means[places]).T)))
        kept = slice(-_MOST_WEIGHTS // x.shape[1], None)
        spread = np.sqrt(variances[kept].clip(0) + _SHRINKAGE * variances.mean() + 1e-12)
        whitening, centre = (axes[:, kept] / spread).T, x.mean(0)
        whiten = dense(whitening, -whitening @ centre)
        features = partial(_through, layer, whiten)
        yield _nearest("Mahalanobis", (layer.name,), features, (means - centre) @ whitening.T)


def value_invariants(evidence: Evidence) -> Iterator[Detector]:
    """NIC's, on each layer's summary, with the SVM cut down to a few vectors."""
    for layer in evidence.summaries:
        scale, shift = _standardiser(layer.clean)
        features = partial(_through, layer, ops.Affine(scale, shift))
        yield compressed(VALUE, (layer.name,), features, layer.clean * scale + shift, _CENTRES)


def provenance_invariants(evidence: Evidence) -> Iterator[Detector]:
    """NIC's, with a clipped least-squares probe in place of each softmax."""
    classes = evidence.network.classes
    probes = [
        _Probe(layer, np.eye(classes)[evidence.clean.y[: len(layer.clean)]])
        for layer in evidence.summaries
        if classes * layer.clean.shape[1] <= _MOST_WEIGHTS
    ]
    for pair in pairwise(probes):
        names, clean = tuple(p.layer.name for p in pair), np.hstack([p.clean for p in pair])
        yield compressed(PROVENANCE, names, partial(_joined, pair), clean, max(_CENTRES, classes))


class _Probe:
    def __init__(self, layer: Summary, targets: NDArray) -> None:
        from sklearn.linear_model import Ridge

        scale, shift = _standardiser(layer.clean)
        x = (layer.clean * scale + shift).astype(np.float64)
        ridge = Ridge(_SHRINKAGE * len(x)).fit(x, targets)
        probe = dense(ridge.coef_ * scale, ridge.intercept_ + ridge.coef_ @ shift)
        self.layer, self.steps = layer, (probe, ops.Clip(0.0, 1.0))
        self.clean = ridge.predict(x).clip(0, 1)


def _through(layer: Summary, step: ops.Op, extension: Extension) -> str:
    return layer.features(extension, step)


def _joined(probes: tuple[_Probe, ...], extension: Extension) -> str:
    return extension.add(ops.Concat(0), *(p.layer.features(extension, *p.steps) for p in probes))


def _standardiser(x: NDArray) -> tuple[NDArray, NDArray]:
    spread = x.std(0)
    # The floor keeps a unit that is almost never active from drowning out the others.
    scale = 1 / np.maximum(spread, 0.3 * np.median(spread[spread > 0]) if spread.any() else 1)
    return scale, -x.mean(0) * scale


def compressed(
    kind: str,
    layers: tuple[str, ...],
    features: Callable[[Extension], str],
    clean: NDArray,
    count: int,
) -> Detector:
    """A one-class SVM's vectors, merged into `count`. Its largest term stands for its sum."""
    from sklearn.cluster import KMeans

    vectors, weights, gamma = one_class_svm(clean[:_SVM_SAMPLES])
    count = min(count, len(np.unique(vectors, axis=0)))
    merged = KMeans(count, n_init=1, random_state=0).fit(vectors, sample_weight=weights)
    masses = np.bincount(merged.labels_, weights, count).clip(1e-9) / weights.sum()
    return _nearest(kind, layers, features, merged.cluster_centers_, -np.log(masses) / gamma)


def _nearest(
    kind: str,
    layers: tuple[str, ...],
    features: Callable[[Extension], str],
    centres: NDArray,
    handicaps: NDArray | float = 0,
) -> Detector:
    """min over c of |x - c|^2 + handicap, as |x|^2 - max(2 c.x - |c|^2 - handicap)."""
    closeness = dense(2 * centres, -np.square(centres).sum(1) - handicaps), ops.Largest(1)

    def terms(extension: Extension) -> str:
        x = features(extension)
        squares = extension.add(ops.Mul(), x, x)
        return extension.add(ops.Concat(0), squares, extension.chain(x, *closeness))

    return Detector(kind, layers, terms, np.append(np.ones(centres.shape[1]), -1))
