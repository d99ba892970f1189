"""Guards and compiles shared models, and compares libmodel.so's flag with onnxruntime's.

    python benchmarks/masked_guard.py [part of a name ...]

The inputs are all the test images, and the examples of every attack that `guard` measures.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np

import mantlet
from mantlet.detection import examples
from mantlet.masking import build, footprint, quantise
from mantlet.masking.host_library import HostLibrary
from mantlet.network import read_guarded

ROOT = Path(__file__).resolve().parents[1]
SHARED = ROOT.parent / "shared"
MODELS = {
    "omlt_mlp_logsoftmax.onnx": 0.1,
    "marabou_keras_robust_sigmoid.onnx": 0.1,
    "zoo_mnist8_cntk.onnx": 0.3,
    "zoo_mnist8_int8.onnx": 0.3,
    "mlperf_tiny_resnet8.onnx": 8 / 255,
    "mlperf_tiny_resnet8_int8.tflite": 8 / 255,
}


def guarded_model(entry, data):
    path, kept = SHARED / "models" / entry["file"], ROOT / "out" / "benchmarks"
    kept /= f"guarded-{path.stem}.onnx"
    if not kept.exists():
        preprocessing = {key: entry[key] for key in ("scale", "mean", "std")}
        mantlet.guard(path, data, MODELS[path.name], kept, limit=100, **preprocessing)
    return read_guarded(kept, data)


def measure(entry, folder):
    data = mantlet.load_data(SHARED / "data" / entry["data"])
    guarded = guarded_model(entry, data)
    model = quantise(guarded, data)
    build(model, folder)
    library = HostLibrary(folder / "libmodel.so")
    attacker = examples.Attacker(model.network, MODELS[entry["file"]], data.domain, seed=1)
    outcomes = attacker.outcomes(data.test[:200], examples.FOR_MEASURING, "Attacking")
    attacked = np.concatenate([x for x, _ in outcomes.values()])
    cells = [", ".join(part["kind"] for part in guarded.joint.provenance["guard"]["detectors"])]
    for x in data.test.x, attacked:
        ours, theirs = np.array(library.flags(model.coding.flat(x))), guarded.flags(x)
        cells.append(f"{np.mean(ours == theirs):.2%} ({theirs.mean():.1%}, {ours.mean():.1%})")
    bare, both = (footprint(one, "cortex-m4", None) for one in (model.network, guarded))
    cells.append(f"{(both.ram_bytes - bare.ram_bytes) / 1024:.1f}")
    return " | ".join([*cells, f"{both.instructions / bare.instructions - 1:.1%}"])


def main():
    print("Agreement, and in brackets the shares that onnxruntime and the firmware flag")
    print("| Model | Detectors | Clean | Attacked | Added RAM, KB | Added M4 instructions |")
    for entry in json.loads((SHARED / "models" / "manifest.json").read_text()):
        name = entry["file"]
        if name in MODELS and any(part in name for part in sys.argv[1:] or [""]):
            with tempfile.TemporaryDirectory() as scratch:
                print(f"| {name} | {measure(entry, Path(scratch))} |", flush=True)


if __name__ == "__main__":
    main()
