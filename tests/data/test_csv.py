import gzip

import numpy as np
import pytest

from mantlet.data import load_data
from mantlet.errors import InputError

CLEAN = "u,v,label\n1.5,-2,cat\n0.25,3,dog\n4,5.5,cat\n"
BODY = CLEAN.partition("\n")[2]
X = [[1.5, -2], [0.25, 3], [4, 5.5]]


def read(tmp_path, text, name="test.csv"):
    content = text.encode()
    (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    return load_data(tmp_path / name, bounds=(-9, 9))


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        BODY,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", "  "),
        CLEAN.replace(",", " , "),
        CLEAN.replace(",", ";").replace(".", ","),
        BODY.replace(",", ";").replace(".", ","),
        CLEAN.replace("\n", "\n\n,,\n"),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("label", "Species"),
        CLEAN.replace("1.5", '"1.5"').replace("dog", '"dog"'),
        "Pets, weighed in 2024\n\n" + CLEAN,
        "Pets,,\nExported,2024,\n" + CLEAN,
        "Pets\n" + BODY,
        "sep=;\n" + CLEAN.replace(",", ";"),
        "# " + CLEAN,
        "0,1,label\n" + BODY,
        CLEAN.replace("\n", ",checked\n").replace("checked", "remarks", 1),
        CLEAN.replace("cat", "c\u00e1t").replace("\u00e1", "a\u0301", 1),
        ",Class,u,v\n0,cat,1.5,-2\n1,dog,0.25,3\n2,cat,4,5.5",
        "x,y,target\n1.5,-2,0.0\n0.25,3,1.0\n4,5.5,0.0\n",
        "0,1.5,-2\n1,0.25,3\n0,4,5.5\n",
        BODY.replace("cat", "target").replace("dog", "void"),
    ],
)
def test_saved_forms_agree(tmp_path, text):
    test = read(tmp_path, text).test
    assert (test.x.tolist(), test.y.tolist()) == (X, [0, 1, 0])


@pytest.mark.parametrize("name", ["TEST.CSV", "test.csv.gz", "test.txt"])
def test_file_names(tmp_path, name):
    assert read(tmp_path, CLEAN, name).class_names == ("cat", "dog")


def test_y_beside_z_is_an_axis(tmp_path):
    data = read(tmp_path, "x,y,z,activity\n1,0,3,walk\n4,1,6,sit\n")
    assert (data.shape, data.class_names) == ((3,), ("sit", "walk"))


def test_columns_are_matched_by_name_across_files(tmp_path):
    (tmp_path / "pets_train.csv").write_text(CLEAN)
    (tmp_path / "pets_test.csv").write_text("label,v,u\ndog,1,2\n")
    test = load_data(tmp_path, bounds="data").test
    assert (test.x.tolist(), test.y.tolist()) == ([[2, 1]], [1])


def test_rows_of_pixels_are_images(tmp_path):
    x = np.random.default_rng(0).integers(0, 256, (6, 64))
    np.savetxt(tmp_path / "test.csv", np.column_stack([np.arange(6) % 3, x]), delimiter=",")
    test = load_data(tmp_path / "test.csv").test
    np.testing.assert_allclose(test.x, x.reshape(6, 1, 8, 8) / 255, rtol=1e-6)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("u,v,label\n", "no samples"),
        ("just\nwords\n", "not a table"),
        (CLEAN + "1,2\n", "line 5, has 2 cells"),
        ("1,2\n" + BODY, "line 1, has 2 cells"),
        ("1,cat\n" + BODY, "line 1, has 2 cells"),
        (CLEAN + "1,,dog\n", "line 5, is empty in 'v'"),
        (BODY.replace("1.5", ""), "line 1, is empty"),
        (BODY.replace("1.5", "NA"), "line 1, has 'NA'"),
        (CLEAN + "1,2,\n", "line 5, has nothing in 'label'"),
        (CLEAN + "1,n/a,dog\n", "line 5, has 'n/a'"),
        (CLEAN + "1,nan,dog\n", "NaN"),
        ("u;label\n1,234;0\n2;1\n", "decimals or thousands"),
        ("0,5,1\n1,6,0\n0,7,1\n", "cannot tell which"),
        ("u,label,target\n1,0,0\n2,1,1\n", "second column of labels"),
        (CLEAN + "1,2,Dog\n", "'Dog' and 'dog'"),
        ("u,v,label\n1,3 kg,0\n2,4 kg,1\n", "'3 kg'"),
        ("0,n/a,2,3,4.5\n1,1,2,3,4.5\n0,1,2,3,4.5\n", "line 1, has 'n/a'"),
        ("u,u,label\n1,0,0\n", "two columns named"),
    ],
)
def test_bad_tables(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        _ = read(tmp_path, text).test
