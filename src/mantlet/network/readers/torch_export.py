"""An nn.Module -> ONNX, checked against the module itself."""

import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any

import numpy as np
import torch
from onnx import ModelProto
from torch import Tensor, nn

from mantlet.errors import blaming
from mantlet.network import self_check
from mantlet.network.onnx_writer import OPSET
from mantlet.network.readers.onnx_source import OnnxSource
from mantlet.network.readers.source import in_batches

_ROUNDING = {"QuantizeLinear", "Round", "Floor", "Sign", "Greater", "Less"}


def export(module: nn.Module, x: Tensor, batch: int | None = None) -> OnnxSource:
    """`x` holds a few samples. `batch` is the one batch size that the module takes, if any."""
    with blaming("PyTorch cannot export it to ONNX"):
        proto = _to_proto(module, x, batch)
    with blaming("its export cannot be read"):
        source = OnnxSource(proto)
    with blaming("onnxruntime cannot run its export"), torch.no_grad():
        exported = source.runtime()(x.numpy())[0]
        direct = in_batches(lambda b: [module(torch.from_numpy(b))], x.numpy(), batch or len(x))[0]
    rounded = source.half_precision or any(node.op_type in _ROUNDING for node in proto.graph.node)
    self_check.compare(exported, direct, "PyTorch", rounded)
    return source


def _to_proto(module: nn.Module, x: Tensor, batch: int | None) -> ModelProto:
    def example(size: int) -> tuple[Tensor]:
        return (torch.from_numpy(np.resize(x.numpy(), (size, *x.shape[1:]))),)

    with _quietly_and_unfused():
        try:
            # The tracing exporter takes milliseconds where the newer one takes seconds.
            file: Any = io.BytesIO()
            torch.onnx.export(module, example(batch or 1), file, dynamo=False, opset_version=OPSET)
            return ModelProto.FromString(file.getvalue())
        except Exception:
            program: Any = torch.onnx.export(module, example(batch or 2), verbose=False)
            return program.model_proto


@contextmanager
def _quietly_and_unfused() -> Iterator[None]:
    """The exporters talk a lot, and cannot export PyTorch's fused transformer layer."""
    chatter, torch_log = io.StringIO(), logging.getLogger("torch")
    level, fused = torch_log.level, torch.backends.mha.get_fastpath_enabled()
    torch_log.setLevel(logging.CRITICAL)
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            redirect_stdout(chatter),
            redirect_stderr(chatter),
        ):
            yield
    finally:
        torch_log.setLevel(level)
        torch.backends.mha.set_fastpath_enabled(fused)
