import hashlib
import io
import tarfile
import threading
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest
from scipy.io import savemat

from mantlet.data import downloads, load_data
from mantlet.errors import InputError
from tests.data.helper import assert_holds, cifar_bytes, pictures, write_idx

GREY, Y = pictures()
COLOUR, _ = pictures(channels=3, side=32)


@pytest.fixture(autouse=True)
def mirror(tmp_path, monkeypatch):
    """A loopback server that stands in for every publisher. Gives the paths that were asked for."""
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    server = HTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path / "served"))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setenv("MANTLET_MIRROR", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setenv("MANTLET_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.chdir(tmp_path)
    yield asked
    server.shutdown()
    server.server_close()


def publish(tmp_path, name):
    folder = tmp_path / "served" / name
    folder.mkdir(parents=True)
    files = list(downloads.NAMED[name].checksums)
    if name.endswith("mnist"):
        for part in ("train", "t10k"):
            write_idx(folder, part, GREY, Y, ".gz")
    elif name == "svhn":
        for file in files:
            savemat(folder / file, {"X": COLOUR.transpose(2, 3, 1, 0), "y": Y})
    else:
        ten = name == "cifar10"
        content = cifar_bytes(COLOUR, Y) if ten else cifar_bytes(COLOUR, 0 * Y, Y)
        with tarfile.open(folder / files[0], "w:gz") as tar:
            for batch in ("data_batch_1", "test_batch") if ten else ("train", "test"):
                member = tarfile.TarInfo(f"cifar/{batch}.bin")
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))
    return {file: "md5:" + hashlib.md5((folder / file).read_bytes()).hexdigest() for file in files}


@pytest.mark.parametrize("name", downloads.NAMED)
def test_downloaded_once(tmp_path, monkeypatch, mirror, name):
    checksums = publish(tmp_path, name)
    monkeypatch.setitem(downloads.NAMED, name, replace(downloads.NAMED[name], checksums=checksums))
    for _ in range(2):
        data = load_data(name)
        for split in (data.train, data.test):
            assert_holds(split, GREY if name.endswith("mnist") else COLOUR, Y)
        assert data.class_names == downloads.NAMED[name].class_names
    assert len(mirror) == len(checksums)


def test_other_content_is_refused_and_not_kept(tmp_path):
    publish(tmp_path, "mnist")
    with pytest.raises(InputError, match="does not match"):
        load_data("mnist")
    assert not [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]


def test_a_missing_file_is_named():
    with pytest.raises(InputError, match=r"cannot download .*train_32x32.mat.*404"):
        load_data("svhn")


def test_a_local_folder_outranks_a_name(tmp_path, mirror):
    (tmp_path / "mnist").mkdir()
    write_idx(tmp_path / "mnist", "t10k", GREY, Y)
    assert (len(load_data("mnist").test), mirror) == (12, [])


def test_mnist_checksums_match_the_real_files(shared):
    for file, checksum in downloads.NAMED["mnist"].checksums.items():
        if not file.startswith("train-images"):  # that copy was packed again
            content = (shared / "data/mnist" / file).read_bytes()
            assert checksum == "md5:" + hashlib.md5(content).hexdigest()
