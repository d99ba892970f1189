import os

import numpy as np
import pytest
from scipy.io import savemat

from mantlet.data import load_data
from mantlet.errors import InputError
from tests.data.helper import (
    cifar_bytes,
    pictures,
    png,
    write_idx,
    write_parquet,
    write_pictures,
)
from tests.fuzz import damaged

X, Y = pictures(count=4)
MATLAB = {"X": X.transpose(2, 3, 1, 0), "y": Y}
WRITERS = {
    "t10k-images-idx3-ubyte": lambda path: write_idx(path.parent, "t10k", X, Y),
    "t10k-labels-idx1-ubyte.gz": lambda path: write_idx(path.parent, "t10k", X, Y, ".gz"),
    "test.npz": lambda path: np.savez_compressed(path, x=X, y=Y),
    "x_test.npy": lambda path: (np.save(path, X), np.save(path.with_name("y_test"), Y)),
    "y_test.npy": lambda path: (np.save(path, Y), np.save(path.with_name("x_test"), X)),
    "test.parquet": lambda path: write_parquet(path, map(png, X), Y),
    "test.csv": lambda path: path.write_text('Title\nu,v,label\n0.5,1,"a"\n0,1,b\n1,0.25,a\n'),
    "test.tsv": lambda path: path.write_text("0\t0,5\t1\n1\t0\t0,75\n0\t1\t0,25\n"),
    "test_batch.bin": lambda path: path.write_bytes(cifar_bytes(*pictures(2, 3, 32))),
    "test.mat": lambda path: savemat(path, MATLAB),
    "test_packed.mat": lambda path: savemat(path, MATLAB, do_compression=True),
    "test/a/000.png": lambda path: write_pictures(path.parents[1], X, Y),
    "test/a/000.jpg": lambda path: write_pictures(path.parents[1], X, Y, suffix=".jpg"),
}


@pytest.mark.filterwarnings("ignore:invalid escape")
@pytest.mark.parametrize("name", WRITERS)
def test_damage_gives_sound_data_or_a_message(tmp_path, name):
    path = tmp_path / name
    WRITERS[name](path)
    assert len(load_data(tmp_path).test) > 1
    refusals = 0
    for content in damaged(path.read_bytes(), int(os.environ.get("FUZZ_ROUNDS", 150))):
        path.write_bytes(content)
        try:
            data = load_data(tmp_path)
            test = data.test
        except InputError:
            refusals += 1
        else:
            assert test.x.shape == (len(test.y), *data.shape)
            assert 0 <= test.x.min() <= test.x.max() <= 1
            assert 0 <= test.y.min() <= test.y.max() < data.classes
    assert refusals
