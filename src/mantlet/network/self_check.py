"""Every import is compared with the model's own runtime on a few inputs."""

import numpy as np
from numpy.typing import NDArray

from mantlet.data.dataset import Domain
from mantlet.errors import CheckError, InputError
from mantlet.network import ops
from mantlet.network.graph import Network

FLOAT_TOLERANCE = 1e-3
"""Largest error, as a share of the largest score."""
ROUNDED_TOLERANCE = 0.05
"""Typical error, for models that round: one value on a rounding boundary moves all later ones."""
_ROUNDING = (ops.Quantize, ops.DynamicQuantize, ops.Floor, ops.Sign, ops.Step)


def probes(shape: ops.Shape, domain: Domain | None, preprocess: ops.Affine) -> NDArray:
    """Seeded samples: some from where the data lies, and some of unit size as the model sees them."""
    rng = np.random.default_rng(0)
    noise = rng.random((4, *shape))
    noise[1] = noise[1] > 0.8
    for axis in range(1, noise.ndim):  # one smooth sample, as pooling would flatten noise
        noise[2] = np.sort(noise[2:3], axis)[0]
    if domain is not None:
        noise = domain.low + noise * (domain.high - domain.low)
    noise[3] = (rng.standard_normal(shape) - preprocess.shift) / preprocess.scale
    return noise.astype(np.float32)


def compare(network: Network, ours: NDArray, theirs: NDArray, runtime: str, half: bool) -> None:
    """`half` is for a model that computes in float16."""
    theirs = np.asarray(theirs, np.float64)
    usable = np.isfinite(theirs).all(1)
    if not usable.any():
        raise InputError("the model gives NaN or infinite scores")
    if theirs.shape[1] == 1:
        theirs = np.hstack([0 * theirs, theirs])
    if ours.shape != theirs.shape:
        raise _mismatch(f"it has {ours.shape[1]} scores, and {theirs.shape[1]} under {runtime}")
    errors = np.abs(ours - theirs)[usable]
    size = np.abs(theirs[usable]).max()
    if half or any(isinstance(node.op, _ROUNDING) for node in network.nodes):
        last = network.nodes[-1].op
        step = last.scale if isinstance(last, ops.Quantize) else 0
        error, allowed = np.median(errors.mean(1)), max(ROUNDED_TOLERANCE * size, step)
    else:
        error, allowed = errors.max(), FLOAT_TOLERANCE * size + 1e-6
    if not error <= allowed:
        raise _mismatch(
            f"its scores differ from {runtime}'s by {error:.3g} (allowed: {allowed:.3g})"
        )


def compare_labels(scores: NDArray, final: NDArray, runtime: str) -> None:
    """What was stripped from the end must not have changed the order of the classes."""
    if scores.shape[1] == 1:
        scores = np.hstack([0 * scores, scores])
    rows = np.arange(len(scores))
    kept = final[rows, scores.argmax(1)] >= final.max(1)
    tied = scores[rows, final.argmax(1)] >= scores.max(1) - 1e-5 * np.abs(scores).max()
    if not np.all(kept | tied | ~np.isfinite(final).all(1) | ~np.isfinite(scores).all(1)):
        raise _mismatch(f"its scores do not give {runtime}'s labels")


def _mismatch(detail: str) -> CheckError:
    return CheckError(
        f"the imported model failed its self-check: {detail}. "
        "mantlet has misread the model, and will give no figures for it"
    )
