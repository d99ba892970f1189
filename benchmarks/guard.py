"""`guard` on the test sets: what it finds, what it adds, and what an informed attacker leaves.

    python benchmarks/guard.py detection|time|robust [--carlini FILE] [--out out/guard]

`time` reads the files that `detection` wrote. Carlini's network comes from recipes/nic_paper.py.
"""

import argparse
import json
from pathlib import Path

import foolbox
import numpy as np
import onnx
import torch

import mantlet
from mantlet.detection.benign import to_bytes
from mantlet.detection.budget import microseconds
from mantlet.evaluation.kernels import streamlined
from mantlet.network import Runner, read_network, to_module, to_onnx

ROOT = Path(__file__).resolve().parents[1]
SHARED = ROOT.parent / "shared"
ROBUST = [
    (SHARED / "models/marabou_keras_robust_sigmoid.onnx", "mnist", "0.1"),
    (SHARED / "models/own_threshold_pgd.onnx", "mnist", "0.3"),
    (SHARED / "models/oval_cifar_base_kw.onnx", "cifar10", "8/255"),
]
ATTACKED, ATTACKED_BY_CW, BATCH = 1000, 300, 50


def opened(path, data):
    """With the preprocessing that the manifest gives."""
    entries = json.loads((SHARED / "models/manifest.json").read_text())
    entry = next((e for e in entries if e["file"] == path.name), {})
    dataset = mantlet.load_data(SHARED / "data" / data)
    settings = {key: entry[key] for key in ("scale", "mean", "std") if key in entry}
    return read_network(path, dataset, **settings), dataset


def cases(carlini):
    return [
        (carlini, "cifar10", 8 / 255),
        (SHARED / "models/mlperf_tiny_resnet8.onnx", "cifar10", 8 / 255),
        (SHARED / "models/zoo_mnist8_cntk.onnx", "mnist", 0.3),
        (SHARED / "models/omlt_mlp_logsoftmax.onnx", "mnist", 0.3),
    ]


def by_foolbox(network, test, eps):
    """Another library's successful examples, which the detector was not fitted to."""
    model, run = foolbox.PyTorchModel(to_module(streamlined(network)), (0, 1)), Runner(network)
    test = test[run(test.x).argmax(1) == test.y]

    def points(attack, count, **options):
        x, y = (torch.from_numpy(array[:count]).split(BATCH) for array in (test.x, test.y))
        found = [attack.run(model, *batch, **options) for batch in zip(x, y, strict=True)]
        return torch.cat(found).detach().numpy()

    torch.manual_seed(0)
    found = {
        "FGSM": to_bytes(points(foolbox.attacks.FGSM(), ATTACKED, epsilon=eps)),
        "PGD": to_bytes(
            points(foolbox.attacks.LinfPGD(rel_stepsize=0.125, steps=20), ATTACKED, epsilon=eps)
        ),
    }
    if network.input_shape[0] == 3:
        cw = foolbox.attacks.L2CarliniWagnerAttack(
            binary_search_steps=4, steps=60, initial_const=0.01
        )
        closest = points(cw, ATTACKED_BY_CW)
        found |= {"CW-L2": to_bytes(closest), "CW-L2 unrounded": closest}
    return {name: x[run(x).argmax(1) != test.y[: len(x)]] for name, x in found.items()}


def detection(carlini, out):
    for path, data, eps in cases(carlini):
        network, dataset = opened(path, data)
        foreign = by_foolbox(network, dataset.test, eps)
        runs = {"compact": None} | ({"full-nic": 2000} if data == "cifar10" else {})
        for method, limit in runs.items():
            file = out / f"{path.stem}-{method}.onnx"
            result = mantlet.guard(network, dataset, eps, file, method=method, limit=limit)
            print(f"\n{path.stem}, {method}: {result.bytes_added:,} bytes, {result.seconds:.0f} s")
            print("  detectors", [(part.kind, part.share) for part in result.detectors[:4]])
            rates = result.false_alarms, result.noisy_false_alarms, result.jpeg_false_alarms
            print("  false alarms: clean {:.1%}, noisy {:.1%}, JPEG {:.1%}".format(*rates))
            for found in result.detection:
                print(f"  {found.attack}: {found.detection_rate or 0:.1%} of {found.successful}")
            for name, x in foreign.items():
                print(f"  Foolbox's {name}: {np.mean(result.guarded.flags(x)):.1%} of {len(x)}")
            print(" ", result.informed, flush=True)


def time(carlini, out):
    for path, data, _ in cases(carlini):
        network, dataset = opened(path, data)
        for file in sorted(out.glob(f"{path.stem}-*.onnx")):
            bare, whole = microseconds([to_onnx(network), onnx.load(file)], dataset.test.x[0], 150)
            print(f"{file.stem}: {bare:.1f} -> {whole:.1f} us, {whole / bare:.3f} times")


def robust(*_):
    digits = mantlet.load_data(SHARED / "data/mnist")
    dense = mantlet.train(digits, 0.1, arch="mlp", widths=(128, 96), threshold=False, epochs=4)
    models = [("a dense network from train", dense.network, digits, "0.1")]
    models += [(path.stem, *opened(path, data), eps) for path, data, eps in ROBUST]
    for name, network, dataset, eps in models:
        guard = mantlet.guard(network, dataset, eps, limit=1000)
        result = mantlet.evaluate(guard.guarded, dataset, eps, limit=1000)
        print(f"\n{name} at {eps}:", [(part.kind, part.share) for part in guard.detectors])
        print(f"  clean {result.clean_accuracy:.1%}, robust {result.robust_accuracy:.1%}")
        print(" ", result.guard, flush=True)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (detection, time, robust)}
    parser = argparse.ArgumentParser(description=__doc__.split("\n\n")[0])
    parser.add_argument("part", choices=parts)
    parser.add_argument("--carlini", type=Path, default=ROOT / "out/nic-paper/carlini.onnx")
    parser.add_argument("--out", type=Path, default=ROOT / "out/guard")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    parts[arguments.part](arguments.carlini, arguments.out)
