"""How often the simulated test cries leak when every group of traces is random.

A verdict's false alarms are too rare to count well, so this also counts the points that pass lower
limits, beside the number that Student's distribution predicts.
"""

import tempfile

import numpy as np
from scipy import stats
from support import sized
from torch import nn

import mantlet
from mantlet.data import demo_digits
from mantlet.masking import open_compiled
from mantlet.progress import Progress
from mantlet.side_channel import plan
from mantlet.side_channel.campaign import Crew, Experiment, split
from mantlet.side_channel.statistics import threshold
from mantlet.side_channel.subject import Device, Secrets, subject_of
from mantlet.side_channel.survey import survey
from mantlet.side_channel.windows import COHORTS, FIXED_VALUES, Window

RUNS = sized({256: 100, 2_000: 50, 10_000: 20}, {256: 1})
LOWER_LIMITS = np.array([3.0, 3.5, 4.0])


def null_run(device, course, traces, rng):
    """The confirmed |t| of every comparison."""
    random, crew = Secrets(None, device.shipped), Crew(device)
    experiment = Experiment(random, dict.fromkeys(map(str, range(FIXED_VALUES)), random))
    windows = [Window(span, split(traces, COHORTS), 0) for span in plan.whole(course, traces).spans]
    jobs = crew.jobs(windows[0].counts, rng)
    crew.fill(windows, jobs, experiment, course.instructions, Progress("Null run", np.inf))
    return np.hstack(crew.map(lambda window: window.t(rng), windows))


def main():
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as scratch:
        layers = [nn.AvgPool2d(2), nn.Flatten(), nn.Linear(196, 84), nn.ReLU(), nn.Linear(84, 60)]
        settings = {"from_model": nn.Sequential(*layers, nn.ReLU(), nn.Linear(60, 10)), "epochs": 4}
        mantlet.train(demo_digits(), out=f"{scratch}/model.onnx", defence="none", **settings)
        mantlet.compile(
            f"{scratch}/model.onnx", demo_digits(), f"{scratch}/m4", target="cortex-m4", max_loss=5
        )
        device = Device(subject_of(open_compiled(f"{scratch}/m4")), rng)
    course = survey(device, rng)
    print(f"{course.instructions:,} instructions, {course.points.sum():,} points")
    for traces, runs in RUNS.items():
        comparisons = FIXED_VALUES * int(course.points.sum())
        # As if this test were alone: a real verdict shares its rate between two, and is stricter.
        limit = threshold(comparisons, traces // COHORTS, confirmed=True)
        alarms, passed = 0, np.zeros(len(LOWER_LIMITS), int)
        for _ in range(runs):
            t = null_run(device, course, traces, rng)
            alarms += t.max() > limit
            passed += [np.count_nonzero(t > lower) for lower in LOWER_LIMITS]
        bound = 2 * stats.t.sf(LOWER_LIMITS, traces // COHORTS - 1) ** 2 * comparisons * runs
        print(
            f"{traces:,} traces, threshold {limit:.2f}: {alarms} false alarms in {runs} runs. Past "
            f"{LOWER_LIMITS}: {passed} points, of at most {bound.round().astype(int)} expected",
            flush=True,
        )


if __name__ == "__main__":
    main()
