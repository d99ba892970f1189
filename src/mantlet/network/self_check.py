"""Every import is compared with the model's own runtime on a few inputs."""

import numpy as np
from numpy.typing import NDArray

from mantlet.data.dataset import Domain
from mantlet.errors import CheckError, InputError
from mantlet.network import ops
from mantlet.network.graph import Network

FLOAT_TOLERANCE = 1e-3
"""For the largest error, as a share of the largest score."""
ROUNDED_TOLERANCE = 0.05
"""For the typical error of a model that rounds: one value on a boundary moves all later ones."""
_ROUNDING = (ops.Quantize, ops.DynamicQuantize, ops.Floor, ops.Sign, ops.Step)


def probes(shape: ops.Shape, domain: Domain | None, preprocess: ops.Affine) -> NDArray:
    """Seeded samples: three from where the data lies, and one of unit size to the model."""
    rng = np.random.default_rng(0)
    noise: NDArray = rng.random((4, *shape))
    noise[1] = noise[1] > 0.8
    for axis in range(len(shape)):  # one smooth sample, since pooling flattens noise
        noise[2].sort(axis)
    if domain is not None:
        noise = domain.low + noise * (domain.high - domain.low)
    noise[3] = (rng.standard_normal(shape) - preprocess.shift.mean()) / preprocess.scale.mean()
    return noise.astype(np.float32)


def rounds(network: Network) -> bool:
    return any(isinstance(node.op, _ROUNDING) for node in network.nodes)


def compare(ours: NDArray, theirs: NDArray, runtime: str, rounded: bool, step: float = 0) -> None:
    """`step` is the distance between the scores that the model can give, if it has one."""
    usable = np.isfinite(theirs).all(1)
    if not usable.any():
        raise InputError("the model gives NaN or infinite scores")
    if ours.shape != theirs.shape:
        raise _mismatch(f"it has {ours.shape[1]} scores, and {theirs.shape[1]} under {runtime}")
    errors, size = np.abs(ours[usable] - theirs[usable]), np.abs(theirs[usable]).max()
    if rounded:
        error, allowed = np.median(errors.mean(1)), max(ROUNDED_TOLERANCE * size, 2 * step)
    else:
        error, allowed = errors.max(), FLOAT_TOLERANCE * size + 1e-6
    if not error <= allowed:
        raise _mismatch(f"its scores differ from {runtime}'s by {error:.3g}, over {allowed:.3g}")


def compare_labels(scores: NDArray, final: NDArray, runtime: str) -> None:
    """What was stripped from the end must not have changed which class wins."""
    if scores.shape != final.shape:
        raise _mismatch(f"it has {scores.shape[1]} scores for {final.shape[1]} classes")
    usable = np.isfinite(final).all(1) & np.isfinite(scores).all(1)
    for row, result in zip(scores[usable], final[usable], strict=True):
        close = row[result.argmax()] >= row.max() - 1e-5 * np.abs(row).max()
        if result[row.argmax()] < result.max() and not close:
            raise _mismatch(f"its scores do not give {runtime}'s labels")


def _mismatch(detail: str) -> CheckError:
    return CheckError(
        f"the import failed its self-check: {detail}. "
        "mantlet has misread the model, and will give no figures for it"
    )
