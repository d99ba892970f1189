"""One guarded file at batch 1 in one design: its time, or its peak memory (Linux only).

    python benchmarks/guard_runtimes.py guarded.onnx --design processes --measure time

The designs run the same detectors. `processes` is the baseline of Joo, Kim and Kim (2022): a
process for each job, started beforehand and fed through queues.
"""

import argparse
import json
import multiprocessing
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from mantlet.detection import Monitor
from mantlet.detection.jobs import on_onnxruntime, stages
from mantlet.network import INPUT, read_guarded, read_network, to_onnx
from mantlet.network.runner import open_session

WARM_UP, CALLS = 20, 300


def serve(job, inbox, readers):
    run = on_onnxruntime(job)
    while values := inbox.get():
        while len(values) < len(job.inputs):
            values |= inbox.get()
        send(run(values), readers)


def send(values, readers):
    for inbox, names in readers:
        if wanted := {name: values[name] for name in names if name in values}:
            inbox.put(wanted)


@contextmanager
def processes(path):
    guarded, context = read_guarded(path), multiprocessing.get_context("spawn")
    parts = stages(guarded)
    jobs = [job for stage in parts for job in stage.jobs]
    answers, inboxes = context.Queue(), [context.Queue() for _ in jobs]
    readers = [(inbox, job.inputs) for inbox, job in zip(inboxes, jobs, strict=True)]
    workers = [
        context.Process(target=serve, args=(job, inbox, [*readers, (answers, guarded.alarms)]))
        for job, inbox in zip(jobs, inboxes, strict=True)
    ]
    for worker in workers:
        worker.start()
    layers = [on_onnxruntime(stage.layers) for stage in parts]

    def call(x):
        values = {INPUT: x}
        send(values, readers)
        for infer in layers:
            values |= (new := infer(values))
            inferred = time.perf_counter()
            send(new, readers)
        score = max(value.max() for _ in jobs for value in answers.get().values())
        return score, time.perf_counter() - inferred

    try:
        yield call
    finally:
        for inbox, worker in zip(inboxes, workers, strict=True):
            inbox.put(None)
            worker.join()


@contextmanager
def threads(path):
    def call(x):
        verdict = monitor(x)
        return verdict.score[0], verdict.lag

    with Monitor(path) as monitor:
        yield call


@contextmanager
def fused(path):
    session = open_session(str(path), threads=1)
    yield lambda x: (session.run(None, {INPUT: x})[1][0], 0.0)


@contextmanager
def bare(path):
    session = open_session(to_onnx(read_network(path)).SerializeToString(), threads=1)
    yield lambda x: (session.run(None, {INPUT: x})[0][0, 0], 0.0)


DESIGNS = {design.__name__: design for design in (bare, processes, threads, fused)}


def timed(design, path):
    """Medians, in seconds."""
    shape = open_session(str(path), optimise=False).get_inputs()[0].shape[1:]
    totals, lags = [], []
    with DESIGNS[design](path) as call:
        for x in np.random.default_rng(0).random((WARM_UP + CALLS, 1, *shape), np.float32):
            started = time.perf_counter()
            lags.append(call(x)[1])
            totals.append(time.perf_counter() - started)
    return {"total": np.median(totals[WARM_UP:]), "lag": np.median(lags[WARM_UP:])}


def bytes_in_use(pid):
    """Of a process and its children. A page that several share is divided among them."""
    with suppress(OSError, StopIteration):
        lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
        own = 1024 * int(next(line for line in lines if line.startswith("Pss:")).split()[1])
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        return own + sum(map(bytes_in_use, children))
    return 0


def peak(design, path):
    """Sampled every 10 ms, as in the paper, from start-up to the end."""
    command, most = [sys.executable, __file__, path, "--design", design], 0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as child:
        while child.poll() is None:
            most = max(most, bytes_in_use(child.pid))
            time.sleep(0.01)
    if child.returncode:
        sys.exit(child.returncode)
    return {"peak": most}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.split("\n\n")[0])
    parser.add_argument("file", type=Path)
    parser.add_argument("--design", choices=DESIGNS, default="threads")
    parser.add_argument("--measure", choices=("time", "memory"), default="time")
    arguments = parser.parse_args()
    measure = timed if arguments.measure == "time" else peak
    print(json.dumps(measure(arguments.design, arguments.file)))
