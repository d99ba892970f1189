"""`mantlet evaluate` beside standard AutoAttack, on the first 1,000 test samples of each model.

    python benchmarks/autoattack.py [MODEL ...]

Each contender is a process of its own, so start-up counts, and both get the same frozen PyTorch
model. One model is trained on the first run (about a minute) and kept under out/.
"""

import json
import sys
import tempfile
from pathlib import Path

from support import KEPT, Model, command_line, data_source, dataset, run, sized, third_party

import mantlet

TRAINED = KEPT / "mnist_pgd_cnn.onnx"
SAMPLES = sized(1000, 2)
EPS = {
    "eran_relu_3x50": "0.03",
    "marabou_keras_robust_sigmoid": "0.1",
    "oval_cifar_base_kw": "2/255",
    "own_threshold_pgd": "0.3",
    TRAINED.stem: "0.3",
}
EFFORTS = sized(("quick", "default", "thorough"), ("quick",))


def trained_cnn():
    if not TRAINED.exists():
        import torch
        from torch import nn

        torch.manual_seed(0)
        layers = [nn.Conv2d(1, 16, 5, 2, 2), nn.ReLU(), nn.MaxPool2d(2)]
        layers += [nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.Flatten()]
        model = nn.Sequential(*layers, nn.Linear(1568, 64), nn.ReLU(), nn.Linear(64, 10))
        mantlet.train(dataset("mnist"), EPS[TRAINED.stem], TRAINED, from_model=model, epochs=3)
    return TRAINED


def describe(name):
    return Model(trained_cnn(), "mnist", {}) if name == TRAINED.stem else third_party()[name]


def run_autoattack(name, out):
    import torch
    from pyautoattack import AutoAttack

    path, data, preprocessing = describe(name)
    model = mantlet.load(path, **preprocessing)
    samples = mantlet.load_data(data_source(data), limit=SAMPLES)
    x, y = torch.tensor(samples.test.x), torch.tensor(samples.test.y)
    eps = mantlet.data.parse_eps(EPS[name], samples.domain)
    points, _ = AutoAttack(model, norm="Linf", eps=eps, seed=0).run_standard_evaluation(x, y)
    accuracy = (model(points).argmax(1) == y).double().mean().item()
    Path(out).write_text(json.dumps({"robust_accuracy": accuracy}))


def timed(*arguments):
    """Seconds and results of a Python process whose last argument is the JSON file to write."""
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder) / "result.json"
        return run([*arguments, out])[0].seconds, json.loads(out.read_text())


def contenders(name):
    path, data, preprocessing = describe(name)
    options = {"data": data_source(data), "eps": EPS[name], "limit": SAMPLES, **preprocessing}
    yield "autoattack", timed(__file__, "--peer", name)
    for effort in EFFORTS:
        yield effort, timed(*command_line("evaluate", path, effort=effort, **options), "--json")


def show(name, contender, survivors, seconds, peer_seconds, note=""):
    speed = f"{seconds:7.1f} s {peer_seconds / seconds:6.1f}x"
    print(f"{name:30}{contender:12}{survivors:5} survivors {speed}  {note}", flush=True)


def main(names):
    totals = {contender: [0, 0.0] for contender in ("autoattack", *EFFORTS)}
    for name in names:
        for contender, (seconds, result) in contenders(name):
            if contender == "autoattack":
                peer_seconds = seconds
            survivors = round(result["robust_accuracy"] * SAMPLES)
            certified = result.get("certified_accuracy")
            note = "" if certified is None else f"{round(certified * SAMPLES)} certified"
            show(name, contender, survivors, seconds, peer_seconds, note)
            totals[contender][0] += survivors
            totals[contender][1] += seconds
    for contender, total in totals.items():
        show("total", contender, *total, totals["autoattack"][1])


if __name__ == "__main__":
    if sys.argv[1:2] == ["--peer"]:
        run_autoattack(*sys.argv[2:])
    else:
        main(sys.argv[1:] or sized(EPS, list(EPS)[:1]))
