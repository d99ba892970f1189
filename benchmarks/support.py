"""What the benchmarks share: their inputs, their size, and the cost of a process.

TINY=1 shrinks every job. That shows that a benchmark runs, and its figures mean nothing.
SHARED names the folder of third-party models and data that docs/results.md describes.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from functools import cache
from pathlib import Path
from typing import NamedTuple

import mantlet

ROOT = Path(__file__).resolve().parents[1]
SHARED = Path(os.environ.get("SHARED") or ROOT.parent / "shared")
TINY = os.environ.get("TINY", "0") not in ("", "0")
KEPT = ROOT / "out" / ("benchmarks-tiny" if TINY else "benchmarks")
"""Models that a benchmark trains once."""


def sized(full, tiny):
    return tiny if TINY else full


def data_source(name):
    """A copy at hand, or else the name, which mantlet downloads."""
    return SHARED / "data" / name if (SHARED / "data" / name).is_dir() else name


@cache
def dataset(name):
    data = mantlet.load_data(data_source(name))
    if not TINY:
        return data
    train, test = data.train[:2500], data.test[:100]
    return mantlet.load_data(((train.x, train.y), (test.x, test.y)))


class Model(NamedTuple):
    path: Path
    data: str | None
    preprocessing: dict


@cache
def third_party():
    """Each model by its file's stem."""
    manifest = SHARED / "models" / "manifest.json"
    if not manifest.is_file():
        sys.exit(f"{manifest} is missing: see 'Running the benchmarks' in docs/results.md")
    return {
        Path(entry["file"]).stem: Model(
            manifest.parent / entry["file"],
            entry["data"],
            {key: entry[key] for key in ("scale", "mean", "std") if key in entry},
        )
        for entry in json.loads(manifest.read_text())
    }


class Cost(NamedTuple):
    seconds: float
    processor_seconds: float
    megabytes: float

    def __str__(self):
        return f"{self.seconds:6.2f} s {self.processor_seconds:6.2f} cpu {self.megabytes:6,.0f} MB"


def command_line(command, *arguments, **options):
    words = ["-m", "mantlet", command, *arguments]
    for name, value in options.items():
        text = ",".join(map(str, value)) if isinstance(value, list | tuple) else value
        words.append(f"--{name.replace('_', '-')}={text}")
    return words


def run(arguments, statuses=(0,), **environment):
    """The cost and the output of a Python process. Its peak is never less than the caller's."""
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as errors:
        started = time.perf_counter()
        words, variables = [sys.executable, *map(str, arguments)], os.environ | environment
        with subprocess.Popen(words, stdout=out, stderr=errors, env=variables) as process:
            _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        out.seek(0), errors.seek(0)
        printed, complaints = out.read(), errors.read()
    if os.waitstatus_to_exitcode(status) not in statuses or "Traceback" in complaints:
        sys.exit(f"{' '.join(words)} failed:\n{complaints}")
    cost = Cost(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6)
    return cost, printed or complaints


def call(function):
    """The cost and the result of a call in this process. Linux only."""
    Path("/proc/self/clear_refs").write_text("5")  # forgets the earlier peak
    started, used = time.perf_counter(), sum(os.times()[:4])
    result = function()
    seconds, used = time.perf_counter() - started, sum(os.times()[:4]) - used
    kilobytes = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    return Cost(seconds, used, kilobytes * 1024 / 1e6), result
