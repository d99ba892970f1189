"""The figures of the models in models/: `evaluate`, then standard AutoAttack on its survivors.

    python recipes/check_models.py MODEL.onnx [--data mnist] [--samples 1000]

Needs pyautoattack. A sample counts as robust only if it withstands both, or is certified.
"""

import tempfile
from pathlib import Path

import cyclopts
import numpy as np
import torch

import mantlet
from mantlet.attacks import Threat
from mantlet.evaluation.certificates import Certifier
from mantlet.evaluation.kernels import streamlined
from mantlet.network import Runner, read_network, to_module


def evaluated(file, dataset, eps, **options):
    """The result, and which samples are robust."""
    with tempfile.TemporaryDirectory() as folder:
        saved = Path(folder) / "broken.npz"
        result = mantlet.evaluate(file, dataset, eps, save_adversarial=saved, **options)
        return result, ~np.isin(dataset.test.source_rows, np.load(saved)["index"])


def certified(network, split, eps):
    x, y = torch.from_numpy(split.x), torch.from_numpy(split.y)
    return (Certifier(network, x.device).margins(Threat(eps).around(x), y) < 0).all(1).numpy()


class Quick(torch.nn.Module):
    """The same float32 function, under onnxruntime wherever no gradient is wanted."""

    def __init__(self, network):
        super().__init__()
        self.runner, self.module = Runner(network), to_module(streamlined(network))

    def forward(self, x):
        if x.requires_grad and torch.is_grad_enabled():
            return self.module(x)
        return torch.from_numpy(self.runner(x.detach().numpy()))


def main(model: Path, data="mnist", samples=1000):
    from pyautoattack import AutoAttack

    network, whole = read_network(model), mantlet.load_data(data)
    dataset, eps = whole.limited(samples), network.provenance["eps"]
    result, stands = evaluated(model, dataset, eps)
    print(
        f"{model.name}: {network.parameters:,} parameters; clean "
        f"{mantlet.predict(model, whole).accuracy:.2%} of all; of {samples}, clean "
        f"{result.clean_accuracy:.1%}, certified {result.certified_accuracy:.1%}, "
        f"evaluate {result.robust_accuracy:.1%}",
        flush=True,
    )
    quick, open_ = Quick(network).eval(), stands & ~certified(network, dataset.test, eps)
    x, y = (torch.from_numpy(array[open_]) for array in (dataset.test.x, dataset.test.y))
    attack = AutoAttack(quick, norm="Linf", eps=eps, seed=0, device="cpu")
    points, _ = attack.run_standard_evaluation(x, y, batch_size=128)
    broken = int((quick(points).argmax(1) != y).sum())
    print(f"{model.name}: AutoAttack too {(stands.sum() - broken) / samples:.1%}", flush=True)
    if network.provenance["defence"] == "ibp":
        print(f"{model.name}: certified {certified(network, whole.test, eps).mean():.2%} of all")


if __name__ == "__main__":
    cyclopts.run(main)
