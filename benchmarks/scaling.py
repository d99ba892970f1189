"""Time and peak memory of each command and its function: small, and ten times as large.

    python benchmarks/scaling.py [COMMAND ...] [--only command|function]

A job grows in two ways: ten times the samples or traces, and ten times the weights (for `tvla`,
the samples a trace). The pictures, the network and the traces are generated, and nothing in mantlet
was tuned to them. A function is timed after a first call, so its time leaves out the imports.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

from support import call, command_line, run, sized

import mantlet

SIZES = {"small": (1, 1)} | sized({"10 x data": (10, 1), "10 x model": (1, 10)}, {})
TRAIN, TEST, TRACES = sized(2_000, 600), sized(500, 20), sized(1_000, 32)
CAPTURE = sized((10_000, 3_000), (100, 300))
WIDTHS = sized({1: (8, 16, 12), 10: (25, 51, 39)}, {1: (3, 4, 8)})
SIDE, CLASSES, EPS = 20, 7, "0.03"


def jobs(folder, data_factor, model_factor):
    """Each command's argument and options, which its function takes under the same names."""
    model, firmware = folder / f"model-{model_factor}.onnx", folder / f"m4-{model_factor}"
    data = {"data": folder / f"data-{data_factor}.npz"}
    threat, traces = data | {"eps": EPS}, {"traces": TRACES * data_factor}
    capture = folder / f"traces-{data_factor}-{model_factor}.npy"
    groups, report = {"groups": folder / f"groups-{data_factor}.npy"}, {"out": folder / "report"}
    return {
        "inspect": (model, data),
        "predict": (model, data),
        "train": (None, threat | {"from": model, "epochs": 3, "out": folder / "trained.onnx"}),
        "explain": (model, threat | {"epochs": 1, "out": folder / "causes"}),
        "evaluate": (model, threat),
        "guard": (model, threat | {"out": folder / "guarded.onnx"}),
        "compile": (model, data | {"target": "cortex-m4", "out": folder / "firmware"}),
        "leakage": (firmware, traces),
        "cpa": (firmware, traces),
        "tvla": (capture, groups),
        "compare": (model, threat | {"defences": "adv", "runs": 2, "epochs": 1}),
        "assess": (model, threat | groups | report | {"capture": capture}),
        "harden": (model, threat | traces | report | {"epochs": 3, "rerun": True}),
    }


def pictures(count, rng):
    """Stripes at one of seven angles, in any colour and phase, under noise."""
    import numpy as np

    y = rng.integers(CLASSES, size=count)
    angle = (y + rng.normal(0, 0.15, count))[:, None, None] * np.pi / CLASSES
    rows, columns = np.mgrid[:SIDE, :SIDE]
    along = rows * np.cos(angle) + columns * np.sin(angle) + rng.uniform(0, 7, (count, 1, 1))
    x = 128 + np.sin(along)[..., None] * rng.uniform(5, 40, (count, 1, 1, 3))
    return (x + rng.normal(0, 12, x.shape)).clip(0, 255).astype(np.uint8), y


def prepare(folder):
    import numpy as np
    import torch
    from torch import nn

    rng = np.random.default_rng(0)
    for factor in 1, 10:
        arrays = *pictures(TRAIN * factor, rng), *pictures(TEST * factor, rng)
        names = "x_train", "y_train", "x_test", "y_test"
        np.savez(folder / f"data-{factor}.npz", **dict(zip(names, arrays, strict=True)))
        np.save(folder / f"groups-{factor}.npy", rng.integers(2, size=CAPTURE[0] * factor))
    for more, longer in SIZES.values():
        shape = CAPTURE[0] * more, CAPTURE[1] * longer
        np.save(folder / f"traces-{more}-{longer}.npy", rng.integers(-512, 512, shape, np.int16))
    for factor, (first, second, hidden) in WIDTHS.items():
        torch.manual_seed(0)
        network = nn.Sequential(
            *(nn.Conv2d(3, first, 3, 2, 1), nn.ReLU(), nn.Conv2d(first, second, 3, 2, 1)),
            *(nn.ReLU(), nn.Flatten(), nn.Linear(second * (SIDE // 4) ** 2, hidden), nn.ReLU()),
            nn.Linear(hidden, CLASSES),
        )
        data, model = folder / "data-1.npz", folder / f"model-{factor}.onnx"
        mantlet.train(data, out=model, from_model=network, defence="none", epochs=10)
        built = mantlet.compile(model, data, folder / f"m4-{factor}", target="cortex-m4")
        print(f"{built.parameters:,} weights, {built.instructions:,} instructions")
    # numba compiles the simulator once after an install; benchmarks/simulator.py counts that.
    mantlet.leakage(folder / "m4-1", 16)
    mantlet.cpa(folder / "m4-1", 16)


def time_command(name, folder):
    for factors in SIZES.values():
        argument, options = jobs(folder, *factors)[name]
        yield run(command_line(name, *filter(None, [argument]), **options), statuses=(0, 1))[0]


def time_function(name, folder):
    calls = []
    for factors in SIZES.values():
        argument, options = jobs(folder, *factors)[name]
        options = {key.replace("from", "from_model"): value for key, value in options.items()}
        calls.append(partial(getattr(mantlet, name), *filter(None, [argument]), **options))
    calls[0]()
    return [call(job)[0] for job in calls]


def main(names, only, folder):
    # Heavy work runs in children, which would otherwise inherit this process's peak.
    if not (folder / f"m4-{max(WIDTHS)}").exists():
        print(run([__file__, "--child", "prepare", "--folder", folder])[1])
    print(f"{'--help':20}{min(run(command_line('--help'))[0] for _ in range(3))}")
    print(f"{'':20}" + "".join(f"{size:>29}   " for size in SIZES))
    for name in names:
        if only != "function":
            print(f"{name:10}command ", *time_command(name, folder), sep="   ", flush=True)
        if only != "command":
            row = run([__file__, name, "--child", "function", "--folder", folder])[1]
            print(f"{name:10}function   {row}", end="", flush=True)


if __name__ == "__main__":
    commands = list(jobs(Path(), 1, 1))
    parser = argparse.ArgumentParser(description=__doc__.split("\n\n")[0])
    parser.add_argument("commands", nargs="*", help=f"by default {', '.join(commands)}")
    parser.add_argument("--only", choices=("command", "function"))
    parser.add_argument("--folder", type=Path, help="keep the generated inputs here")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.child == "prepare":
        given.folder.mkdir(parents=True, exist_ok=True)
        prepare(given.folder)
    elif given.child:
        print(*time_function(given.commands[0], given.folder), sep="   ")
    else:
        with tempfile.TemporaryDirectory() as scratch:
            main(given.commands or commands, given.only, given.folder or Path(scratch))
