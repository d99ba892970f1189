"""Any model as one small normalised graph, which runs in PyTorch and in onnxruntime."""

from mantlet.network import ops
from mantlet.network.api import (
    as_module,
    import_file,
    interval_bounds,
    load,
    read_network,
    to_module,
)
from mantlet.network.graph import INPUT, LOGITS, Builder, Network, Node
from mantlet.network.onnx_writer import save, to_onnx
from mantlet.network.runner import Runner

__all__ = [
    "INPUT",
    "LOGITS",
    "Builder",
    "Network",
    "Node",
    "Runner",
    "as_module",
    "import_file",
    "interval_bounds",
    "load",
    "ops",
    "read_network",
    "save",
    "to_module",
    "to_onnx",
]
