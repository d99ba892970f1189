"""Guards and compiles third-party models, and compares libmodel.so's flag with onnxruntime's.

    python benchmarks/masked_guard.py [part of a name ...]

The inputs are all the test images, and the examples of every attack that `guard` measures.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from support import KEPT, dataset, sized, third_party

import mantlet
from mantlet.detection import examples
from mantlet.masking import build, footprint, quantise
from mantlet.masking.host_library import HostLibrary
from mantlet.network import read_guarded

MODELS = {
    "omlt_mlp_logsoftmax": 0.1,
    "marabou_keras_robust_sigmoid": 0.1,
    "zoo_mnist8_cntk": 0.3,
    "zoo_mnist8_int8": 0.3,
    "mlperf_tiny_resnet8": 8 / 255,
    "mlperf_tiny_resnet8_int8": 8 / 255,
}


def guarded_model(name, data):
    kept, (path, _, preprocessing) = KEPT / f"guarded-{name}.onnx", third_party()[name]
    if not kept.exists():
        mantlet.guard(path, data, MODELS[name], kept, limit=100, **preprocessing)
    return read_guarded(kept, data)


def measure(name, folder):
    data = dataset(third_party()[name].data)
    guarded = guarded_model(name, data)
    model = quantise(guarded, data)
    build(model, folder)
    library = HostLibrary(folder / "libmodel.so")
    attacker = examples.Attacker(model.network, MODELS[name], data.domain, seed=1)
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
    for name in MODELS:
        if any(part in name for part in sys.argv[1:] or sized([""], ["omlt"])):
            with tempfile.TemporaryDirectory() as scratch:
                print(f"| {name} | {measure(name, Path(scratch))} |", flush=True)


if __name__ == "__main__":
    main()
