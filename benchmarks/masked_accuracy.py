"""Compiles each third-party model with the defaults, and scores libmodel.so beside the original.

    python benchmarks/masked_accuracy.py [part of a name ...]

Two deep sigmoid networks are trained to join them. The two models without data get generated
inputs, labelled by the model itself, so their "loss" is plain disagreement; it has no limit.
"""

import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from support import KEPT, dataset, sized, third_party

import mantlet
from mantlet.masking import build, open_compiled
from mantlet.masking.host_library import HostLibrary
from mantlet.network import Runner, read_network


def self_labelled(path, x, **settings):
    unlabelled = mantlet.load_data((x, np.arange(len(x)) % 2), **settings)
    labels = Runner(read_network(path, unlabelled))(x).argmax(1)
    return mantlet.load_data((x, labels), **settings)


def stand_in(path):
    if "keywords" in path.name:
        x = np.random.default_rng(0).normal(0, 6, (1250, 49, 10, 1)).astype(np.float32)
        return self_labelled(path, x, bounds=(-60, 60))
    return self_labelled(path, dataset("cifar10").test.x[:1250].repeat(3, 2).repeat(3, 3))


def trained(path, layers):
    if not path.exists():
        settings = {"widths": [128] * layers, "activation": "sigmoid", "defence": "none"}
        mantlet.train(dataset("mnist"), out=path, epochs=8, **settings)
    return dataset("mnist")


def cases():
    """Each is a path, a function that gives its data, and options."""
    for path, data, preprocessing in third_party().values():
        if data:
            yield path, partial(dataset, data), preprocessing
        else:
            yield path, partial(stand_in, path), {"max_loss": 100}
    for layers in (3, 6):
        path = KEPT / f"sigmoid-{layers}-hidden.onnx"
        yield path, partial(trained, path, layers), {}


def measure(path, data, options, folder):
    started = time.perf_counter()
    mantlet.compile(path, data, folder / "host", **options)
    seconds = time.perf_counter() - started
    model = open_compiled(folder / "host").model
    firmware = build(model, folder / "m4", target="cortex-m4")
    build(model, folder / "m0", target="cortex-m0")
    library = HostLibrary(folder / "host" / "libmodel.so", input_levels=model.coding.levels)
    masked = np.array(library.predict(model.coding.flat(data.test.x)))
    assert (masked[:200] == model.predict(data.test.x[:200])).all()
    floats = Runner(model.network)(data.test.x).argmax(1)
    before, after = (100 * np.mean(labels == data.test.y) for labels in (floats, masked))
    return (
        f"{before:.2f} | {after:.2f} | {before - after:+.2f} | "
        f"{100 * np.mean(floats != masked):.2f} | {model.approximation or ''} | "
        f"{firmware.ram_bytes / 1024:,.0f} | {firmware.instructions / 1e6:,.1f} | {seconds:.0f}"
    )


def main():
    print("| Model | Float | Masked | Loss | Differ | Polynomial | RAM, KB | M4, M | Seconds |")
    for path, data, options in cases():
        if any(part in path.name for part in sys.argv[1:] or sized([""], ["cntk", "sigmoid-3"])):
            with tempfile.TemporaryDirectory() as scratch:
                try:
                    row = measure(path, data(), options, Path(scratch))
                except mantlet.InputError as error:
                    row = f"refused: {error}"
            print(f"| {path.name} | {row} |", flush=True)


if __name__ == "__main__":
    main()
