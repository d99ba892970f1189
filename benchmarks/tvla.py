"""`tvla` beside SCALib's `Ttest`, both to second order and on all cores, on the same int16 traces.

Needs 4 GB of both memory and scratch space. Each figure is the best of several alternating runs.
"""

import tempfile
import time
from pathlib import Path

import numpy as np
from scalib.metrics import Ttest
from support import command_line, run, sized

import mantlet

SHAPES = [
    (2_000, 5_000),
    (1_000_000, 200),
    (100_000, 5_000),
    (10_000, 50_000),
    (1_000, 500_000),
    (200_000, 10_000),
]
SCALIB_SCRIPT = """
import sys, numpy as np
from scalib.metrics import Ttest
test = Ttest(d=2)
test.fit_u(np.load(sys.argv[1], mmap_mode="r"), np.load(sys.argv[2]))
print(abs(test.get_ttest()).max())
"""


def scalib(traces, groups):
    test = Ttest(d=2)
    test.fit_u(traces, groups)
    return test.get_ttest()


def race(ours, theirs, rounds):
    best = [np.inf, np.inf]
    for _ in range(rounds):
        for side, contender in enumerate((ours, theirs)):
            start = time.perf_counter()
            contender()
            best[side] = min(best[side], time.perf_counter() - start)
    return f"{best[0]:7.3f} {best[1]:7.3f} {best[1] / best[0]:5.2f}x"


def measure(count, samples, folder):
    rng = np.random.default_rng(0)
    traces = rng.integers(-2048, 2048, (count, samples), np.int16)
    groups = rng.integers(0, 2, count, np.uint16)
    result = mantlet.tvla(traces, groups=groups)
    # SCALib divides variances by n, and Welch by n - 1.
    np.testing.assert_allclose(
        [result.t, result.second_order.t], scalib(traces, groups), 0.01, 1e-6
    )
    files = [str(folder / "traces.npy"), str(folder / "groups.npy")]
    np.save(files[0], traces)
    np.save(files[1], groups)
    in_memory = race(lambda: mantlet.tvla(traces, groups=groups), lambda: scalib(traces, groups), 4)
    command = race(
        lambda: run(command_line("tvla", files[0], groups=files[1]), statuses=(0, 1)),
        lambda: run(["-c", SCALIB_SCRIPT, *files]),
        3,
    )
    print(f"{count:>9,} x {samples:<7,}  {in_memory}   {command}", flush=True)


if __name__ == "__main__":
    print("Seconds              Array in memory          Whole process, from a file")
    print("   traces x samples  mantlet  SCALib  ratio   mantlet  SCALib  ratio")
    with tempfile.TemporaryDirectory() as scratch:
        for shape in sized(SHAPES, SHAPES[:1]):
            measure(*shape, Path(scratch))
