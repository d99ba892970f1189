"""Any model as one small normalised graph, which runs in PyTorch and in onnxruntime."""

from mantlet.network import ops
from mantlet.network.api import (
    as_module,
    import_file,
    interval_bounds,
    load,
    read_network,
    read_with_data,
    to_module,
)
from mantlet.network.fit import check_preprocessing, match_classes
from mantlet.network.graph import INPUT, LOGITS, Builder, Network, Node
from mantlet.network.guarded import Guarded, read_guarded
from mantlet.network.onnx_writer import save, to_onnx
from mantlet.network.runner import Runner

__all__ = [
    "INPUT",
    "LOGITS",
    "Builder",
    "Guarded",
    "Network",
    "Node",
    "Runner",
    "as_module",
    "check_preprocessing",
    "import_file",
    "interval_bounds",
    "load",
    "match_classes",
    "ops",
    "read_guarded",
    "read_network",
    "read_with_data",
    "save",
    "to_module",
    "to_onnx",
]
