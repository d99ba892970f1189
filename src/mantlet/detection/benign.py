"""What an ordinary camera does to an image. None of it should raise the flag."""

import io
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from mantlet.data import Domain

SENSOR_NOISE = 1 / 255
CLEAN, NOISY, JPEG, SHIFTED = "clean", "noisy", "jpeg", "shifted"
AS_CLEAN = CLEAN, SHIFTED
"""Those that stand for new, untouched samples."""
_JPEG_QUALITY = 90
_SHIFT, _SMALLEST_SHIFTED = 2, 24  # pixels


def variants(x: NDArray, domain: Domain, seed: int) -> Iterator[tuple[str, NDArray]]:
    """The samples themselves first, and one copy at a time."""
    yield CLEAN, x
    if domain.is_image:
        yield NOISY, with_noise(x, np.random.default_rng(seed))
        if has_jpeg(domain):
            yield JPEG, as_jpeg(x)
        # A model may know its training photographs by heart. Moved a little, they are new to it.
        if x.shape[1] == 3 and min(x.shape[2:]) >= _SMALLEST_SHIFTED:
            kept, side = slice(-_SHIFT), (_SHIFT, 0)
            yield SHIFTED, np.pad(x[:, :, kept, kept], ((0, 0), (0, 0), side, side), "edge")


def has_jpeg(domain: Domain) -> bool:
    return domain.is_image and len(domain.low) in (1, 3)


def is_bytes(images: NDArray) -> bool:
    return np.allclose(images[:64], to_bytes(images[:64]), atol=1e-5)


def to_bytes(images: NDArray) -> NDArray:
    return np.rint(images * np.float32(255)) / np.float32(255)


def with_noise(images: NDArray, random: np.random.Generator) -> NDArray:
    noisy = random.standard_normal(images.shape, np.float32)
    noisy *= SENSOR_NOISE
    noisy += images
    noisy.clip(0, 1, out=noisy)
    return to_bytes(noisy) if is_bytes(images) else noisy


def as_jpeg(images: NDArray) -> NDArray:
    saved = np.empty_like(images)
    for image, place in zip(images, saved, strict=True):
        pixels = np.rint(255 * image).astype(np.uint8).transpose(1, 2, 0)
        file = io.BytesIO()
        Image.fromarray(pixels if len(image) > 1 else pixels[..., 0]).save(
            file, "jpeg", quality=_JPEG_QUALITY
        )
        place[:] = np.atleast_3d(np.asarray(Image.open(file))).transpose(2, 0, 1)
    return saved / np.float32(255)
