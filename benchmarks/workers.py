"""How train, evaluate and leakage scale: one thread, two threads, and two workers on loopback.

Times are each result's own `seconds`, after a small job has paid for imports and compilation.
Traffic is what Linux counts on the loopback interface, so keep the machine otherwise idle.
"""

import json
import socket
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

from support import ROOT, dataset, run, sized

import mantlet
from mantlet import workers
from mantlet.data import demo_digits

MODEL = ROOT / "models" / "mnist-tiny.onnx"


def train(size, batch_size):
    settings = {
        "epochs": 0.25 * size,
        "batch_size": batch_size,
        "arch": None if size >= 1 else "mlp",
    }
    result = mantlet.train(dataset("mnist"), 0.3, **settings)
    steps = result.epochs * result.samples / batch_size
    return result.seconds, steps, f"{result.validation.clean_accuracy:.1%} clean"


def evaluate(size):
    settings = {"limit": round(1000 * size), "effort": "default" if size >= 1 else "quick"}
    result = mantlet.evaluate(MODEL, dataset("mnist"), 0.3, **settings)
    return result.seconds, 1, f"{result.robust_accuracy:.1%} robust"


def leakage(size):
    result = mantlet.leakage("firmware", round(10_000 * size))
    return result.seconds, 1, f"largest t {result.max_abs_t:.4f}"


JOBS = {
    "train, batch 32": lambda size: train(size, 32),
    "train, batch 256": lambda size: train(size, 256),
    "evaluate": evaluate,
    "leakage": leakage,
}


def loopback_bytes():
    return int(Path("/proc/net/dev").read_text().split("lo:")[1].split()[0])


def measure(names):
    rows = {}
    with workers.together() as team:
        for name in names:
            JOBS[name](0.004)
            before = loopback_bytes()
            seconds, steps, figure = JOBS[name](sized(1, 0.03))
            rows[name] = seconds, (loopback_bytes() - before) / steps / 1e6, figure
    if team.is_first:
        Path("rows.json").write_text(json.dumps(rows))


def main(words):
    names = [name for name in JOBS if not words or any(word in name for word in words)]
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={port}"]
    torchrun += ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1"]
    ways = {"one thread": ([], "1"), "two threads": ([], "2"), "two workers": (torchrun, "1")}
    script, alone = Path(__file__).resolve(), {}
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        network = mantlet.train(demo_digits(), defence="none", widths=[32], epochs=2).network
        mantlet.compile(network, demo_digits(), "firmware", target="cortex-m4", max_loss=5)
        for way, (launcher, threads) in ways.items():
            variables = dict.fromkeys(("OMP_NUM_THREADS", "NUMBA_NUM_THREADS"), threads)
            run([*launcher, script, "--measure", *names], GLOO_SOCKET_IFNAME="lo", **variables)
            rows = json.loads(Path("rows.json").read_text())
            for name, (seconds, megabytes, figure) in rows.items():
                gain = alone.setdefault(name, seconds) / seconds
                traffic = f"{megabytes:.2f} MB{' a step' * ('train' in name)}" * bool(launcher)
                print(f"{name:17}{way:12}{seconds:6.1f} s {gain:5.2f}x  {figure:18}{traffic}")


if __name__ == "__main__":
    measure(sys.argv[2:]) if sys.argv[1:2] == ["--measure"] else main(sys.argv[1:])
