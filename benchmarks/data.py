"""Time and memory to read each data format, at one size and at ten times that size."""

import io
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image
from scipy.io import savemat
from support import sized

COUNT = sized(10_000, 100)
READ = """
import sys, time
from mantlet.data import load_data
def peak():
    return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) / 1024
before, start = peak(), time.perf_counter()
load_data(sys.argv[1], limit=int(sys.argv[2])).test
print(time.perf_counter() - start, peak() - before)
"""


def png(picture):
    buffer = io.BytesIO()
    Image.fromarray(picture).save(buffer, "PNG")
    return buffer.getvalue()


def write_all(folder, count):
    """1,000 different pictures of CIFAR's size, repeated. IDX and CSV get one channel of them."""
    rng = np.random.default_rng(0)
    distinct = rng.integers(0, 32, (1000, 32, 32, 3), np.uint8).cumsum(2, np.uint8)
    rows = np.arange(count) % len(distinct)
    x, y = distinct[rows], rng.integers(0, 10, count, np.uint8)
    pngs = [png(picture) for picture in distinct]
    lines = [",".join(map(str, picture[..., 0].ravel())) for picture in distinct]
    for name, array in (("images-idx3", x[..., 0]), ("labels-idx1", y)):
        header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
        (folder / f"t10k-{name}-ubyte").write_bytes(header + array.tobytes())
    np.savez(folder / "test.npz", x=x, y=y)
    planes = x.transpose(0, 3, 1, 2).reshape(count, -1)
    np.column_stack([y, planes]).tofile(folder / "test_batch.bin")
    savemat(folder / "test.mat", {"X": x.transpose(1, 2, 3, 0), "y": y})
    table = pa.table({"image": [{"bytes": pngs[row]} for row in rows], "label": y})
    pq.write_table(table, folder / "test.parquet", row_group_size=1000)
    with (folder / "test.csv").open("w") as file:
        print("label", *(f"pixel{n}" for n in range(1024)), sep=",", file=file)
        file.writelines(f"{label},{lines[row]}\n" for label, row in zip(y, rows, strict=True))
    for label in range(10):
        (folder / f"test/{label}").mkdir(parents=True)
    for number, (label, row) in enumerate(zip(y, rows, strict=True)):
        (folder / f"test/{label}/{number}.png").write_bytes(pngs[row])


def read(path, limit):
    """The better of two runs: a virtual machine is slow to hand out memory for the first time."""
    command = [sys.executable, "-c", READ, path, str(limit)]
    runs = [tuple(map(float, subprocess.check_output(command).split())) for _ in range(2)]
    return "{:6.2f} s {:5.0f} MB".format(*min(runs))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as large:
        write_all(Path(small), COUNT)
        write_all(Path(large), 10 * COUNT)
        print(f"{'':24}{COUNT:>17,}  {10 * COUNT:>17,}  {'100 of the larger':>17}")
        for name in sorted(
            path.name for path in Path(small).iterdir() if "labels" not in path.name
        ):
            runs = ((small, COUNT), (large, 10 * COUNT), (large, 100))
            print(f"{name:24}" + "  ".join(read(Path(at, name), limit) for at, limit in runs))
