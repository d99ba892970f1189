"""Random changes to a batch of images that keep their labels. Each may overwrite the batch."""

import math
from collections.abc import Callable

import torch
from torch import Generator, Tensor
from torch.nn import functional as F


def _uniform(like: Tensor, generator: Generator, reach: float) -> Tensor:
    """One number an image, up to `reach` either way."""
    return like.new_empty(len(like)).uniform_(-reach, reach, generator=generator)


def _moved(images: Tensor, generator: Generator, reach: int) -> Tensor:
    height, width = images.shape[2:]
    padded = F.pad(images, (reach,) * 4, mode="replicate")
    down, across = torch.randint(
        2 * reach + 1, (2, len(images)), generator=generator, device=images.device
    )
    windows = padded.unfold(2, height, 1).unfold(3, width, 1)
    return windows[torch.arange(len(images), device=images.device), :, down, across]


def shift(images: Tensor, generator: Generator) -> Tensor:
    """Moves half of the batch by up to a pixel along each axis."""
    half = len(images) // 2
    images[:half] = _moved(images[:half], generator, 1)
    return images


def crop(images: Tensor, generator: Generator) -> Tensor:
    """Moves each image by up to an eighth of its side."""
    return _moved(images, generator, min(images.shape[2:]) // 8)


def flip(images: Tensor, generator: Generator) -> Tensor:
    """Mirrors every other image. The batch is in random order already."""
    images[::2] = images[::2].flip(3)
    return images


def _mapped(images: Tensor, rows: list[list[Tensor]], mode: str) -> Tensor:
    matrices = torch.stack([torch.stack(row, 1) for row in rows], 1)
    grid = F.affine_grid(matrices, list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, mode, "border", align_corners=False).clamp_(0, 1)


def warp(images: Tensor, generator: Generator) -> Tensor:
    """Turns, shears, stretches and moves most of the batch a little, as handwriting varies."""
    part = images[len(images) // 4 :]
    turn, shear, wide, tall, across, down = (
        _uniform(part, generator, reach) for reach in (0.15, 0.1, 0.1, 0.1, 0.1, 0.1)
    )
    rows = [[1 + wide, shear - turn, across], [shear + turn, 1 + tall, down]]
    # Interpolating would blur strokes, and leave an attacker more grey pixels than real data has.
    part.copy_(_mapped(part, rows, "nearest"))
    return images


def blend(images: Tensor, generator: Generator) -> Tensor:
    """Verma and Swami's: 30% of another image, turned, and Gaussian noise of 0.3."""
    angle = _uniform(images, generator, math.pi)
    cos, sin, zero = angle.cos(), angle.sin(), torch.zeros_like(angle)
    others = _mapped(images.roll(1, 0), [[cos, -sin, zero], [sin, cos, zero]], "bilinear")
    noise = torch.empty_like(images).normal_(0, 0.3, generator=generator)
    return images.lerp_(others, 0.3).add_(noise).clamp_(0, 1)


AUGMENTATIONS: dict[str, Callable[[Tensor, Generator], Tensor]] = {
    change.__name__: change for change in (shift, crop, flip, warp, blend)
}
