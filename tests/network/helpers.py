import warnings

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import TensorProto, helper, numpy_helper

from mantlet.data.dataset import Dataset, Domain, Split
from mantlet.network import Runner, to_module


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def pixels(*shape, seed=0):
    return np.random.default_rng(seed).random(shape, np.float32)


def dataset(shape, classes=2, image=True, count=8, names=None):
    split = Split(pixels(count, *shape), np.arange(count) % classes)
    ones = np.ones(shape, np.float32)
    return Dataset(Domain(0 * ones, ones, ones, image), lambda: split, lambda: split, names)


def kinds(network):
    return [type(node.op).__name__ for node in network.nodes]


def run_onnx(model, x):
    session = onnxruntime.InferenceSession(model if isinstance(model, bytes) else str(model))
    return session.run(None, {session.get_inputs()[0].name: x})


def assert_computes(network, x, expected, tolerance=1e-4):
    """Under onnxruntime and under PyTorch."""
    limit = tolerance * np.abs(expected).max()
    np.testing.assert_allclose(Runner(network)(x), expected, rtol=0, atol=limit)
    in_torch = to_module(network)(torch.from_numpy(x)).numpy()
    np.testing.assert_allclose(in_torch, expected, rtol=0, atol=limit)


def export(module, shape, path, batch=1, **options):
    options.setdefault("dynamo", False)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, (torch.zeros(batch, *shape),), path, verbose=False, **options)
    return path


def node(kind, inputs, output="y", **attributes):
    return helper.make_node(kind, inputs.split(), output.split(), **attributes)


def write_onnx(path, nodes, shape, opset=17, dtype=TensorProto.FLOAT, out=None, **constants):
    """A graph from `x` to `y`."""
    graph = helper.make_graph(
        nodes,
        "test",
        [helper.make_tensor_value_info("x", dtype, shape)],
        [helper.make_tensor_value_info("y", out or TensorProto.FLOAT, None)],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()],
    )
    opsets = [helper.make_opsetid("", opset)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=9), path)
    return path
