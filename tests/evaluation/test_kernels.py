import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from mantlet.evaluation.kernels import in_bfloat16, streamlined
from mantlet.network import ops, to_module
from tests.evaluation.networks import Maker, branching_network


def scores_and_gradient(module, shape):
    x = torch.rand(3, *shape, generator=torch.Generator().manual_seed(0), requires_grad=True)
    scores = module(x)
    return scores, torch.autograd.grad(scores.square().sum(), x)[0]


def assert_same_function(network):
    plain, fast = (
        scores_and_gradient(to_module(form), network.input_shape)
        for form in (network, streamlined(network))
    )
    torch.testing.assert_close(fast, plain, atol=1e-3, rtol=1e-3)


def sizes(count, least, most):
    return st.tuples(*[st.integers(least, most)] * count)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.integers(1, 3), sizes(2, 1, 9), sizes(2, 1, 5), sizes(2, 1, 4), sizes(4, 0, 4))
def test_a_mirrored_convolution_has_pytorchs_gradient(channels, size, kernel, strides, pads):
    assume(all(size[i] + pads[i] + pads[i + 2] >= kernel[i] for i in (0, 1)))
    maker = Maker((channels, *size), seed=0)
    maker.conv(2, kernel, strides=strides, pads=pads)
    maker.add(ops.Tanh())
    maker.dense(3)
    assert_same_function(maker.network())


def test_streamlining_keeps_a_branching_network():
    assert_same_function(branching_network(ops.Relu(), seed=0))


def test_bfloat16_is_close_but_not_equal():
    maker = Maker((3, 16, 16), seed=0)
    maker.conv(16, (3, 3))
    maker.add(ops.Tanh())
    maker.dense(3)
    network = streamlined(maker.network())
    exact, rough = (
        scores_and_gradient(make(network), network.input_shape)[1].flatten()
        for make in (to_module, in_bfloat16)
    )
    assert not torch.equal(exact, rough)
    assert torch.cosine_similarity(exact, rough, dim=0) == pytest.approx(1, abs=1e-3)
