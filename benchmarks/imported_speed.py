"""An imported model's forward and backward pass, against the same module in native PyTorch.

Both sides are frozen and in evaluation mode, and the gradient is the input's, as in an attack.
The two take turns, and each figure is a median. Then the cost of import, at ten times the size.
"""

import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import torch
from support import sized
from torch import nn

import mantlet

SECONDS_A_CASE = sized(2, 0)
IMPORT = """
import pathlib, sys, time
import onnx, onnxruntime
from mantlet.network import read_network
started = time.perf_counter()
read_network(sys.argv[1])
seconds = time.perf_counter() - started
print(seconds, pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
"""


class Residual(nn.Sequential):
    def forward(self, x):
        return (x + super().forward(x)).relu_()


class Excite(nn.Sequential):
    def forward(self, x):
        return x * super().forward(x)


class Tokens(nn.Module):
    def forward(self, x):
        return x.flatten(2).transpose(1, 2)


def unit(inputs, outputs, size=3, stride=1, groups=1):
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return conv, nn.BatchNorm2d(outputs)


def mlp(width=256):
    layers = nn.Linear(784, width), nn.ReLU(True), nn.Linear(width, 128), nn.ReLU(True)
    return nn.Sequential(nn.Flatten(), *layers, nn.Linear(128, 10))


def cnn():
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 5), nn.ReLU(True), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 5), nn.ReLU(True), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(512, 100), nn.ReLU(True), nn.Linear(100, 10)),
    )


def resnet(blocks=1):
    layers, before = [], 3
    for width in (16, 32, 64):
        layers += [*unit(before, width, stride=1 + (width > 16)), nn.ReLU(True)]
        for _ in range(blocks):
            layers.append(Residual(*unit(width, width), nn.ReLU(True), *unit(width, width)))
        before = width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))


def mobile():
    layers = [*unit(3, 16, stride=2), nn.Hardswish()]
    for width in (16, 32):
        gate = nn.Conv2d(width, 8, 1), nn.SiLU(), nn.Conv2d(8, width, 1), nn.Hardsigmoid()
        layers += [*unit(width, width, groups=width), nn.ReLU6()]
        layers += [Excite(nn.AdaptiveAvgPool2d(1), *gate), *unit(width, 2 * width, 1), nn.SiLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))


def sensor():
    return nn.Sequential(
        *(nn.Conv1d(6, 32, 7), nn.ReLU(True), nn.MaxPool1d(2), nn.Conv1d(32, 32, 5), nn.ReLU(True)),
        *(nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(32, 6)),
    )


def transformer():
    layers = [nn.TransformerEncoderLayer(64, 4, 128, 0, "gelu", batch_first=True) for _ in range(2)]
    return nn.Sequential(
        nn.Conv2d(3, 64, 4, 4), Tokens(), *layers, nn.Flatten(), nn.Linear(4096, 10)
    )


MODELS = {
    "MLP": (mlp, (1, 28, 28)),
    "small CNN": (cnn, (1, 28, 28)),
    "ResNet": (resnet, (3, 32, 32)),
    "MobileNet": (mobile, (3, 64, 64)),
    "1-D CNN": (sensor, (6, 128)),
    "transformer": (transformer, (3, 32, 32)),
}


def exported(module, shape, path):
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module.eval(), (torch.rand(1, *shape),), path, dynamo=False)
    return path


def one_pass(module, x):
    started = time.perf_counter()
    torch.autograd.grad(module(x).sum(), x)
    return time.perf_counter() - started


def compare(native, imported, x):
    torch.testing.assert_close(imported(x), native(x), atol=1e-4, rtol=1e-3)
    turns, until = [], time.perf_counter() + SECONDS_A_CASE
    while len(turns) < 7 or time.perf_counter() < until:
        turns.append((one_pass(native, x), one_pass(imported, x)))
    return [statistics.median(side) for side in zip(*turns, strict=True)]


def import_cost(path):
    """In a fresh process, so that no run inherits memory that another has already paged in."""
    done = subprocess.run([sys.executable, "-c", IMPORT, path], capture_output=True, check=True)
    seconds, peak = map(float, done.stdout.split())
    return f"{path.stat().st_size / 1e6:6.1f} MB file {seconds:6.2f} s {peak / 1e3:6.0f} MB at peak"


def main(path):
    print(f"{'model':12} {'batch':>5} {'native ms':>10} {'imported ms':>12} {'ratio':>6}")
    for name, (make, shape) in MODELS.items():
        native = make()
        imported = mantlet.load(exported(native, shape, path))
        native.requires_grad_(False)
        for batch in (1, sized(128, 2)):
            theirs, ours = compare(native, imported, torch.rand(batch, *shape, requires_grad=True))
            print(
                f"{name:12} {batch:5} {theirs * 1e3:10.3f} {ours * 1e3:12.3f} {ours / theirs:6.2f}"
            )
    for width in sized((2_000, 20_000), (20,)):
        print(f"import, MLP of width {width:6}:  ", import_cost(exported(mlp(width), (784,), path)))
    for blocks in sized((10, 100), (1,)):
        model = exported(resnet(blocks), (3, 32, 32), path)
        print(f"import, ResNet of {3 * blocks:3} blocks:", import_cost(model))


if __name__ == "__main__":
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder) / "model.onnx")
