"""Small random networks that between them use every operator, and ways to run their firmware."""

import dataclasses
import sys
from functools import cache

import numpy as np
import ziglang
from unicorn import arm_const

import mantlet
from mantlet.masking import quantise
from mantlet.masking.program import Axis, Convolution, Grid, Program
from mantlet.network import Builder, Runner, ops
from mantlet.side_channel.simulator.machine import BUFFERS
from mantlet.side_channel.simulator.program import Program as Elf
from tests.side_channel.arm import REGISTERS, oracle

ZIG = [sys.executable, "-m", "ziglang"]
CLANG = [*ZIG, "clang", "-ffreestanding", f"-isystem{ziglang.__path__[0]}/lib/include"]


class RandomNetwork(Builder):
    def __init__(self, shape, seed=0):
        super().__init__(shape)
        self.rng = np.random.default_rng(seed)

    def normal(self, *shape, spread=1.0):
        return (spread * self.rng.standard_normal(shape)).astype(np.float32)

    def conv(self, outputs, kernel, source=None, **settings):
        depth = self.shape(source)[0] // settings.get("groups", 1)
        weight = self.normal(outputs, depth, *kernel, spread=1.5 / np.sqrt(depth * np.prod(kernel)))
        op = ops.Conv(weight, self.normal(outputs, spread=0.2), **settings)
        return self.add(op, source or self.last)

    def dense(self, outputs):
        inputs = int(np.prod(self.shape()))
        self.add(ops.Reshape((inputs,)))
        weight = self.normal(outputs, inputs, spread=2 / np.sqrt(inputs))
        return self.add(ops.Dense(weight, self.normal(outputs, spread=0.2)))

    def batch_norm(self):
        shape = (self.shape()[0],) + (1,) * (len(self.shape()) - 1)
        return self.add(ops.Affine(self.normal(*shape), self.normal(*shape, spread=0.3)))


def convolutions(b):
    mean = np.array([0.4, 0.5, 0.6], np.float32).reshape(3, 1, 1)
    b.add(ops.Affine(np.float32(4), -4 * mean))
    b.conv(6, (3, 2), pads=(1, 0, 2, 1), strides=(1, 2))
    skip = b.add(ops.Relu())
    b.conv(6, (3, 3), groups=6, pads=(1, 2, 1, 2), dilations=(1, 2))
    b.add(ops.Clip(0.0, 6.0))
    b.conv(6, (2, 2), groups=2, pads=(1, 1, 1, 1), dilations=(2, 2))
    b.add(ops.Add(), b.last, skip)
    b.add(ops.Relu())
    b.add(ops.MaxPool((3, 2), (2, 2), (1, 0, 1, 1)))
    b.batch_norm()
    b.conv(18, (2, 2), pads=(0, 1, 1, 0))
    b.add(ops.LeakyRelu(0.1))
    b.add(ops.AveragePool((2, 2), (2, 1), (1, 0, 0, 0)))
    b.dense(5)


def branches(b):
    b.conv(4, (1, 1))
    maps = b.add(ops.Elu())
    b.add(ops.AveragePool((6, 6), (1, 1)))
    b.conv(4, (1, 1))
    b.add(ops.Mul(), maps, b.add(ops.Sigmoid()))
    b.add(ops.Concat(0), b.last, "input", maps, maps)
    b.add(ops.Pad((1, 0, 0), (0, 0, 0)))
    b.add(ops.Slice(1, 1, 6, 2))
    b.add(ops.MaxPool((2, 2), (1, 2)))
    b.add(ops.Transpose((2, 0, 1)))
    b.dense(3)


def threshold(b):
    b.add(ops.Affine(np.float32(5), np.float32(-2)))
    b.add(ops.Clip(0.0, 1.0))
    b.add(ops.AveragePool((2, 2), (2, 2)))
    b.dense(9)
    b.add(ops.Quantize(0.05, -128, 127))
    b.dense(4)
    b.add(ops.Relu())


def with_activation(op):
    def make(b):
        for _ in range(3):
            b.dense(12)
            b.add(op)
        b.dense(4)

    return make


def tiny(b):
    b.dense(5)
    b.add(ops.Relu())
    b.dense(3)


ACTIVATIONS = [
    ops.Sigmoid(),
    ops.Tanh(),
    ops.Silu(),
    ops.Gelu(),
    ops.Gelu(tanh_form=True),
    ops.Elu(0.7),
    ops.HardSwish(),
]
MAKERS = {"convolutions": convolutions, "branches": branches, "threshold": threshold, "tiny": tiny}
MAKERS |= {op.describe(): with_activation(op) for op in ACTIVATIONS}


@cache
def network_and_data(name):
    """The labels are the float network's own answers."""
    shape = (1, 2, 2) if name == "tiny" else (3, 6, 6)
    builder = RandomNetwork(shape)
    MAKERS[name](builder)
    network = builder.network()
    x = (builder.rng.integers(0, 256, (600, *shape)) / 255).astype(np.float32)
    data = mantlet.load_data((x, np.arange(600) % 2))
    labelled = dataclasses.replace(data.train, y=Runner(network)(data.train.x).argmax(1))
    return network, dataclasses.replace(data, read_train=lambda: labelled)


@cache
def integer_model(name, approximation="chebyshev-5"):
    return quantise(*network_and_data(name), approximation=approximation, max_loss=100)


def with_checksum(model):
    """Its "label" is a weighted sum of the scores, so that every bit of them is compared."""
    old = model.program
    program = Program(old.sizes[0], old.levels, old.steps[: old.scores], old.scores)
    classes = old.sizes[old.scores]
    weights = np.arange(1, 2 * classes, 2).reshape(1, 1, classes)
    grid = Grid(Axis(), Axis(), classes)
    program.append(Convolution("checksum", (old.scores,), grid, weights, np.array([1 << 29])))
    return dataclasses.replace(model, program=program)


def sharings(model, count=6):
    """Codes and their two shares: extreme and random inputs, under extreme and random masks."""
    rng, size, top = np.random.default_rng(1), model.program.sizes[0], model.coding.levels - 1
    codes = rng.integers(0, top + 1, (count, size), np.uint32)
    codes[0], codes[1], codes[2] = 0, top, top * rng.integers(0, 2, size)
    masks = rng.integers(0, 1 << 32, (count, size), np.uint32)
    masks[2], masks[3], masks[4] = 0, 0xFFFF_FFFF, 0x8000_0000
    return codes, codes - masks, masks


class Board:
    """firmware.elf in Unicorn, with nothing but its segments loaded."""

    def __init__(self, path, name="model"):
        self.elf, self.name = Elf(path), name
        self.core = oracle(self.elf)

    def call(self, function, *buffers):
        """Returns r0, and the last buffer."""
        address = BUFFERS + 64
        for register, content in zip(REGISTERS, buffers, strict=False):
            self.core.mem_write(start := address, bytes(content))
            self.core.reg_write(register, start)
            address += -(-len(bytes(content)) // 8) * 8
        self.core.reg_write(arm_const.UC_ARM_REG_SP, BUFFERS)
        past_the_code = self.elf.code_start | 0xFFFF0
        self.core.reg_write(arm_const.UC_ARM_REG_LR, past_the_code | 1)
        self.core.emu_start(self.elf.symbol(f"{self.name}_{function}").start | 1, past_the_code)
        last = self.core.mem_read(start, len(bytes(content))) if buffers else b""
        return int(np.uint32(self.core.reg_read(REGISTERS[0])).view(np.int32)), last

    def predict_shared(self, share0, share1):
        return np.frombuffer(self.call("predict_shared", share0, share1, bytes(8))[1], np.uint32)

    def words(self, symbol):
        span = self.elf.symbol(f"{self.name}_{symbol}")
        return np.frombuffer(self.core.mem_read(span.start, span.end - span.start), np.uint32)
