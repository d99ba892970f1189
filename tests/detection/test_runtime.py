import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
import torch

from mantlet.detection import Monitor, jobs, runtime
from mantlet.errors import InputError
from mantlet.network import INPUT, Builder, Guarded, ops, save
from tests.network.helpers import noise

X = noise(40, 6, seed=9)


@pytest.fixture(scope="module")
def guarded():
    """A skip connection across the layers that are read, and a probe that two alarms share."""
    b = Builder((6,))

    def dense(source, size):
        return b.add(
            ops.Dense(noise(size, *b.shape(source), seed=len(b.nodes)), noise(size)), source
        )

    first = b.add(ops.Relu(), dense(INPUT, 5))
    second = b.add(ops.Relu(), dense(first, 5))
    logits = dense(b.add(ops.Add(), first, second), 3)
    classifier = b.network()
    probes = [b.add(ops.Softmax(), dense(name, 3)) for name in (first, second, logits)]
    pairs = [b.add(ops.Concat(0), *probes[place : place + 2]) for place in (0, 1)]
    alarms = [dense(name, 1) for name in (pairs[1], pairs[0], INPUT, first)]
    return Guarded.of(classifier, list(b.nodes.values())[len(classifier.nodes) :], alarms)


def fused(guarded, x):
    return onnxruntime.InferenceSession(guarded.to_onnx().SerializeToString()).run(None, {INPUT: x})


def with_jobs(monkeypatch, wrap):
    """Passes each detector's run through `wrap`."""
    start = runtime._Job.__init__

    def init(job, piece, engine):
        start(job, piece, lambda piece: wrap(engine(piece)))

    monkeypatch.setattr(runtime._Job, "__init__", init)


def workers():
    return [thread for thread in threading.enumerate() if thread.name.startswith("mantlet-guard")]


@pytest.mark.parametrize("device", [None, "cpu"])
def test_it_gives_what_the_fused_file_gives(guarded, tmp_path, device):
    save(guarded.to_onnx(), tmp_path / "g.onnx")
    with Monitor(tmp_path / "g.onnx", workers=2, device=device) as monitor:
        verdict = monitor(X)
    logits, score, flag = fused(guarded, X)
    np.testing.assert_allclose(verdict.logits, logits, atol=1e-4)
    np.testing.assert_allclose(verdict.score, score, atol=1e-4)
    assert verdict.flag.tolist() == flag.tolist() and not verdict.errors


def test_each_node_runs_once_and_a_derived_model_with_its_invariant(guarded):
    stages = jobs.stages(guarded)
    pieces = [piece for stage in stages for piece in (stage.layers, *stage.jobs)]
    assert sorted(n.name for p in pieces for n in p.nodes) == sorted(
        n.name for n in guarded.joint.nodes[:-1]
    )
    assert [len(stage.jobs) for stage in stages] == [1, 1, 1, 1]
    last = [type(node.op).__name__ for node in stages[-1].jobs[0].nodes]
    assert last == ["Dense", "Softmax", "Concat", "Dense"]


@pytest.mark.parametrize(("count", "queue"), [(1, 1), (3, 8)])
def test_concurrent_callers_each_get_their_own_answer(guarded, count, queue):
    with Monitor(guarded, workers=count, queue=queue) as monitor, ThreadPoolExecutor(8) as callers:
        scores = list(callers.map(lambda x: monitor(x[None]).score[0], np.tile(X, (5, 1))))
    np.testing.assert_allclose(scores, np.tile(fused(guarded, X)[1], 5), atol=1e-4)
    assert not workers()


def test_a_full_queue_holds_inference_back_and_closing_waits_for_it(guarded, monkeypatch):
    gate, submitted = threading.Event(), threading.Semaphore(0)
    with_jobs(monkeypatch, lambda run: lambda values: gate.wait(20) and run(values))
    monitor = Monitor(guarded, workers=1, queue=1)
    submit = monitor._pool.submit
    monkeypatch.setattr(monitor._pool, "submit", lambda work: submitted.release() or submit(work))
    with ThreadPoolExecutor(2) as threads:
        call = threads.submit(monitor, X)
        assert submitted.acquire(timeout=20) and submitted.acquire(timeout=20)
        closing = threads.submit(monitor.close)
        assert not submitted.acquire(timeout=0.1) and not closing.done()
        gate.set()
    assert not call.result().errors and not workers()
    with pytest.raises(RuntimeError, match="closed"):
        monitor(X)


@pytest.mark.parametrize("broken", range(4))
def test_a_detector_that_fails_passes_nothing_as_clean(guarded, monkeypatch, broken):
    runs, fails = [], True

    def wrap(run):
        runs.append(run)

        def checked(values):
            if fails and run is runs[broken]:
                raise MemoryError
            return run(values)

        return checked

    with_jobs(monkeypatch, wrap)
    with Monitor(guarded, workers=1, queue=1) as monitor:
        verdict, fails = monitor(X), False
        assert verdict.flag.all() and np.isnan(verdict.score).all()
        assert [type(error) for error in verdict.errors] == [MemoryError]
        assert not monitor(X).flag.all()


def test_an_input_that_is_not_finite_is_flagged(guarded):
    clean = X[~fused(guarded, X)[2]][:1].repeat(3, axis=0)
    clean[1:, 0] = np.nan, -np.inf
    with Monitor(guarded) as monitor:
        assert monitor(clean).flag.tolist() == [False, True, True]


def test_on_a_gpu_each_piece_has_a_stream_and_waits_for_it(guarded, monkeypatch):
    events = []

    class Stream:
        def __init__(self, device):
            pass

        def synchronize(self):
            events.append(("wait", self))

    @contextmanager
    def on(stream):
        events.append(("run", stream))
        yield

    monkeypatch.setattr(torch.cuda, "Stream", Stream)
    monkeypatch.setattr(torch.cuda, "stream", on)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: None)
    monkeypatch.setattr(torch.nn.Module, "to", lambda layer, device: layer)
    monkeypatch.setattr(torch, "as_tensor", lambda value, device: torch.asarray(value))
    values = {INPUT: X}
    pieces = [piece for stage in jobs.stages(guarded) for piece in (stage.layers, *stage.jobs)]
    for piece in pieces:
        values |= jobs.on_pytorch(SimpleNamespace(type="cuda"), piece)(values)
    streams = list(dict.fromkeys(stream for _, stream in events))
    assert len(streams) == len(pieces)
    assert events == [(what, stream) for stream in streams for what in ("run", "wait")]


def test_bad_arguments_are_refused(guarded):
    for model, options, cause in [
        (guarded.classifier, {}, "no detector"),
        (guarded, {"workers": 0}, "1 or more"),
        (guarded, {"device": "abacus"}, "cannot use the device"),
    ]:
        with pytest.raises(InputError, match=cause):
            Monitor(model, **options)
    with Monitor(guarded) as monitor, pytest.raises(InputError, match="shape Nx6"):
        monitor(X[:, :5])
