"""Each operator's four definitions agree with one another."""

import numpy as np
import pytest
import torch

from mantlet.network import (
    INPUT,
    Builder,
    Runner,
    interval_bounds,
    ops,
    read_network,
    save,
    to_module,
)
from tests.network.helpers import assert_computes, kinds, noise

MAP = (4, 7, 6)
UNIT = np.full((4, 1, 1), 2.0**-10) * [[[1]], [[2]], [[3]], [[4]]]
CASES = [
    (ops.Dense(noise(3, 5), noise(3)), (5,)),
    (ops.RowDense(noise(3, 5), noise(3)), (2, 5)),
    (ops.Conv(noise(6, 2, 3, 2), noise(6), (2, 1), (0, 1, 2, 0), (1, 2), 2), MAP),
    (ops.Conv(noise(2, 4, 3, 3), noise(2), pads=(1, 1, 1, 1)), MAP),
    (ops.Affine(noise(4, 1, 1), noise(7, 6)), MAP),
    (ops.MaxPool((3, 2), (2, 2), (0, 0, 2, 1)), MAP),
    (ops.MaxPool((3, 3), (2, 2), (1, 1, 1, 1)), MAP),
    (ops.AveragePool((7, 6), (1, 1)), MAP),
    *[
        (ops.AveragePool((3, 3), (2, 1), pads, count), MAP)
        for pads in [(1, 1, 1, 1), (0, 2, 1, 0)]
        for count in (False, True)
    ],
    (ops.PRelu(noise(4, 1, 1)), MAP),
    (ops.PRelu(noise(7, 6)), MAP),
    (ops.LayerNorm(noise(6), noise(6, seed=1), 1e-5), MAP),
    (ops.Quantize(0.25, -5, 6, ops.Accumulator(UNIT, UNIT * 4)), MAP),
    (ops.Quantize(0.25, -5, 6, ops.Accumulator(UNIT, UNIT * 4, UNIT * 8, pivot=2)), MAP),
    *[
        (op, MAP)
        for op in [
            *(ops.Relu(), ops.LeakyRelu(0.1), ops.LeakyRelu(-0.5), ops.Elu(0.7), ops.Sigmoid()),
            *(ops.Clip(0.0, 6.0), ops.Clip(-np.inf, 0.5), ops.Tanh(), ops.Silu(), ops.Gelu()),
            *(ops.Gelu(True), ops.HardSwish(), ops.Softplus(), ops.Erf(), ops.Exp(), ops.Log()),
            *(ops.Power(2), ops.Power(3), ops.Power(-1), ops.Power(0.5), ops.Power(-0.75)),
            *(ops.Quantize(0.25, -5, 6), ops.DynamicQuantize(), ops.Floor(), ops.Sign()),
            *(
                ops.Step(),
                ops.DynamicQuantize(symmetric=True),
                ops.Softmax(),
                ops.LogSoftmax(),
                ops.Add(),
                ops.Mul(),
                ops.Concat(1),
            ),
            *(ops.Reshape((28, 6)), ops.Transpose((2, 0, 1)), ops.Slice(1, 1, 6, 2)),
            *(ops.Take(0, (3, 0, 1, 1)), ops.Pad((1, 0, 2), (0, 3, 0))),
        ]
    ],
    (ops.MatMul(), (2, 5, 5)),
    *[(ops.Largest(count), (size,)) for count, size in [(1, 3), (2, 2), (2, 10), (3, 7)]],
]
each_case = pytest.mark.parametrize(("op", "shape"), CASES, ids=[c[0].describe() for c in CASES])


def network_of(op, shape):
    builder = Builder(shape)
    two = isinstance(op, ops.Add | ops.Mul | ops.MatMul | ops.Concat)
    inputs = [INPUT, builder.add(ops.Tanh())] if two else [INPUT]
    builder.add(op, *inputs)
    builder.add(ops.Reshape((int(np.prod(builder.shape())),)))
    return builder.network()


def samples(op, shape):
    x = 2 * noise(5, *shape, seed=7)
    positive = isinstance(op, ops.Log) or (isinstance(op, ops.Power) and op.exponent % 1)
    return np.abs(x) + 1 if positive else x


def test_every_operator_has_a_case():
    named = {name for name in ops.__all__ if name not in ("Op", "Accumulator")}
    classes = [c for c in map(vars(ops).get, named) if hasattr(c, "__dataclass_fields__")]
    assert {*classes, *ops.Standard.__subclasses__()} == {type(op) for op, _ in CASES}


@each_case
def test_pytorch_onnxruntime_and_the_expansion_agree(op, shape):
    network, x = network_of(op, shape), samples(op, shape)
    expected = Runner(network)(x)
    assert expected.shape == (5, network.classes)
    assert_computes(network, x, expected, 1e-5)
    assert_computes(network.expanded(), x, expected, 1e-5)


@each_case
def test_bounds_hold_and_close_on_a_point(op, shape):
    network, x = network_of(op, shape), torch.from_numpy(samples(op, shape)).double()
    module, last = to_module(network).double(), network.nodes[-1].name
    low, high = interval_bounds(network, x - 0.6, x + 0.6)[last]
    generator = torch.Generator().manual_seed(0)
    for attempt in range(30):
        offset = torch.rand(x.shape, generator=generator) * 2 - 1
        y = module(x + 0.6 * (offset.sign() if attempt % 2 else offset).double())
        assert (low <= y + 1e-9).all() and (y <= high + 1e-9).all()
    if not isinstance(op, ops.DynamicQuantize):
        for end in module.bounds(x, x)[last]:
            torch.testing.assert_close(end, module(x))


@each_case
def test_a_saved_network_reads_back(op, shape, tmp_path):
    builder = Builder((int(np.prod(shape)),))
    builder.add(ops.Reshape(shape))
    for node in network_of(op, shape).nodes:
        builder.add(
            node.op, *(name.replace(INPUT, "reshape") for name in node.inputs[:-1]), builder.last
        )
    builder.add(ops.Dense(noise(3, *builder.shape()), noise(3)))
    network, x = builder.network(), samples(op, shape).reshape(5, -1)
    save(network, tmp_path / "m.onnx")
    again = read_network(tmp_path / "m.onnx")
    assert_computes(again, x, Runner(network)(x))
    if isinstance(op, ops.Quantize | ops.Gelu | ops.Silu | ops.HardSwish):
        assert kinds(again).count(type(op).__name__) == 1 and "Mul" not in kinds(again)


@pytest.mark.parametrize(("op", "shape"), [c for c in CASES if isinstance(c[0], ops.Quantize)])
def test_rounding_passes_gradients_and_stays_within_its_slack(op, shape):
    x = torch.from_numpy(noise(50, *shape)).requires_grad_()
    y = to_module(network_of(op, shape))(x).reshape(x.shape)
    y.sum().backward()
    inside = (x > op.low * op.scale) & (x < op.high * op.scale)
    assert (x.grad[inside] == 1).all() and not x.grad[x.abs() > 2].any()
    assert (y - x)[inside].abs().max() <= op.scale / 2 + op.slack + 1e-6


def test_bounds_are_differentiable_in_the_weights():
    module = to_module(network_of(*CASES[2]), trainable=True)
    x = torch.from_numpy(noise(2, *MAP))
    low, high = module.bounds(x - 0.1, x + 0.1)["conv"]
    (high - low).sum().backward()
    weight = module.layers[0].weight
    assert torch.equal(weight.grad.sign(), weight.detach().sign())


def test_builder_refuses_shapes_that_do_not_fit():
    with pytest.raises(ValueError, match="4 channels, not 3"):
        Builder((3, 8, 8)).add(ops.Conv(noise(2, 4, 3, 3), noise(2)))
