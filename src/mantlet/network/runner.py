"""Runs a Network with onnxruntime, without PyTorch."""

import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from mantlet.errors import InputError
from mantlet.network.graph import INPUT, LOGITS, Network
from mantlet.network.onnx_writer import to_onnx
from mantlet.network.ops import Shape, show_shape

_VALUES_A_BATCH = 1 << 20  # in the largest layer: keeps a batch near the processor's caches


def open_session(model: bytes | str, *, optimise: bool = True, threads: int = 0) -> Any:
    """A quiet onnxruntime session on the CPU that heeds OMP_NUM_THREADS, as PyTorch does."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    allowed = os.environ.get("OMP_NUM_THREADS", "")
    options.intra_op_num_threads = threads or (int(allowed) if allowed.isdigit() else 0)
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(
        model, options, providers=["CPUExecutionProvider"], enable_fallback=False
    )


def same_order(given: Shape, wanted: Shape) -> bool:
    """Whether a plain reshape is surely right: only axes of size 1 differ, or one side is flat."""
    ours, theirs = ([size for size in shape if size != 1] for shape in (given, wanted))
    flat = min(len(ours), len(theirs)) == 1
    return ours == theirs or (flat and math.prod(ours) == math.prod(theirs))


def as_batch(x: Any, shape: Shape) -> Any:
    """An array or tensor, viewed as a batch of samples of `shape`."""
    if not same_order(tuple(x.shape[1:]), shape):
        raise InputError(
            f"the model takes batches of shape Nx{show_shape(shape)}, "
            f"and was given {show_shape(tuple(x.shape))}"
        )
    return x.reshape(len(x), *shape)


class Runner:
    """Call it with any number of samples: gives the logits, or a dict of the named `outputs`."""

    def __init__(self, network: Network, outputs: Sequence[str] | None = None) -> None:
        self.network = network
        self._named = outputs is not None
        self._outputs = list(dict.fromkeys(outputs or [LOGITS]))
        self._session = open_session(to_onnx(network, self._outputs).SerializeToString())
        self._shapes = network.shapes | {LOGITS: network.nodes[-1].shape}
        self._batch = max(1, _VALUES_A_BATCH // max(map(math.prod, self._shapes.values())))

    def __call__(self, x: ArrayLike) -> Any:
        x = as_batch(np.asarray(x), self.network.input_shape)
        results = {name: np.empty((len(x), *self._shapes[name]), "f4") for name in self._outputs}
        for start in range(0, len(x), self._batch):
            rows = slice(start, start + self._batch)
            parts = self._session.run(self._outputs, {INPUT: np.ascontiguousarray(x[rows], "f4")})
            for name, part in zip(self._outputs, parts, strict=True):
                results[name][rows] = part
        return results if self._named else results[LOGITS]
