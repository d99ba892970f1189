"""Public data sets by name: downloaded once, checked against their checksums, and cached."""

import os
import tarfile
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from mantlet.data.samples import Source
from mantlet.errors import InputError
from mantlet.progress import Progress, log

_CACHE_FORMAT = "v1"


@dataclass(frozen=True)
class Published:
    home: str
    checksums: Mapping[str, str]
    class_names: tuple[str, ...] | None = None


NAMED = {
    "mnist": Published(
        "https://ossci-datasets.s3.amazonaws.com/mnist",
        {
            "train-images-idx3-ubyte.gz": "md5:f68b3c2dcbeaaa9fbdd348bbdeb94873",
            "train-labels-idx1-ubyte.gz": "md5:d53e105ee54ea40749a09fcbcd1e9432",
            "t10k-images-idx3-ubyte.gz": "md5:9fb629c4189551a2d022fa330f9573f3",
            "t10k-labels-idx1-ubyte.gz": "md5:ec29112dd5afa0611ce80d1b7f02629c",
        },
    ),
    "fashion-mnist": Published(
        "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion",
        {
            "train-images-idx3-ubyte.gz": "md5:8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "train-labels-idx1-ubyte.gz": "md5:25c81989df183df01b3e8a0aad5dffbe",
            "t10k-images-idx3-ubyte.gz": "md5:bef4ecab320f06d8554ea6380940ec79",
            "t10k-labels-idx1-ubyte.gz": "md5:bb300cfdad3c16e7a12a480ee83cd310",
        },
        (
            *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
            *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
        ),
    ),
    "cifar10": Published(
        "https://www.cs.toronto.edu/~kriz",
        {"cifar-10-binary.tar.gz": "md5:c32a1d4ab5d03f1284b67883e8d87530"},
    ),
    "cifar100": Published(
        "https://www.cs.toronto.edu/~kriz",
        {"cifar-100-binary.tar.gz": "md5:03b5dce01913d631647c71ecec9e9cb8"},
    ),
    "svhn": Published(
        "http://ufldl.stanford.edu/housenumbers",
        {
            "train_32x32.mat": "md5:e26dedcc434d2e4c54c9b2d4a06d8373",
            "test_32x32.mat": "md5:eb5a983be6a315427106f1b164d9cef3",
        },
    ),
}


def read_named(name: str, read_folder: Callable[[Path], Source]) -> Source:
    source = read_folder(_fetch(name))
    if names := NAMED[name].class_names:
        return {part: replace(samples, class_names=names) for part, samples in source.items()}
    return source


def _fetch(name: str) -> Path:
    import pooch

    cache = Path(os.environ.get("MANTLET_CACHE") or pooch.os_cache("mantlet")).expanduser()
    folder = cache / "data" / _CACHE_FORMAT / name
    unpacked = folder / "unpacked"
    if unpacked.is_dir():
        return unpacked
    mirror = os.environ.get("MANTLET_MIRROR")
    home = f"{mirror.rstrip('/')}/{name}" if mirror else NAMED[name].home
    pooch.get_logger().setLevel("WARNING")
    for file, checksum in NAMED[name].checksums.items():
        url = f"{home}/{file}"
        downloader = pooch.HTTPDownloader(progressbar=_Bar(url), chunk_size=2**16, timeout=30)
        try:
            path = pooch.retrieve(url, checksum, file, folder, downloader=downloader)
            if file.endswith(".tar.gz"):
                _unpack(Path(path), unpacked)
        except (OSError, ValueError, tarfile.TarError) as error:
            raise InputError(
                f"cannot download {url} to {folder}: {error}. Fetch the files another way and "
                "give their folder as --data, or set MANTLET_MIRROR."
            ) from error
    return unpacked if unpacked.is_dir() else folder


def _unpack(archive: Path, target: Path) -> None:
    """The target appears whole, so that an interrupted run leaves no half of a data set."""
    with tempfile.TemporaryDirectory(prefix=".", dir=target.parent) as scratch:
        fresh = Path(scratch) / "new"
        fresh.mkdir()
        with tarfile.open(archive) as tar:
            for member in tar:
                if member.isfile() and (content := tar.extractfile(member)):
                    (fresh / Path(member.name).name).write_bytes(content.read())
        if not target.exists():
            fresh.rename(target)
    archive.unlink(missing_ok=True)


class _Bar:
    """The part of tqdm's interface that pooch calls, as log records."""

    def __init__(self, url: str) -> None:
        self.total = 0
        self._url = url
        self._progress: Progress | None = None

    def update(self, size: int) -> None:
        if self._progress is None:
            log.info("Downloading %s (%.1f MB).", self._url, self.total / 1e6)
            self._progress = Progress("Downloading", self.total or float("inf"))
        self._progress.advance(size)

    def reset(self) -> None:
        pass

    close = reset
