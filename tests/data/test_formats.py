import gzip
import struct
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from scipy.io import savemat

from mantlet.data import load_data
from mantlet.errors import InputError
from tests.data.helper import (
    assert_holds,
    cifar_bytes,
    pictures,
    png,
    write_idx,
    write_parquet,
    write_pictures,
)

GREY, Y = pictures()
COLOUR, _ = pictures(channels=3)
BY_CLASS = np.argsort(Y, kind="stable")


def test_real_mnist(shared):
    data = load_data(shared / "data/mnist")
    assert (data.shape, data.classes, len(data.test)) == ((1, 28, 28), 10, 10_000)
    assert data.test.y[:5].tolist() == [7, 2, 1, 0, 4]
    assert data.train.x.mean() == pytest.approx(0.1307, abs=1e-4)


def test_real_cifar10_decodes_little_more_than_the_limit(shared, monkeypatch):
    opened, open_image = [], Image.open
    monkeypatch.setattr(Image, "open", lambda *a, **k: opened.append(1) or open_image(*a, **k))
    data = load_data(shared / "data/cifar10", limit=100)
    assert data.test.x.shape == (100, 3, 32, 32)
    assert data.class_names[:2] == ("airplane", "automobile")
    assert len(opened) < 105  # a few more tell grey from colour


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_idx(tmp_path, suffix):
    write_idx(tmp_path, "train", GREY, Y, suffix)
    write_idx(tmp_path, "t10k", GREY[:5], Y[:5], suffix)
    assert_holds(load_data(tmp_path).train, GREY, Y)
    assert_holds(load_data(tmp_path / f"t10k-images-idx3-ubyte{suffix}").test, GREY[:5], Y[:5])


def test_idx_as_torchvision_leaves_it_among_strays(tmp_path):
    raw = tmp_path / "MNIST/raw"
    raw.mkdir(parents=True)
    write_idx(raw, "t10k", GREY, Y)
    write_idx(raw, "t10k", GREY, Y, ".gz")
    (raw / "t10k-labels-idx1-ubyte").rename(raw / "T10K-LABELS.IDX1-UBYTE")
    for stray in (".DS_Store", "._t10k-images-idx3-ubyte", "README.txt", "results.csv"):
        (raw / stray).write_text("stray")
    write_pictures(raw, GREY[:1], Y[:1], names=["plots"])
    assert_holds(load_data(tmp_path).test, GREY, Y)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda content: content[:-1], "cut short"),
        (lambda content: content[:6], "cut short"),
        (lambda content: content + b"\0", "holds more"),
        (lambda content: gzip.compress(content)[:-20], "cannot read"),
        (lambda content: b"<html>", "not an IDX"),
        (lambda content: content[:8] + struct.pack(">II", 2**20, 2**20), "over the limit"),
    ],
)
def test_damaged_idx(tmp_path, change, message):
    write_idx(tmp_path, "t10k", GREY, Y)
    file = tmp_path / "t10k-images-idx3-ubyte"
    file.write_bytes(change(file.read_bytes()))
    with pytest.raises(InputError, match=message):
        _ = load_data(tmp_path).test


@pytest.mark.parametrize(
    "keys",
    [
        "x_train y_train x_test y_test",
        "X_train Y_train X_test Y_test",
        "train_images train_labels test_images test_labels",
        "trainX trainY testX testY",
        "train_data train_targets val_data val_targets",
    ],
)
def test_usual_array_names(tmp_path, keys):
    arrays = dict(zip(keys.split(), (GREY, Y, GREY[:4], Y[:4]), strict=True))
    arrays["class_names"] = np.array(["c", "b", "a"])
    np.savez(tmp_path / "data.npz", **arrays)
    (tmp_path / "npy").mkdir()
    for name, array in arrays.items():
        np.save(tmp_path / "npy" / name, array)
    for source in (tmp_path / "data.npz", tmp_path / "npy", arrays):
        data = load_data(source)
        assert_holds(data.train, GREY, Y)
        assert_holds(data.test, GREY[:4], Y[:4])
        assert data.class_names == ("c", "b", "a")


def test_one_npy_finds_its_partner(tmp_path):
    np.save(tmp_path / "digits_x_test.npy", GREY)
    with pytest.raises(InputError, match="no partner"):
        load_data(tmp_path / "digits_x_test.npy")
    np.save(tmp_path / "digits_y_test.npy", Y)
    assert_holds(load_data(tmp_path / "digits_x_test.npy").test, GREY, Y)


def test_a_file_for_each_split(tmp_path):
    np.savez(tmp_path / "train.npz", GREY, Y)
    np.savez(tmp_path / "test.npz", images=GREY[:2], labels=Y[:2])
    (tmp_path / "test.npz").rename(tmp_path / "TEST.NPZ")
    assert (len(load_data(tmp_path).train), len(load_data(tmp_path).test)) == (12, 2)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"foo": GREY, "bar": Y}, "'foo', 'bar'; name the arrays"),
        ({"x_train": GREY, "y_train": Y, "x_test": GREY}, "no test labels"),
        ({"x": GREY, "y": Y.astype(object)}, "pickled"),
    ],
)
def test_bad_npz(tmp_path, arrays, message):
    np.savez(tmp_path / "data.npz", **arrays)
    with pytest.raises(InputError, match=message):
        load_data(tmp_path / "data.npz")


def test_npz_is_refused_from_its_header(tmp_path):
    np.savez(tmp_path / "data.npz", y_test=Y)
    header = {"descr": "|u1", "fortran_order": False, "shape": (12, 2**14, 2**14)}
    with zipfile.ZipFile(tmp_path / "data.npz", "a") as zipped, zipped.open("x_test.npy", "w") as x:
        np.lib.format.write_array_header_1_0(x, header)
    with pytest.raises(InputError, match="over the limit"):
        load_data(tmp_path / "data.npz")


def test_parquet_shards_and_row_groups(tmp_path):
    (tmp_path / "data").mkdir()
    for shard, rows in enumerate((slice(7), slice(7, None))):
        path = tmp_path / f"data/test-0000{shard}-of-00002.parquet"
        write_parquet(path, map(png, COLOUR[BY_CLASS][rows]), Y[BY_CLASS][rows], row_group_size=3)
    assert_holds(load_data(tmp_path, limit=9).test, COLOUR[:9], Y[:9])


def test_parquet_of_numbers(tmp_path):
    x = np.random.default_rng(0).normal(size=(12, 2, 3)).astype(np.float32)
    nested, flat = tmp_path / "a_test.parquet", tmp_path / "b_test.parquet"
    pq.write_table(pa.table({"window": x.tolist(), "label": Y}), nested)
    pq.write_table(
        pa.table({"id": range(12), "u": x[:, 0, 0], "v": x[:, 0, 1], "class": list("abc") * 4}),
        flat,
    )
    np.testing.assert_array_equal(load_data(nested, bounds=(-9, 9)).test.x, x)
    np.testing.assert_array_equal(load_data(flat, bounds=(-9, 9)).test.x, x[:, 0, :2])


def test_image_folders(tmp_path):
    write_pictures(tmp_path / "train", COLOUR, Y)
    write_pictures(tmp_path / "Test", COLOUR[1:3], Y[1:3], suffix=".BMP")
    for stray in ("train/.DS_Store", "train/a/._000.png", "train/a/Thumbs.db", "labels.csv"):
        (tmp_path / stray).write_text("stray")
    data = load_data(tmp_path)
    assert data.class_names == ("a", "b", "c")
    assert_holds(data.train, COLOUR, Y)
    assert_holds(data.test, COLOUR[1:3], [1, 2])
    assert len(load_data(tmp_path / "train").train) == 10


def test_numbered_folders_are_their_numbers(tmp_path):
    write_pictures(tmp_path / "test", GREY, Y, names=["2", "10", "03"])
    assert set(load_data(tmp_path).test.y) == {2, 3, 10}


def _palette(picture):
    colours, codes = np.unique(
        np.asarray(picture.convert("RGB")).reshape(-1, 3), axis=0, return_inverse=True
    )
    indexed = Image.fromarray(codes.reshape(8, 8).astype(np.uint8))
    indexed.putpalette(colours.tobytes())
    return indexed


@pytest.mark.parametrize(
    ("x", "change"),
    [
        (GREY, _palette),
        (GREY, lambda picture: picture.convert("LA")),
        (GREY, lambda picture: picture.convert("RGBA")),
        (GREY, lambda picture: picture.convert("RGB")),
        (GREY, lambda picture: Image.fromarray(np.asarray(picture).astype(np.uint16) * 257)),
        (COLOUR, _palette),
        (COLOUR, lambda picture: picture.convert("RGBA")),
    ],
)
def test_png_modes_give_the_same_pixels(tmp_path, x, change):
    write_pictures(tmp_path / "test", x, Y, change=change)
    assert_holds(load_data(tmp_path).test, x[BY_CLASS], Y[BY_CLASS])


def test_exif_rotation_is_applied(tmp_path):
    (tmp_path / "test/a").mkdir(parents=True)
    exif = Image.Exif()
    exif[0x0112] = 3
    Image.fromarray(GREY[0, 0, ::-1, ::-1]).save(tmp_path / "test/a/0.png", exif=exif)
    assert_holds(load_data(tmp_path).test, GREY[:1], [0])


def _ink_in_alpha():
    return Image.merge("LA", [Image.new("L", (8, 8)), Image.fromarray(GREY[0, 0])])


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: Image.new("RGB", (9, 7)).save(path), r"odd.png is 9x7 pixels, but .* 8x8"),
        (lambda path: Image.new("1", (5000, 5000)).save(path), "over the limit"),
        (lambda path: path.write_bytes(png(COLOUR[0])[:-60]), "odd.png"),
        (lambda path: path.write_text("text"), "not a picture"),
        (lambda path: _ink_in_alpha().save(path), "transparency alone"),
    ],
)
def test_bad_picture(tmp_path, write, message):
    write_pictures(tmp_path / "test", COLOUR, Y)
    write(tmp_path / "test/c/odd.png")
    assert len(load_data(tmp_path, limit=3).test) == 3
    with pytest.raises(InputError, match=message):
        _ = load_data(tmp_path).test


def test_cifar_batches(tmp_path):
    x, y = pictures(channels=3, side=32)
    ten, hundred = tmp_path / "ten", tmp_path / "hundred"
    ten.mkdir(), hundred.mkdir()
    (ten / "data_batch_1.bin").write_bytes(cifar_bytes(x[:6], y[:6]))
    (ten / "data_batch_2.bin").write_bytes(cifar_bytes(x[6:], y[6:]))
    (ten / "test_batch.bin").write_bytes(cifar_bytes(x[:2], y[:2]))
    (ten / "batches.meta.txt").write_text("plane\ncar\nbird\n\n")
    assert_holds(load_data(ten).train, x, y)
    assert load_data(ten).class_names == ("plane", "car", "bird")
    (hundred / "test.bin").write_bytes(cifar_bytes(x, y, y + 90))
    assert_holds(load_data(hundred).test, x, y + 90)
    (ten / "test_batch.bin").write_bytes(cifar_bytes(x, y)[:-5])
    with pytest.raises(InputError, match="cut short"):
        load_data(ten)


@pytest.mark.parametrize("compress", [False, True])
def test_svhn(tmp_path, compress):
    labels = np.where(Y == 0, 10, Y)[:, None].astype(np.uint8)
    variables = {"X": COLOUR.transpose(2, 3, 1, 0), "y": labels}
    for name in ("train", "test", "extra"):
        savemat(tmp_path / f"{name}_32x32.mat", variables, do_compression=compress)
    assert_holds(load_data(tmp_path).train, COLOUR, Y)
    assert_holds(load_data(tmp_path).test, COLOUR, Y)


def test_places_without_one_data_set(tmp_path):
    def refused(path, message):
        with pytest.raises(InputError, match=message):
            load_data(path)

    refused(tmp_path, "empty folder")
    refused(tmp_path / "absent", "does not exist")
    (tmp_path / "model.onnx").write_text("model")
    refused(tmp_path, "holds no data")
    refused(tmp_path / "model.onnx", "not a kind of data")
    (tmp_path / "0.png").write_bytes(png(GREY[0]))
    refused(tmp_path, "pictures without labels")
    for name in ("one", "two"):
        np.savez(tmp_path / name, x=GREY, y=Y)
    refused(tmp_path, "several data sets")
