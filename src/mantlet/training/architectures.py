"""Networks to train from scratch. An architecture adds the layers between the input and the head.

The classic ones are in their usual forms for 32x32 images, at any width.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from mantlet.network import ops
from mantlet.training.layers import Layers


@dataclass(frozen=True)
class Architecture:
    trunk: Callable[[Layers, Any], object]
    widths: Sequence[int] = ()
    """Given to `trunk`; `--widths` replaces them."""
    activation: str = "relu"
    trunks: int = 1
    """How many of them share the bits of a code."""
    bit_widths: Sequence[int] = ()
    """Each bit's own layers, after its latent."""


def _mlp(layers: Layers, widths: Sequence[int]) -> None:
    for size in widths:
        layers.dense(size)


def _cnn(layers: Layers, widths: Sequence[int]) -> None:
    """Strides in place of pools, and none of the work at full resolution."""
    *channels, hidden = widths
    for size, (kernel, stride) in zip(
        channels, [(4, 2), (3, 1), (3, 2), (3, 1), (3, 2)], strict=True
    ):
        layers.conv(size, kernel, stride)
    layers.dense(hidden)


def _tiny(layers: Layers, widths: Sequence[int]) -> None:
    """Few activations, since on shares each costs as much as a hundred multiplications."""
    *channels, hidden = widths
    for size, kernel in zip(channels, (4, 4, 3), strict=True):
        layers.conv(size, kernel, 2)
    layers.dense(hidden)


def _carlini(layers: Layers, widths: Sequence[int]) -> None:
    for size in widths[:2]:
        layers.conv(size, padded=False)
        layers.conv(size, padded=False)
        layers.max_pool()
    _mlp(layers, widths[2:])


def _madry(layers: Layers, widths: Sequence[int]) -> None:
    for size in widths[:2]:
        layers.conv(size, 5, normalised=False)
        layers.max_pool()
    _mlp(layers, widths[2:])


def _alexnet(layers: Layers, _: object) -> None:
    for stage in (64,), (192,), (384, 256, 256):
        for size in stage:
            layers.conv(size, 5 if len(stage) == 1 else 3)
        layers.max_pool()
    _mlp(layers, (4096, 4096))


def _vgg16(layers: Layers, _: object) -> None:
    for size, repeats in (64, 2), (128, 2), (256, 3), (512, 3), (512, 3):
        for _ in range(repeats):
            layers.conv(size)
        layers.max_pool()


def _mobilenet(layers: Layers, _: object) -> None:
    layers.conv(32)
    for place, (size, repeats) in enumerate([(64, 1), (128, 2), (256, 2), (512, 6), (1024, 2)]):
        for repeat in range(repeats):
            layers.conv(None, stride=2 if place and not repeat else 1)
            layers.conv(size, 1)
    layers.mean_pool()


def _squeezenet(layers: Layers, _: object) -> None:
    layers.conv(96)
    for stage in (16, 16, 32), (32, 48, 48, 64), (64,):
        layers.max_pool()
        for size in stage:
            squeezed = layers.conv(size, 1)
            narrow = layers.conv(4 * size, 1)
            layers.last = squeezed
            layers.add(ops.Concat(0), narrow, layers.conv(4 * size))
    layers.mean_pool()


def _resnet(blocks: int) -> Callable[[Layers, Sequence[int]], None]:
    def trunk(layers: Layers, widths: Sequence[int]) -> None:
        layers.conv(widths[0])
        for place, size in enumerate(widths):
            for block in range(blocks):
                skip, stride = layers.last, 2 if place and not block else 1
                layers.conv(size, stride=stride)
                branch = layers.conv(size, activated=False)
                if stride > 1:
                    layers.last = skip
                    skip = layers.conv(size, 1, stride, activated=False)
                layers.add(ops.Add(), branch, skip)
                layers.activate()
        layers.mean_pool()

    return trunk


def _tanhens(layers: Layers, widths: Sequence[int]) -> None:
    """One trunk of Verma and Swami's ensemble (2019)."""
    for place, size in enumerate(widths):
        layers.conv(size, 3 if place else 5)
        layers.conv(size, stride=2)


ARCHITECTURES: dict[str, Architecture] = {
    "mlp": Architecture(_mlp, (128, 96)),
    "tiny": Architecture(_tiny, (16, 32, 48, 64)),
    "cnn": Architecture(_cnn, (32, 32, 64, 64, 64, 96)),
    "carlini": Architecture(_carlini, (64, 128, 256, 256)),
    "alexnet": Architecture(_alexnet),
    "mobilenet": Architecture(_mobilenet),
    "squeezenet": Architecture(_squeezenet),
    "vgg16": Architecture(_vgg16),
    "resnet8": Architecture(_resnet(1), (16, 32, 64)),
    "resnet18": Architecture(_resnet(2), (64, 128, 256, 512)),
    "madry": Architecture(_madry, (32, 64, 1024)),
    "tanhens": Architecture(_tanhens, (32, 32, 32), "elu", trunks=4, bit_widths=(8, 4, 2)),
}
