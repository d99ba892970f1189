"""Outputs appear whole or not at all, and replace only what mantlet wrote.

A file carries its own mark (see `MARK`). A folder lists the hash of each of its files in
`.mantlet`, so a file that the user added or edited there is never lost.
"""

import hashlib
import json
import mmap
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mantlet import workers
from mantlet.errors import InputError
from mantlet.results import JSON_FORMAT, check_format, to_json

MARK = "mantlet_format"
"""Every lone file that mantlet writes holds this word: as a JSON key, an ONNX metadata key, an
array name or a page's meta tag."""

_LISTING = ".mantlet"


def check_file(path: str | Path) -> Path:
    """Fail now, before long work, if `path` could not be written."""
    path = Path(path)
    if path.is_dir():
        raise InputError(f"{path} is a folder; give a file name")
    if path.exists() and not _is_marked(path):
        raise InputError(f"{path} exists and mantlet did not write it; choose another name")
    _check_parent(path)
    return path


def check_folder(path: str | Path) -> Path:
    """Fail now, before long work, if `path` is not a folder that mantlet may fill."""
    path = Path(path)
    if path.exists() and not path.is_dir():
        raise InputError(f"{path} is a file; give a folder")
    _check_parent(path / _LISTING)
    for name, digest in _listing(path).items():
        file = path / name
        if file.is_file() and file_hash(file) != digest and not _is_marked(file):
            raise InputError(
                f"{file} was changed after mantlet wrote it; move it or choose another folder"
            )
    return path


@contextmanager
def new_file(path: str | Path) -> Iterator[Path]:
    """Yields a scratch path, which becomes `path` if the block succeeds."""
    path = check_file(path).resolve()
    with _scratch_beside(path) as scratch:
        yield scratch / path.name
        (scratch / path.name).replace(path)


@contextmanager
def new_folder(path: str | Path, names: tuple[str, ...] = ()) -> Iterator[Path]:
    """Yields an empty scratch folder, whose files replace the earlier result in `path`.

    `names` are files that the block is sure to write, so that a clash is found before the work.
    """
    with workers.in_turn(Path(path).resolve().parent):
        path = check_folder(path).resolve()
        _refuse_strangers(path, names)
    with _scratch_beside(path) as scratch:
        fresh = scratch / "new"
        fresh.mkdir()
        yield fresh
        written = {name: file_hash(fresh / name) for name in _files(fresh)}
        (fresh / _LISTING).write_text(to_json({"files": written}))
        with workers.in_turn(path.parent):
            _refuse_strangers(check_folder(path), tuple(written))
            _publish(fresh, path, scratch / "old")


def resumable_at(folder: str | Path) -> Path:
    """What the checkpoints of a job that fills `folder` are named after, and lie beside."""
    folder = Path(folder).resolve()
    return folder / "unfinished" if folder.is_dir() and _is_rooted(folder) else folder


def write_json(path: str | Path, result: Any) -> None:
    with new_file(path) as scratch:
        scratch.write_text(to_json(result))


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _is_marked(path: Path) -> bool:
    if not path.is_file():
        return False
    if path.stat().st_size == 0:
        return True  # nothing to lose, and what mktemp hands out
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content.find(MARK.encode()) >= 0


def _check_parent(path: Path) -> None:
    parent = next(folder for folder in path.absolute().parents if folder.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise InputError(f"cannot write {path}: {parent} is not a writable folder")


def _listing(folder: Path) -> dict[str, str]:
    """The files of the earlier result. Only names that really lie inside the folder count."""
    if not (folder / _LISTING).is_file():
        return {}
    try:
        record = json.loads((folder / _LISTING).read_text())
        check_format(folder / _LISTING, record[MARK], JSON_FORMAT)
        listed = dict(record["files"])
    except InputError:
        raise
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{folder / _LISTING} is damaged; choose another folder") from error
    home = folder.resolve()
    ours = {name: listed[name] for name in listed if home in (home / name).resolve().parents}
    for inner in [Path(name).parent for name in ours if name.endswith("/" + _LISTING)]:
        # A stage that ran again into its own subfolder has the newer word on it.
        ours |= {(inner / name).as_posix(): h for name, h in _listing(folder / inner).items()}
    return ours


def _files(folder: Path) -> list[str]:
    found = (path for path in folder.rglob("*") if not path.is_dir())
    return sorted(path.relative_to(folder).as_posix() for path in found)


def _refuse_strangers(folder: Path, names: tuple[str, ...]) -> None:
    ours = _listing(folder)
    for name in names:
        _check_parent(folder / name)
        if os.path.lexists(folder / name) and name not in ours:
            raise InputError(
                f"{folder / name} exists and mantlet did not write it; choose another folder"
            )


def _is_rooted(folder: Path) -> bool:
    """Whether the folder itself cannot, or should not, be renamed."""
    in_use = Path.cwd().is_relative_to(folder)
    return in_use or os.path.ismount(folder) or not os.access(folder.parent, os.W_OK)


@contextmanager
def _scratch_beside(path: Path) -> Iterator[Path]:
    """On the same file system as `path`, so that renaming is atomic."""
    path.parent.mkdir(parents=True, exist_ok=True)
    home = path if path.is_dir() and _is_rooted(path) else path.parent
    with tempfile.TemporaryDirectory(prefix=".mantlet-", dir=home) as scratch:
        yield Path(scratch)


def _publish(fresh: Path, path: Path, attic: Path) -> None:
    """Swap whole folders where that moves nothing of the user's; else swap our files alone."""
    ours = {*_listing(path), _LISTING}
    if not path.exists():
        moves = [(fresh, path)]
    elif not _is_rooted(path) and ours.issuperset(_files(path)):
        moves = [(path, attic), (fresh, path)]
    else:
        moves = [(path / name, attic / name) for name in ours if (path / name).exists()]
        moves += [(fresh / name, path / name) for name in _files(fresh)]
    try:
        for source, target in moves:
            target.parent.mkdir(parents=True, exist_ok=True)
            source.rename(target)
    except BaseException:
        for source, target in reversed(moves):
            if target.exists() and not source.exists():
                target.rename(source)
        raise
