import os
import shutil
import subprocess
import sys

import h5py
import numpy as np
import pytest
import trsfile
from scipy.stats import ttest_ind
from trsfile.parametermap import TraceParameterMap
from trsfile.traceparameter import ByteArrayParameter

from mantlet.errors import InputError
from mantlet.side_channel import tvla
from tests.fuzz import damaged

RNG = np.random.default_rng(0)
TRACES = RNG.integers(-99, 99, (40, 7), np.int16)
GROUPS = RNG.integers(0, 2, 40, np.uint8)
INPUTS = RNG.integers(0, 256, (40, 4), np.uint8) * GROUPS[:, None]
EXPECTED = ttest_ind(TRACES[GROUPS == 0], TRACES[GROUPS == 1], equal_var=False).statistic


def write_ets(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("traces", data=TRACES, chunks=(8, 7), compression="gzip")
        file["metadata/plaintext"] = INPUTS
        file["metadata/key"] = np.ones((40, 4), np.uint8)


def write_ascad(path):
    with h5py.File(path, "w") as file:
        file["Attack_traces/traces"] = TRACES
        file["Attack_traces/metadata"] = np.array([(row,) for row in INPUTS], [("input", "u1", 4)])


def write_trs(path):
    with trsfile.trs_open(path, "w") as file:
        for samples, group, given in zip(TRACES, GROUPS, INPUTS, strict=True):
            fields = {"INPUT": given.tolist(), "TVLA_SET_INDEX": [int(group)]}
            parameters = TraceParameterMap({k: ByteArrayParameter(v) for k, v in fields.items()})
            file.append(trsfile.Trace(trsfile.SampleCoding.SHORT, samples, parameters, title="odd"))


def write_project(path):
    lines = ["[Trace Management]"]
    (path.parent / "data").mkdir()
    for number, rows in enumerate((slice(15), slice(3), slice(15, 40))):
        lines += [f"tracefile{number} = data\\{number}.cfg", f"enabled{number} = {number != 1}"]
        settings = f"[Trace Config]\nnumTraces = {len(TRACES[rows])}\nprefix = {number}_\n"
        (path.parent / f"data/{number}.cfg").write_text(settings)
        np.save(path.parent / f"data/{number}_traces", np.pad(TRACES[rows], ((0, 5), (0, 0))))
        np.save(path.parent / f"data/{number}_textin", INPUTS[rows])
    path.write_text("\r\n".join(lines))


WRITERS = {
    "plain.npy": lambda path: np.save(path, TRACES),
    "fortran.npy": lambda path: np.save(path, np.asfortranarray(TRACES.astype(">f4"))),
    "plain.npz": lambda path: np.savez(path, traces=TRACES, inputs=INPUTS, groups=GROUPS),
    "packed.npz": lambda path: np.savez_compressed(path, scope=TRACES.T.copy().T, kind=GROUPS),
    "set.ets": write_ets,
    "ascad.H5": write_ascad,
    "set.trs": write_trs,
    "project.cwp": write_project,
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_scipys_t(tmp_path, name):
    WRITERS[name](tmp_path / name)
    np.testing.assert_allclose(tvla(tmp_path / name, groups=GROUPS).t, EXPECTED, atol=1e-12)
    if not name.endswith(".npy"):
        np.testing.assert_allclose(tvla(tmp_path / name).t, EXPECTED, atol=1e-12)


@pytest.mark.parametrize("field", ["input", "TVLA_SET_INDEX", "data[4]", "data[0:4]"])
def test_groups_from_a_field(tmp_path, field):
    write_trs(tmp_path / "set.trs")
    np.testing.assert_allclose(tvla(tmp_path / "set.trs", groups=field).t, EXPECTED, atol=1e-12)


@pytest.mark.parametrize(
    "text",
    [
        ",".join(map(str, GROUPS)),
        "\ufeffgroup\r\n\r\n" + "\r\n".join(np.array(["fixed", "random"])[GROUPS]),
    ],
)
def test_groups_from_text(tmp_path, text):
    (tmp_path / "groups.CSV").write_text(text)
    np.testing.assert_allclose(tvla(TRACES, groups=tmp_path / "groups.CSV").t, EXPECTED, atol=1e-12)


def test_ambiguity_is_refused_and_can_be_settled(tmp_path):
    path = tmp_path / "two.npz"
    np.savez(path, em=TRACES, shunt=-TRACES, kind=GROUPS, day=np.arange(40) // 20)
    with pytest.raises(InputError, match="name the traces"):
        tvla(path)
    with pytest.raises(InputError, match="cannot tell the groups"):
        tvla(f"{path}:shunt")
    with pytest.raises(InputError, match=r"neither a file nor a field.*'kind'"):
        tvla(f"{path}:shunt", groups="absent.npy")
    np.testing.assert_allclose(tvla(f"{path}:shunt", groups="kind").t, -EXPECTED, atol=1e-12)


def test_real_riscure_file(shared):
    path = shared / "traces/riscure/90x500xfloat.trs"
    with trsfile.open(str(path)) as file:
        traces = np.array([trace.samples for trace in file], float)
    expected = ttest_ind(traces[::2], traces[1::2], equal_var=False).statistic
    np.testing.assert_allclose(tvla(path, groups=np.arange(90) % 2).t, expected, atol=1e-9)
    with pytest.raises(InputError, match="at least two traces"):
        tvla(path.with_name("example.trs"), groups=[0])


@pytest.mark.parametrize("name", [name for name in WRITERS if name != "project.cwp"])
def test_a_cut_file_is_refused(tmp_path, name):
    path = tmp_path / name
    WRITERS[name](path)
    for size in (path.stat().st_size - 14, 20, 0):
        os.truncate(path, size)
        with pytest.raises(InputError, match=name):
            tvla(path, groups=GROUPS)


def test_an_unfinished_capture_is_refused(tmp_path):
    with h5py.File(tmp_path / "half.h5", "w") as file:
        file.create_dataset("traces", (40, 7), "i2", chunks=(8, 7))[:20] = TRACES[:20]
    with pytest.raises(InputError, match="never written"):
        tvla(tmp_path / "half.h5", groups=GROUPS)
    write_project(tmp_path / "project.cwp")
    shutil.rmtree(tmp_path / "data")
    with pytest.raises(InputError, match="is missing"):
        tvla(tmp_path, groups=GROUPS)


@pytest.mark.filterwarnings("ignore:invalid escape")
@pytest.mark.parametrize("name", [name for name in WRITERS if not name.endswith(("ets", "H5"))])
def test_damage_gives_a_result_or_a_message(tmp_path, name):
    path = tmp_path / name
    WRITERS[name](path)
    refusals = 0
    for content in damaged(path.read_bytes(), int(os.environ.get("FUZZ_ROUNDS", 100))):
        path.write_bytes(content)
        try:
            assert np.isfinite(tvla(path, groups=GROUPS if name.endswith("npy") else None).t).all()
        except InputError:
            refusals += 1
    assert refusals


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_memory_does_not_hold_the_file_and_torch_is_not_imported(tmp_path):
    traces = np.lib.format.open_memmap(tmp_path / "big.npy", "w+", np.int16, (50_000, 10_000))
    traces[:4] = RNG.integers(0, 9, (4, 10_000))
    code = (
        "import sys, numpy, mantlet; mantlet.tvla(sys.argv[1], groups=numpy.arange(50_000) % 2);"
        "assert 'torch' not in sys.modules;"
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    peak_kib = int(subprocess.check_output([sys.executable, "-c", code, tmp_path / "big.npy"]))
    assert peak_kib * 1024 < traces.nbytes / 2
