"""The long leakage runs that docs/leakage.md records.

    python recipes/leakage_runs.py [gadgets small paper convolutional attack] [--target CORE]

The networks are trained on the bundled digits. Each run's result stays in out/leakage, and
the exit status is 1 unless every run ends as it should.
"""

import argparse
import sys
from pathlib import Path

import torch
from torch import nn

import mantlet
from mantlet.data import demo_digits
from mantlet.masking import build
from mantlet.masking.specimens import SPECIMENS, specimen
from mantlet.output import write_json

CORES = ("cortex-m4", "cortex-m0")
NETWORKS = {
    "small": lambda: [
        *(nn.Flatten(), nn.Linear(16, 5), nn.ReLU(), nn.Linear(5, 4), nn.Tanh(), nn.Linear(4, 3))
    ],
    "paper": lambda: [nn.Flatten(), nn.Linear(784, 128), nn.Sigmoid(), nn.Linear(128, 10)],
    "convolutional": lambda: [
        *(nn.Conv2d(1, 8, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(8, 16, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(400, 10)),
    ],
}
TRACES = {"gadgets": 1_000_000, "small": 10_000_000, "paper": 100_000, "convolutional": 10_000}
ATTACK_TRACES = 1_000


def data_for(name):
    """The small network tells three digits apart at 4 x 4 pixels."""
    if name != "small":
        return demo_digits()
    digits = demo_digits().train
    x, y = digits.x[digits.y < 3], digits.y[digits.y < 3]
    return x.reshape(-1, 1, 4, 7, 4, 7).mean((3, 5)), y


def compiled(name, out, target, unmasked=False):
    data = data_for(name)
    model, folder = out / f"{name}.onnx", out / f"{name}-{target}{'-unmasked' * unmasked}"
    if not model.exists():
        torch.manual_seed(0)
        start = nn.Sequential(*NETWORKS[name]())
        mantlet.train(data, out=model, from_model=start, defence="none", epochs=10)
    mantlet.compile(model, data, folder, target=target, unmasked=unmasked, max_loss=1)
    return folder


def gadget_folders(out):
    for core in CORES:
        for gadget in SPECIMENS:
            build(specimen(gadget), out / f"{gadget}-{core}", target=core)
            yield out / f"{gadget}-{core}"


def is_clean(folder, traces):
    result = mantlet.leakage(folder, traces)
    write_json(folder.with_suffix(".json"), result)
    tests, controls = (
        ", ".join(f"{outcome.max_abs_t:.1f}" for outcome in outcomes.values())
        for outcomes in (result.tests, result.controls)
    )
    print(
        f"{folder.name}: {result.instructions:,} instructions, |t| {tests} against "
        f"{result.threshold:.1f}, controls {controls}, {result.seconds:.0f} s. {result.verdict}",
        flush=True,
    )
    return result.leaks is False


def attack_ends_as_it_should(out, core, unmasked):
    folder = compiled("paper", out, core, unmasked)
    result = mantlet.cpa(folder, ATTACK_TRACES * (1 if unmasked else 100))
    write_json(out / f"{folder.name}-attack.json", result)
    print(
        f"{folder.name}: {result.recovered} of {len(result.weights)} weights from "
        f"{result.traces:,} traces, correlation {result.correlation:.3f}",
        flush=True,
    )
    return result.recovered == len(result.weights) * unmasked


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("runs", nargs="*", help="all of them by default")
    parser.add_argument("--out", type=Path, default=Path("out/leakage"))
    parser.add_argument("--target", choices=CORES, default=CORES[0], help="of the networks")
    options, known = parser.parse_args(), [*TRACES, "attack"]
    if not set(options.runs) <= set(known):
        parser.error(f"the runs are {', '.join(known)}")
    passed, out, core = [], options.out, options.target
    for name in options.runs or known:
        if name == "attack":
            passed += [attack_ends_as_it_should(out, core, unmasked) for unmasked in (True, False)]
        else:
            folders = gadget_folders(out) if name == "gadgets" else [compiled(name, out, core)]
            passed += [is_clean(folder, TRACES[name]) for folder in folders]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
