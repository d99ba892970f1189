"""Encoded pictures, decoded only when asked for, and folders of them, one for each class."""

import io
import itertools
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from mantlet.data.samples import MAX_PIXELS, Part, Samples, Source, listed, reading
from mantlet.errors import InputError
from mantlet.progress import Progress, log

_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    *(".pgm", ".ppm", ".pbm"),
)

_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_PROBES = 64
_ORIENTATION = 0x0112

Fetch = Callable[[NDArray[np.int64]], Iterable[tuple[str, bytes | Path]]]
"""Gives the name and content of each of some rows, which ascend."""


@dataclass(frozen=True)
class Pictures:
    origin: str
    fetch: Fetch
    labels: NDArray
    class_names: tuple[str, ...] | None = None


def decoded(parts: Mapping[Part, Pictures]) -> Source:
    """All parts get one shape. It is grey if the pictures are, however they were saved."""
    probes = itertools.chain.from_iterable(map(_probe, parts.values()))
    name, first = next(probes)
    is_colour = _has_colour(first) or any(_has_colour(picture) for _, picture in probes)
    shape = (3 if is_colour else 1, *first.shape[:2])

    def samples(part: Pictures) -> Samples:
        decoder = _Decoder(part.fetch, shape, name)
        whole = (len(part.labels), *shape)
        return Samples(part.origin, whole, lambda: decoder, part.labels, part.class_names, True)

    return {part: samples(pictures) for part, pictures in parts.items()}


def class_folders(folder: Path) -> Pictures | None:
    """None where no subfolder holds a picture."""
    classes = {inner.name: _pictures_under(inner) for inner in visible(folder) if inner.is_dir()}
    files = [file for found in classes.values() for file in found]
    if not files:
        return None
    if empty := [name for name, found in classes.items() if not found]:
        log.warning("%s: folders without pictures are not classes: %s", folder, listed(empty))
    labels = np.repeat(list(classes), [len(found) for found in classes.values()])
    return Pictures(str(folder), lambda rows: ((files[r], Path(files[r])) for r in rows), labels)


def visible(folder: Path) -> list[Path]:
    """A folder's entries in order, without what operating systems and editors leave there."""
    with reading(folder, "a folder"):
        return [folder / name for name in sorted(os.listdir(folder)) if _is_visible(name)]  # noqa: PTH208


def is_picture(path: Path) -> bool:
    return path.name.lower().endswith(_SUFFIXES)


def _is_visible(name: str) -> bool:
    return not name.startswith((".", "~$")) and name not in ("__MACOSX", "__pycache__", "@eaDir")


def _pictures_under(folder: Path) -> list[str]:
    def refuse(error: OSError) -> None:
        raise InputError(f"cannot read {error.filename}: {error.strerror}")

    found = []
    for home, inner, names in os.walk(folder, onerror=refuse):
        inner[:] = sorted(filter(_is_visible, inner))
        pictures = (name for name in sorted(names) if name.lower().endswith(_SUFFIXES))
        found += [home + os.sep + name for name in pictures if _is_visible(name)]
    return found


def _probe(part: Pictures) -> Iterator[tuple[str, NDArray]]:
    """The first pictures, and the first of each class."""
    if not len(part.labels):
        raise InputError(f"{part.origin} holds no samples")
    firsts = np.unique(part.labels, return_index=True, axis=0)[1][:_PROBES]
    rows = np.union1d(np.arange(min(_PROBES, len(part.labels))), firsts)
    for name, content in part.fetch(rows):
        yield name, _decode(name, content)[0]


@dataclass
class _Decoder:
    fetch: Fetch
    shape: tuple[int, ...]
    shaped_like: str
    warned: set[str] = field(default_factory=set)

    def __getitem__(self, rows: NDArray[np.int64]) -> NDArray:
        order = np.argsort(rows)
        channels, height, width = self.shape
        out: NDArray = np.empty((len(rows), height, width, channels), np.uint8)
        progress = Progress("Decoding images", len(rows))
        for place, (name, content) in zip(order, self.fetch(rows[order]), strict=True):
            picture, is_transparent = _decode(name, content)
            if picture.shape[:2] != (height, width):
                raise InputError(
                    f"{name} is {picture.shape[1]}x{picture.shape[0]} pixels, but "
                    f"{self.shaped_like} is {width}x{height}; resize the pictures to one size"
                )
            if is_transparent:
                self._warn(name, "has transparent pixels; the colours stored under them are used")
            if picture.shape[2] > channels:
                if _has_colour(picture):
                    self._warn(name, "is in colour among grey pictures, and is read as grey")
                picture = np.rint(picture @ [[0.299], [0.587], [0.114]]).astype(np.uint8)
            if picture.itemsize > out.itemsize:
                out = _deepened(out)
            out[place] = _deepened(picture) if picture.itemsize < out.itemsize else picture
            progress.advance()
        return out.transpose(0, 3, 1, 2)

    def _warn(self, name: str, fault: str) -> None:
        if fault not in self.warned:
            self.warned.add(fault)
            log.warning("%r %s, as in any others like it.", name, fault)


def _deepened(picture: NDArray) -> NDArray[np.uint16]:
    return picture.astype(np.uint16) * np.uint16(257)


def _has_colour(picture: NDArray) -> bool:
    return bool((picture != picture[..., :1]).any())


def _decode(name: str, content: bytes | Path) -> tuple[NDArray, bool]:
    """Height, width and one or three channels; and whether any pixel is transparent."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    with reading(name, "a picture"), warnings.catch_warnings(action="ignore"):
        try:
            opened = Image.open(
                io.BytesIO(content) if isinstance(content, bytes) else content, formats=_FORMATS
            )
        except UnidentifiedImageError:
            raise InputError(f"{name} is damaged, or is not a picture") from None
        with opened as image:
            if image.width * image.height > MAX_PIXELS:
                raise InputError(
                    f"{name} is {image.width}x{image.height} pixels, over the limit of "
                    f"{MAX_PIXELS:,}"
                )
            image.load()
            if "exif" in image.info and image.getexif().get(_ORIENTATION, 1) != 1:
                ImageOps.exif_transpose(image, in_place=True)
            if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
                return np.asarray(image).astype(np.uint16)[..., None], False
            if image.mode in ("I", "F"):
                raise InputError(f"{name} has 32-bit pixels of unknown range; save them as .npz")
            if not image.has_transparency_data:
                plain = image if image.mode in ("L", "RGB") else image.convert("RGB")
                return np.atleast_3d(np.asarray(plain)), False
            layers = np.asarray(image.convert("RGBA"))
    colour, alpha = layers[..., :3], layers[..., 3]
    if alpha.min() < alpha.max() and (colour == colour[0, 0]).all():
        raise InputError(f"{name} is drawn in transparency alone; save it on a background")
    return colour, bool(alpha.min() < 255)
