"""Finds the data in a file or folder, and the reader for it."""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from mantlet.data import downloads
from mantlet.data.formats import arrays, cifar, idx, images, svhn
from mantlet.data.samples import Part, Samples, Source, joined, listed, part_named, reading
from mantlet.errors import InputError
from mantlet.progress import log

_KINDS = "IDX, Parquet, .npz, .npy, CSV, CIFAR .bin, SVHN .mat, or a folder of images a class"
_SUFFIXES = {
    **{".parquet": "parquet", ".pq": "parquet", ".npz": "npz", ".npy": "npy", ".mat": "mat"},
    **{".csv": "csv", ".tsv": "csv", ".csv.gz": "csv", ".tsv.gz": "csv"},
}
_ALONE = {".txt": "csv", ".data": "csv", ".bin": "cifar"}
"""Suffixes that mean data only when the user names the file."""
_SHARD = re.compile(r"(^|[-_])\d+(-of-\d+)?(-[0-9a-f]{8,})?(?=\.)")
_DEEPEST = 3


def read_path(given: str | os.PathLike) -> Source:
    if given == "":
        raise InputError("--data is empty; give a file, a folder or a name")
    path = Path(os.path.expanduser(given))  # noqa: PTH111 - Path's raises at an unknown user
    with reading(path, "data"):
        is_folder, is_file = path.is_dir(), path.is_file()
    if is_file:
        return _read_file(path)
    if is_folder:
        if source := _read_folder(path, _DEEPEST):
            return source
        held = [entry.name for entry in images.visible(path)]
        if not held:
            raise InputError(f"{path} is an empty folder")
        raise InputError(f"{path} holds no data ({_KINDS}), only {listed(held)}")
    if str(given).lower() in downloads.NAMED:
        return downloads.read_named(str(given).lower(), read_path)
    raise InputError(
        f"{path} does not exist as a file or folder; the names that can be downloaded are "
        f"{', '.join(downloads.NAMED)}"
    )


def _kind(path: Path) -> str | None:
    name = path.name.lower()
    if idx.NAME.search(name):
        return "idx"
    if cifar.NAME.match(name):
        return "cifar"
    return next((kind for suffix, kind in _SUFFIXES.items() if name.endswith(suffix)), None)


def _read_file(path: Path) -> Source:
    kind = _kind(path) or _ALONE.get(path.suffix.lower())
    if kind is None:
        raise InputError(f"{path} is not a kind of data that mantlet reads: {_KINDS}")
    if kind in ("idx", "npy"):
        beside = [file for file in images.visible(path.parent) if _kind(file) == kind]
        partners = idx.idx_partners if kind == "idx" else arrays.npy_partners
        return _read_files(kind, partners(path, beside) or [path])
    return _read_files(kind, [path])


def _read_folder(folder: Path, depth: int) -> Source | None:
    entries = images.visible(folder)
    inner = [entry for entry in entries if entry.is_dir()]
    splits = [entry for entry in inner if part_named(entry.name, whole=True) != "all"]
    if not splits and len(inner) > 1:
        splits = [entry for entry in inner if part_named(entry.name) != "all"]
        splits = splits if len(splits) == len(inner) else []
    if splits and (source := _read_split_folders(splits)):
        return source
    # Pictures come before files, as a table beside class folders only lists them.
    if _are_classes(inner) and (pictures := images.class_folders(folder)):
        return images.decoded({part_named(folder.resolve().name, whole=True): pictures})
    if files := _data_files(folder):
        return _read_files(*files)
    if any(map(images.is_picture, entries)) and not inner and depth == _DEEPEST:
        raise InputError(f"{folder} holds pictures without labels; give each class a subfolder")
    found = {e: source for e in inner if depth and (source := _read_folder(e, depth - 1))}
    if len(found) > 1:
        raise InputError(f"{folder} holds data in {listed(e.name for e in found)}; name one")
    return next(iter(found.values()), None)


def _are_classes(folders: Sequence[Path]) -> bool:
    """Most hold pictures themselves. One folder of plots beside data files is not a class."""
    holding = sum(any(map(images.is_picture, images.visible(folder))) for folder in folders)
    beside_files = bool(folders) and any(map(_kind, images.visible(folders[0].parent)))
    return holding > (1 if beside_files else 0) and 2 * holding >= len(folders)


def _read_split_folders(folders: Sequence[Path]) -> Source | None:
    parts = {part_named(folder.name): folder for folder in folders}
    if len(parts) < len(folders):
        raise InputError(f"{listed(folders)} name the same split twice; keep one of each")
    pictures = {part: found for part, f in parts.items() if (found := images.class_folders(f))}
    files = {part: held for part, f in parts.items() if not pictures and (held := _data_files(f))}
    if not pictures and not files:
        return None
    for part in parts.keys() - pictures.keys() - files.keys():
        log.warning("%s holds no labelled data, and is left out.", parts[part])
    if pictures:
        return images.decoded(pictures)
    if all(kind == "parquet" for kind, _ in files.values()):
        return _read_parquet({part: paths for part, (_, paths) in files.items()})
    return {part: joined(list(_read_files(*held).values())) for part, held in files.items()}


def _data_files(folder: Path) -> tuple[str, list[Path]] | None:
    """The folder's data files, of one kind. Those that name a split outrank stray ones."""
    kinds: dict[str, list[Path]] = {}
    for file in images.visible(folder):
        if (kind := _kind(file)) and file.is_file():
            kinds.setdefault(kind, []).append(file)
    named = {k: v for k, v in kinds.items() if any(part_named(f.name) != "all" for f in v)}
    kinds = named or kinds
    if len(kinds) > 1:
        examples = listed(files[0].name for files in kinds.values())
        raise InputError(f"{folder} holds several kinds of data ({examples}); name one file")
    return next(iter(kinds.items()), None)


def _read_files(kind: str, paths: Sequence[Path]) -> Source:
    together: dict[str, Callable[[Sequence[Path]], Source]] = {
        "idx": idx.read_idx,
        "npy": arrays.read_npy,
        "cifar": cifar.read_cifar,
    }
    if kind in together:
        return together[kind](paths)
    parts = _by_part(paths)
    if kind == "parquet":
        return _read_parquet(parts)
    if kind == "csv":
        from mantlet.data.formats.delimited import read_tables

        return read_tables(parts)
    shards: dict[Part, list[Samples]] = {}
    for part, files in parts.items():
        for file in files:
            source = arrays.read_npz(file) if kind == "npz" else {part: svhn.read_svhn(file)}
            for inner, samples in source.items():
                shards.setdefault(inner, []).append(samples)
    return {part: joined(found) for part, found in shards.items()}


def _by_part(paths: Sequence[Path]) -> dict[Part, list[Path]]:
    """Files of one part must be shards: their names differ in numbers alone."""
    parts: dict[Part, list[Path]] = {}
    for path in paths:
        parts.setdefault(part_named(path.name), []).append(path)
    if "train" in parts and "all" in parts:
        strays = listed(path.name for path in parts.pop("all"))
        log.info("Left out, as not named as training or test data: %s.", strays)
    for files in parts.values():
        stems = {_SHARD.sub("", file.name.lower()) for file in files}
        if len(stems) > 1:
            raise InputError(
                f"{files[0].parent} holds several data sets ({listed(f.name for f in files)}); "
                "name one file, or keep one training and one test file in the folder"
            )
    return parts


def _read_parquet(parts: dict[Part, list[Path]]) -> Source:
    from mantlet.data.formats.parquet import read_parquet

    return read_parquet(parts)
