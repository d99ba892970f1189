"""Jobs that the tests run in one process, and that two workers run when this is their script.

Each worker has a folder of its own, as on a machine of its own, and leaves its results there.
"""

import itertools
import os
import pickle
import signal
import sys
import tempfile
import time
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

import mantlet
from mantlet import checkpoints, workers
from mantlet.attacks import Threat
from mantlet.checkpoints import digest_of
from mantlet.cli import run
from mantlet.evaluation import sweep
from mantlet.masking import quantise
from mantlet.network import INPUT, Guarded, ops
from mantlet.output import new_folder
from mantlet.side_channel import campaign
from mantlet.side_channel.assessment import assess
from mantlet.training import loop
from mantlet.training.defences import Batch, Fast, Step
from tests.evaluation.networks import Maker
from tests.side_channel.toy import SOUND, toy
from tests.training.helper import robust_and_fragile

RANK = int(os.environ.get("RANK", 0))
TRAIN = ["train", "--data=../data.npz", "--bounds=-1,1", "--defence=none"]
TRAIN += ["--epochs=2", "--batch-size=33", "--optimiser=adamw"]


@contextmanager
def failing(owner, name, call, how):
    """The second worker fails as it is about to make that call."""
    real, calls = getattr(owner, name), itertools.count(1)

    def wrapper(*arguments):
        if RANK == 1 and next(calls) == call:
            how()
        return real(*arguments)

    with patch.object(owner, name, wrapper), patch.object(checkpoints, "_SHARE_FOR_SAVING", 1e9):
        yield


def run_out_of_memory():
    raise MemoryError


def train_plainly():
    return run([*TRAIN, "--out=plain.onnx", "--json=plain.json"])


def train_robustly():
    return mantlet.train(robust_and_fragile(), 0.1, widths=[16], epochs=3).network


def train_through_every_phase():
    """The weights and eps of each step, under a time budget and clocks that disagree."""
    random, seen, real = np.random.default_rng(0), [], loop.Trainer._step

    def step(trainer, phase, schedule, *rest):
        weights = digest_of((), (tensor.numpy() for tensor in trainer.learners.numbers()))
        seen.append((phase.title, schedule.eps, weights))
        return real(trainer, phase, schedule, *rest)

    data = random.random((80, 1, 8, 8), "f4"), np.arange(80) % 2
    settings = {"arch": "tiny", "width": 0.2, "defence": "help", "cafe": True, "attack_steps": 1}
    ticks = itertools.count(step=0.1 + RANK)
    with patch.object(loop.Trainer, "_step", step), patch.object(time, "monotonic", ticks.__next__):
        result = mantlet.train(data, 0.1, minutes=0.1, batch_size=7, **settings)
    return seen, result.seconds, result.validation.robust_accuracy


def overfit_on_one_workers_samples():
    class Ridge(torch.nn.Module):
        """A single step jumps over the peak, where PGD ends."""

        def redraw(self):
            pass

        def forward(self, x):
            rival = 1 - 50 * (x - 0.56).abs().mean(1)
            return torch.stack([torch.zeros_like(rival), rival], 1)

    x, y, defence = torch.full((64, 5), 0.5 * RANK), torch.zeros(64, dtype=int), Fast(20, 0.1)
    with workers.together():
        defence.attack(Step(Ridge(), Batch(x, y, Threat(0.1), torch.Generator()), defence))
    return bool(defence.has_overfitted)


@cache
def linear(samples=61):
    """A guarded model of two classes, for which every attack and certificate is exact."""
    maker = Maker((6,), 0)
    maker.dense(2)
    network = maker.network()
    alarm = maker.add(ops.Dense(np.eye(1, 6, dtype="f4"), np.full(1, -0.8, "f4")), INPUT)
    x = maker.random.random((samples, 6), "f4")
    layer = network.nodes[0].op
    y = (x @ layer.weight.T + layer.bias).argmax(1) ^ (np.arange(samples) % 10 == 3)
    return Guarded.of(network, [maker.nodes[alarm]], [alarm]), x, y


def evaluate(model=None, samples=None, **options):
    guarded, x, y = linear()
    options |= {"bounds": (0, 1), "effort": "quick"}
    with patch.object(sweep, "_MOST_SAMPLES_AT_ONCE", 20):
        return mantlet.evaluate(model or guarded, (x[:samples], y[:samples]), 0.1, **options)


def evaluate_a_curve():
    return evaluate(curve=True, attack="fgsm", save_adversarial="examples.npz")


def evaluate_a_compiled_model():
    guarded, x, y = linear()
    integer = quantise(guarded.classifier, mantlet.load_data((x, y), bounds=(0, 1)), max_loss=100)
    return evaluate(guarded.classifier, 30, compiled=integer)


def evaluate_one_sample():
    return evaluate(samples=1)


def evaluate_with_signs_that_only_both_see():
    """The evidence that each worker had whenever it came to the last resort."""
    seen = []

    def last_resort(cascade):
        seen.append(cascade.signs.gradients_fail)
        cascade.signs.still_flat.add(len(seen) == 1, 1)

    with patch.object(sweep.Cascade, "_without_gradients", last_resort):
        return evaluate(linear()[0].classifier, 4).signs, seen


def evaluate_and_fail():
    with failing(sweep.Sweep, "_attack", 2, run_out_of_memory):
        return evaluate(attack="fgsm")


@cache
def firmware(*flaw):
    with tempfile.TemporaryDirectory() as folder:
        return toy(Path(folder), [*SOUND, *flaw])


def leakage_of_sound_code():
    return assess(firmware(), 4_003, noise=0.5)


def leakage_within_a_budget():
    return assess(firmware("add r6, r3, r5"), None)


def leakage_at_second_order():
    return assess(firmware(), 800, order=2)


def leakage_by_a_branch():
    return assess(firmware("add r6, r3, r5", "cmp r6, #9", "bhi 1f; 1:"), 800)


def leakage_and_fail():
    with failing(campaign.Crew, "fill", 3, run_out_of_memory):
        return assess(firmware("add r6, r3, r5"), 2_000)


def give_different_data():
    return evaluate(samples=10 + RANK)


def give_a_file_that_one_worker_lacks():
    return run([*TRAIN, "--from=plain.onnx", "--out=tuned.onnx"])


def run_a_command_that_is_not_shared():
    return [run(["inspect", name]) for name in ("plain.onnx", "absent.onnx")]


def work_alone():
    with mantlet.alone():
        return [evaluate(samples=2).samples for _ in range(RANK)]


def fill_one_folder_from_both():
    for number in range(30):
        with new_folder("../common") as folder:
            (folder / "a").write_text(f"{RANK} {number}")
            (folder / "b").write_text(f"{RANK} {number}")


def use_the_scripts_own_group():
    torch.distributed.init_process_group("gloo")
    result, total = evaluate(samples=4), torch.tensor(1)
    torch.distributed.all_reduce(total)
    torch.distributed.destroy_process_group()
    return result, int(total)


def lose_a_worker():
    with failing(loop.Trainer, "_step", 9, lambda: os.kill(os.getpid(), signal.SIGKILL)):
        return run([*TRAIN, "--out=resumed.onnx"])


JOBS = [
    train_plainly,
    train_robustly,
    train_through_every_phase,
    overfit_on_one_workers_samples,
    evaluate_a_curve,
    evaluate_a_compiled_model,
    evaluate_one_sample,
    evaluate_with_signs_that_only_both_see,
    evaluate_and_fail,
    leakage_of_sound_code,
    leakage_within_a_budget,
    leakage_at_second_order,
    leakage_by_a_branch,
    leakage_and_fail,
    give_different_data,
    give_a_file_that_one_worker_lacks,
    run_a_command_that_is_not_shared,
    work_alone,
    fill_one_folder_from_both,
    use_the_scripts_own_group,
]

if __name__ == "__main__":
    os.chdir(str(RANK))
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    results = {}
    for job in JOBS:
        try:
            results[job.__name__] = job()
        except Exception as error:
            results[job.__name__] = error
    Path("results.pickle").write_bytes(pickle.dumps(results))
    sys.exit(lose_a_worker())
