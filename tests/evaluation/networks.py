"""Random networks that between them use every operator that has a certificate."""

import math

import numpy as np

from mantlet.network import Builder, ops
from tests.attacks.models import digit_model

ACTIVATIONS = [
    ops.Relu(),
    ops.LeakyRelu(0.1),
    ops.LeakyRelu(-0.5),
    ops.Clip(-0.2, 0.5),
    ops.Clip(0.0, math.inf),
    ops.Sigmoid(),
    ops.Tanh(),
    ops.Elu(1.0),
    ops.Elu(2.0),
    ops.Silu(),
    ops.Gelu(),
    ops.Gelu(tanh_form=True),
    ops.Quantize(0.002, -500, 500),
    ops.HardSwish(),
    ops.Softplus(),
]


class Maker(Builder):
    def __init__(self, shape, seed):
        super().__init__(shape)
        self.random = np.random.default_rng(seed)

    def values(self, *shape, gain=1.0):
        return (self.random.normal(size=shape) * gain).astype("f4")

    def dense(self, outputs):
        inputs = math.prod(self.shape())
        if len(self.shape()) > 1:
            self.add(ops.Reshape((inputs,)))
        weight = self.values(outputs, inputs, gain=2 / math.sqrt(inputs))
        return self.add(ops.Dense(weight, self.values(outputs, gain=0.3)))

    def conv(self, outputs, kernel, *inputs, groups=1, **window):
        channels = self.shape(*inputs)[0] // groups
        gain = 2 / math.sqrt(channels * math.prod(kernel))
        weight, bias = self.values(outputs, channels, *kernel, gain=gain), self.values(outputs) / 4
        return self.add(ops.Conv(weight, bias, groups=groups, **window), *inputs)


def dense_network(activation, seed, classes=3):
    maker = Maker((6,), seed)
    for _ in range(3):
        maker.dense(12)
        maker.add(activation)
    maker.dense(classes)
    return maker.network()


def branching_network(activation, seed):
    maker = Maker((2, 7, 6), seed)
    maker.add(ops.Affine(maker.values(2, 1, 1) + 2, maker.values(2, 1, 1)))
    maker.conv(4, (3, 2), strides=(1, 1), pads=(1, 0, 1, 1))
    trunk = maker.add(activation)
    maker.conv(4, (3, 3), pads=(1, 1, 1, 1), groups=2)
    maker.add(ops.Add(), trunk, maker.add(activation))
    pooled = maker.add(ops.MaxPool((3, 2), (2, 2), (1, 0, 1, 0)))
    strided = maker.conv(3, (2, 2), trunk, strides=(2, 2), pads=(0, 0, 1, 0))
    maker.add(ops.Concat(0), pooled, maker.add(activation, strided))
    maker.add(ops.AveragePool((2, 2), (1, 1)))
    maker.add(ops.Transpose((2, 0, 1)))
    maker.add(ops.Slice(1, 0, 6))
    values = maker.dense(10)
    maker.add(ops.Mul(), values, maker.add(ops.Sigmoid()))
    maker.dense(4)
    return maker.network()


def digit_network(before=(), between=(), after=()):
    """`digit_model` as a graph, with more operators at its input, in its middle or at its end."""
    first, second = (
        ops.Dense(layer.weight.numpy(), layer.bias.numpy()) for layer in digit_model()[1::2]
    )
    builder = Builder((1, 28, 28))
    for op in (*before, ops.Reshape((784,)), first, ops.Relu(), *between, second, *after):
        builder.add(op)
    return builder.network()
