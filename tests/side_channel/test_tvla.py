import json
import sys

import numpy as np
import pytest
from scipy.stats import ttest_ind

from mantlet.cli import run
from mantlet.errors import InputError
from mantlet.side_channel import tvla

MODULE = sys.modules[tvla.__module__]


@pytest.fixture(params=["numpy", "compiled"])
def engine(request, monkeypatch):
    monkeypatch.setattr(MODULE, "_COMPILE_FOR_ARRAY", 0 if request.param == "compiled" else 2**60)
    monkeypatch.setattr(MODULE, "_KERNEL", "never loaded")
    monkeypatch.setattr(MODULE, "_BLOCK_BYTES", 2**19)


def noise(count, samples, seed=0):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(count, samples)), rng.integers(0, 2, count)


def scipy_t(traces, groups, order=1):
    halves = [traces[groups == group].astype(float) for group in (0, 1)]
    if order == 2:
        halves = [(half - half.mean(0)) ** 2 for half in halves]
    return ttest_ind(*halves, equal_var=False).statistic


@pytest.mark.parametrize("dtype", ["u1", "<i2", ">i2", "i8", "f2", "f4", "f8", "longdouble"])
def test_agrees_with_scipy(engine, dtype):
    traces, groups = noise(151, 9001)
    traces = (traces * 10 + 100).astype(dtype)
    result = tvla(traces, groups=groups)
    np.testing.assert_allclose(result.t, scipy_t(traces, groups), atol=1e-9)
    np.testing.assert_allclose(result.second_order.t, scipy_t(traces, groups, 2), atol=1e-9)
    assert [step.traces for step in result.growth] == [18, 37, 75, 151]
    early = [np.abs(scipy_t(traces[:37], groups[:37], order)).max() for order in (1, 2)]
    step = result.growth[1]
    assert [step.max_abs_t, step.second_order_max_abs_t] == pytest.approx(early)


@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u2", "i4", "u4"])
def test_the_whole_range_of_a_type_at_a_ragged_size_and_an_odd_address(engine, dtype):
    rng, size = np.random.default_rng(0), np.dtype(dtype).itemsize
    traces = np.frombuffer(rng.bytes(1 + 75 * 8_203 * size), dtype, offset=1).reshape(75, -1)
    groups = rng.integers(0, 2, len(traces))
    result = tvla(traces, groups=groups)
    np.testing.assert_allclose(result.t, scipy_t(traces, groups), atol=1e-9)
    np.testing.assert_allclose(result.second_order.t, scipy_t(traces, groups, 2), atol=1e-9)


@pytest.mark.parametrize(("dtype", "offset"), [("i2", 32_000), ("f8", 10**15), ("u8", 2**63 + 99)])
def test_a_large_offset_changes_nothing(engine, dtype, offset):
    traces, groups = noise(400, 20)
    traces = np.rint(traces * 3 + 30).astype(dtype)
    shifted = tvla(traces + np.dtype(dtype).type(offset), groups=groups)
    np.testing.assert_allclose(shifted.t, scipy_t(traces, groups), atol=1e-10)
    np.testing.assert_allclose(shifted.second_order.t, scipy_t(traces, groups, 2), atol=1e-10)


def test_a_long_clean_capture_is_clean_and_one_weak_leak_in_it_is_found():
    rng = np.random.default_rng(1)
    traces = rng.integers(-50, 50, (120, 1_000_000), np.int16)
    groups = np.arange(120) % 2
    clean = tvla(traces, groups=groups)
    assert clean.max_abs_t > 4.5
    assert not clean.leaks and not clean.second_order.leaks
    traces[groups == 1, 777_777] += 50
    leaky = tvla(traces, groups=groups)
    assert (leaky.leaks, leaky.peak_sample, leaky.leaking_samples) == (True, 777_777, 1)


def test_clipped_samples_in_unequal_groups_are_no_leak():
    traces = (np.random.default_rng(0).random((5100, 100)) < 0.01).astype(np.int8)
    groups = np.arange(5100) >= 100
    result = tvla(traces, groups=groups)
    assert result.max_abs_t > result.threshold
    assert not result.leaks
    traces[:30, 7] = 1
    assert tvla(traces, groups=groups).leaking_samples == 1


def test_two_shares_leak_at_second_order_only():
    rng = np.random.default_rng(0)
    traces, groups = noise(4000, 10)
    secret, mask = rng.integers(0, 256, (2, 4000), np.uint8)
    secret[groups == 0] = 0
    traces[:, 3] += np.bitwise_count(mask) + np.bitwise_count(mask ^ secret)
    result = tvla(traces, groups=groups)
    assert (result.leaks, result.second_order.leaks) == (False, True)
    assert result.second_order.peak_sample == 3


def test_constant_samples():
    traces, groups = noise(100, 3)
    traces[:, 0] = 0.1
    traces[:, 1] = 0.1 + groups
    result = tvla(traces, groups=groups)
    assert result.leaks
    assert result.t[:2].tolist() == [0, -MODULE.CERTAIN]
    assert not tvla([[0, 1], [0, 2]], [[1, 2], [1, 1]]).leaks


def test_two_sets_equal_one_with_groups():
    traces, groups = noise(100, 5)
    result = tvla(traces[groups == 0], traces[groups == 1])
    np.testing.assert_allclose(result.t, scipy_t(traces, groups))
    assert len(result.growth) == 3


TRACES, GROUPS = noise(40, 6)


def spoiled(value):
    traces = TRACES.copy()
    traces[33, 4] = value
    return traces


@pytest.mark.parametrize(
    ("traces", "groups", "message"),
    [
        (spoiled(np.nan), GROUPS, "NaN in trace 33, at sample 4"),
        (spoiled(-np.inf), GROUPS, "an infinity in trace 33"),
        (spoiled(1e200), GROUPS, "rescale"),
        (TRACES, GROUPS[1:], "40 traces, but .* 39 entries"),
        (TRACES, np.arange(40) == 3, "at least two traces, and they have 39 and 1"),
        (TRACES, np.zeros(40), "at least two traces"),
        (TRACES, np.arange(40) % 3, "two values"),
        (TRACES, (np.arange(40) % 3).astype(str), "neither two groups"),
        (TRACES, np.where(GROUPS, np.nan, 0), "NaN"),
        (TRACES, None, "give --groups"),
        (TRACES[0], GROUPS, "one trace a row"),
        (TRACES * 1j, GROUPS, "integers or floats"),
        (TRACES * 0, GROUPS, "identical"),
    ],
)
def test_bad_input(engine, traces, groups, message):
    with pytest.raises(InputError, match=message):
        tvla(traces, groups=groups)


def test_command_on_a_real_capture(shared, tmp_path, capsys):
    folder = shared / "traces/chipwhisperer"
    command = ["tvla", str(folder / "Tutorial_B5.cwp")]
    command += ["--groups", str(folder / "Tutorial_B5_groups.npy")]
    command += ["--json", str(tmp_path / "t.json"), "--plot", str(tmp_path / "t.png")]
    assert [run(command), run(command)] == [1, 1]
    result = json.loads((tmp_path / "t.json").read_text())
    assert (result["leaks"], result["traces"], result["peak_sample"]) == (True, 50, 1018)
    assert result["max_abs_t"] == pytest.approx(8.716, abs=5e-4)
    traces = np.load(next(folder.rglob("*traces.npy")))[:50]
    expected = scipy_t(traces, np.load(folder / "Tutorial_B5_groups.npy"))
    np.testing.assert_allclose(result["t"], np.nan_to_num(expected), atol=1e-9)
    assert "LEAK" in capsys.readouterr().out


def test_command_statuses(tmp_path):
    files = [str(tmp_path / name) for name in ("fixed.npy", "random.npy")]
    np.save(files[0], TRACES[:20])
    np.save(files[1], TRACES[20:])
    assert run(["tvla", *files]) == 0
    assert run(["tvla", *files, "--groups", files[0]]) == 2
    assert run(["tvla", files[0]]) == 2
