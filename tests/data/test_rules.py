import subprocess
import sys

import numpy as np
import pytest
from sklearn.datasets import load_wine

from mantlet.data import Domain, demo_digits, load_data, parse_eps
from mantlet.errors import InputError
from tests.data.helper import assert_holds, pictures

GREY, Y = pictures()
COLOUR, _ = pictures(channels=3)


def all_test(x, y, **options):
    return load_data((x, y), fitting=False, **options)


@pytest.mark.parametrize(
    ("stored", "x"),
    [
        (GREY[:, 0], GREY),
        (GREY.reshape(12, -1), GREY),
        (GREY.transpose(0, 2, 3, 1), GREY),
        (COLOUR, COLOUR),
        (COLOUR.reshape(12, -1), COLOUR),
        (COLOUR.transpose(0, 2, 3, 1), COLOUR),
    ],
)
@pytest.mark.parametrize(
    "convert", [np.uint8, np.int64, np.float64, lambda x: x / np.float32(255), np.ndarray.tolist]
)
def test_layouts_and_scales_agree(stored, x, convert):
    assert_holds(all_test(convert(stored), Y).test, x, Y)


def test_flat_colour_rows_in_either_order(shared):
    real = load_data(shared / "data/cifar10", limit=20).test
    for stored in (real.x, real.x.transpose(0, 2, 3, 1)):
        np.testing.assert_array_equal(all_test(stored.reshape(20, -1), real.y).test.x, real.x)


@pytest.mark.parametrize(
    "labels",
    [Y * 1.0, Y[:, None], Y[None], np.eye(3)[Y], Y.astype(str), np.array([b"a", b"b", b"c"])[Y]],
)
def test_label_forms_agree(labels):
    data = all_test(GREY, labels)
    assert (data.test.y.tolist(), data.classes) == (Y.tolist(), 3)


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (GREY, Y[:-1], "12 samples but 11 labels"),
        (GREY, Y - 1, "label -1"),
        (GREY, Y / 2, "label 0.5"),
        (GREY, Y * 10**9, "label 1000000000"),
        (GREY, np.full(12, np.nan), "label nan"),
        (GREY, np.ones((12, 3)), "not one-hot"),
        (GREY[:0], Y[:0], "no samples"),
        (np.where(Y[:, None, None, None] == 2, np.nan, GREY), Y, "NaN.* sample 2"),
        (GREY / 127.5 - 1, Y, "cannot be pixels.*--bounds"),
        (GREY / 7, Y, "cannot be pixels.*--bounds"),
        (GREY.astype(int) // 16, Y, "--bounds 0,15"),
        (GREY.astype(str), Y, "must be numbers"),
        (np.zeros((12, 3, 8, 3)), Y, "first or last"),
    ],
)
def test_bad_arrays_whatever_the_limit(x, y, message):
    with pytest.raises(InputError, match=message):
        _ = all_test(x, y, limit=1).test


def test_tensors_and_loaders():
    import torch
    from torch.utils.data import DataLoader, TensorDataset

    tensors = torch.tensor(COLOUR / np.float32(255), requires_grad=True), torch.tensor(Y)
    loader = DataLoader(TensorDataset(*tensors), batch_size=5)
    state = torch.get_rng_state()
    for source in (tensors, loader, loader.dataset, (tensors, loader)):
        assert_holds(load_data(source, fitting=False).test, COLOUR, Y)
    assert torch.equal(state, torch.get_rng_state())


def test_a_file_is_split_the_same_way_for_every_caller(tmp_path, caplog):
    x, y = pictures(count=150)
    np.savez(tmp_path / "data.npz", x=x, y=np.sort(y))
    with caplog.at_level("INFO"):
        fitted = load_data(tmp_path / "data.npz")
    tested = load_data(tmp_path / "data.npz", fitting=False, limit=6).test
    assert "30 of its 150 samples are held out" in caplog.text
    assert sorted([*fitted.train.rows, *fitted.test.rows]) == list(range(150))
    assert np.bincount(fitted.test.y).tolist() == [10, 10, 10]
    assert tested.rows.tolist() == fitted.test.rows[:6].tolist()
    assert_holds(tested, x[tested.rows], [0, 1, 2, 0, 1, 2])


def test_test_keys_alone_are_never_trained_on():
    data = load_data({"x_test": GREY, "y_test": Y})
    assert (len(data.test), data.has_train) == (12, False)
    with pytest.raises(InputError, match="test data only"):
        _ = data.train
    with pytest.raises(InputError, match="test data only"):
        load_data({"x_test": GREY, "y_test": Y}, bounds="data")


def test_limit_interleaves_only_sorted_data(caplog):
    x, _ = pictures(count=90)
    blocks = np.repeat([2, 0], [60, 30])
    assert all_test(x, blocks).test.y.tolist() == blocks.tolist()
    with caplog.at_level("INFO"):
        assert np.bincount(all_test(x, blocks, limit=9).test.y).tolist() == [3, 0, 6]
    assert "interleaved" in caplog.text
    shuffled = np.random.default_rng(0).permutation(blocks)
    assert_holds(load_data(all_test(x, shuffled), limit=9).test, x[:9], shuffled[:9])
    assert len(all_test(x, blocks, limit=9).limited(50).test) == 9
    with pytest.raises(InputError, match="--limit"):
        all_test(x, blocks, limit=0)


def test_names_follow_the_model():
    data = all_test(GREY, np.array(["cat", "dog", "emu"])[Y], limit=3)
    assert data.numbered_as(["Emu", "ant", "cat", "dog"]).test.y.tolist() == [2, 3, 0]
    assert data.numbered_as(["0", "1", "2"]).test.y.tolist() == [0, 1, 2]
    with pytest.raises(InputError, match="class 'emu'"):
        data.numbered_as(["cat", "dog"])


def test_bounds_from_real_training_data():
    x, y = load_wine(return_X_y=True)
    with pytest.raises(InputError, match="cannot be pixels"):
        _ = load_data((x, y)).test
    data = load_data((x, y), bounds="data")
    assert (data.shape, data.domain.is_image) == ((13,), False)
    np.testing.assert_array_equal(data.domain.low, data.train.x.min(0))
    np.testing.assert_array_equal(data.domain.eps_unit, np.ptp(data.train.x, axis=0))
    np.testing.assert_array_equal(data.test.x, x[data.test.rows].astype(np.float32))
    with pytest.raises(InputError, match="fraction of each feature's range"):
        parse_eps(2, data.domain)


def test_fixed_bounds_keep_shape_and_units():
    windows = np.linspace(-4.1, 4.1, 12 * 50 * 3).reshape(12, 50, 3)
    data = all_test(windows, Y, bounds="-4.1,4.1")
    np.testing.assert_array_equal(data.test.x, windows.astype(np.float32))
    assert parse_eps("2", data.domain) == 2
    with pytest.raises(InputError, match="outside --bounds -1,1"):
        _ = all_test(windows, Y, bounds=(-1, 1)).test


@pytest.mark.parametrize("bounds", ["1", "1,1", "2,1", "a,b", "0,inf", "nan,1", (0, 1, 2), 3])
def test_bad_bounds(bounds):
    with pytest.raises(InputError, match="--bounds"):
        all_test(GREY, Y, bounds=bounds)


def test_eps():
    pixels = Domain.pixels((1, 28, 28))
    assert parse_eps(" 8 / 255", pixels) == 8 / 255
    assert parse_eps(2, pixels, "l2") == 2
    with pytest.raises(InputError, match="did you mean 8/255"):
        parse_eps("8", pixels)
    for senseless in ("-0.1", "nan", "inf", "1/0", "", "8/255/2", "big", 1, None):
        with pytest.raises(InputError, match="--eps"):
            parse_eps(senseless, pixels)
    with pytest.raises(InputError, match="--eps"):
        parse_eps(28, pixels, "l2")


def test_demo_digits_are_real_and_not_in_the_test_set(shared):
    demo, real = demo_digits(), load_data(shared / "data/mnist")
    assert (len(demo.train), len(demo.test)) == (4000, 1000)
    ours = {x.tobytes(): y for s in (demo.train, demo.test) for x, y in zip(s.x, s.y, strict=True)}
    theirs = {x.tobytes(): y for x, y in zip(real.train.x[:6000], real.train.y, strict=False)}
    assert ours.items() <= theirs.items()
    assert ours.keys().isdisjoint(x.tobytes() for x in real.test.x)


def test_nothing_heavy_is_imported():
    code = (
        "import sys, mantlet.data as data; data.demo_digits().test;"
        "print(*{'torch', 'pyarrow', 'scipy', 'PIL', 'pooch'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code]).strip() == b""
