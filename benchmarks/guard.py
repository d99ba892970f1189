"""`guard` on the test sets: what it finds, what it adds, and what an informed attacker leaves.

    python benchmarks/guard.py [detection] [time] [robust]

`time` reads the files that `detection` wrote. Carlini's network is that of recipes/nic_paper.py.
"""

import sys

import foolbox
import nic
import numpy as np
import onnx
import torch
from support import KEPT, TINY, dataset, sized, third_party

import mantlet
from mantlet.detection.benign import to_bytes
from mantlet.detection.budget import microseconds
from mantlet.evaluation.kernels import streamlined
from mantlet.network import Runner, read_network, to_module, to_onnx

OUT = KEPT / "guard"
ORDINARY = {
    "carlini": 8 / 255,
    "mlperf_tiny_resnet8": 8 / 255,
    "zoo_mnist8_cntk": 0.3,
    "omlt_mlp_logsoftmax": 0.3,
}
ROBUST = {
    "marabou_keras_robust_sigmoid": "0.1",
    "own_threshold_pgd": "0.3",
    "oval_cifar_base_kw": "8/255",
}
if TINY:
    ORDINARY, ROBUST = {"carlini": 8 / 255}, {}
ATTACKED, ATTACKED_BY_CW, BATCH = sized(1000, 10), sized(300, 5), 50


def opened(name):
    if name == "carlini":
        return nic.nic_paper.trained(name, dataset("cifar10"), nic.OUT), dataset("cifar10")
    path, data, preprocessing = third_party()[name]
    return read_network(path, dataset(data), **preprocessing), dataset(data)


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


def detection():
    for model, eps in ORDINARY.items():
        network, data = opened(model)
        foreign = by_foolbox(network, data.test, eps)
        runs = {"compact": None} | ({"full-nic": 2000} if data.shape[0] == 3 else {})
        for method, limit in runs.items():
            file = OUT / f"{model}-{method}.onnx"
            result = mantlet.guard(network, data, eps, file, method=method, limit=limit)
            print(f"\n{model}, {method}: {result.bytes_added:,} bytes, {result.seconds:.0f} s")
            print("  detectors", [(part.kind, part.share) for part in result.detectors[:4]])
            rates = result.false_alarms, result.noisy_false_alarms, result.jpeg_false_alarms
            print("  false alarms: clean {:.1%}, noisy {:.1%}, JPEG {:.1%}".format(*rates))
            for found in result.detection:
                print(f"  {found.attack}: {found.detection_rate or 0:.1%} of {found.successful}")
            for name, x in foreign.items():
                print(f"  Foolbox's {name}: {np.mean(result.guarded.flags(x)):.1%} of {len(x)}")
            print(" ", result.informed, flush=True)


def time():
    for model in ORDINARY:
        network, data = opened(model)
        for file in sorted(OUT.glob(f"{model}-*.onnx")):
            bare, whole = microseconds([to_onnx(network), onnx.load(file)], data.test.x[0], 150)
            print(f"{file.stem}: {bare:.1f} -> {whole:.1f} us, {whole / bare:.3f} times")


def robust():
    digits = dataset("mnist")
    dense = mantlet.train(digits, 0.1, arch="mlp", widths=(128, 96), threshold=False, epochs=4)
    models = [("a dense network from train", dense.network, digits, "0.1")]
    models += [(name, *opened(name), eps) for name, eps in ROBUST.items()]
    for name, network, data, eps in models:
        guard = mantlet.guard(network, data, eps, limit=ATTACKED)
        result = mantlet.evaluate(guard.guarded, data, eps, limit=ATTACKED)
        print(f"\n{name} at {eps}:", [(part.kind, part.share) for part in guard.detectors])
        print(f"  clean {result.clean_accuracy:.1%}, robust {result.robust_accuracy:.1%}")
        print(" ", result.guard, flush=True)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (detection, time, robust)}
    for part in sys.argv[1:] or parts:
        parts[part]()
