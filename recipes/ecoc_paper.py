"""Table 1 of Jang and Park (2025), under the paper's PGD and under `mantlet evaluate`.

    python recipes/ecoc_paper.py [--data mnist] [--out out/ecoc-paper] [--full]

`--full` trains by the papers' own settings in recipes/papers/, which needs a GPU. Finished models
are kept in `--out`, and a killed run resumes.
"""

import logging
from pathlib import Path

import cyclopts
import torch

import mantlet
from mantlet.attacks import Threat, cross_entropy, pgd
from mantlet.network import read_network, to_module
from mantlet.training.heads import Ecoc, without_decoder

PAPERS = Path(__file__).with_name("papers")
EPS, STEPS, STEP = 0.3, 100, 0.0075
PUBLISHED = {"madry": (98.5, 92.5), "ecoc": (98.2, 93.4), "ecoc-vib": (98.0, 96.4)}
BRIEFLY = {"optimiser": "muon", "rate": 0.16, "batch_size": 100, "epochs": 1.5}
SHORT = {
    "madry": BRIEFLY | {"attack_steps": 5, "step_size": 0.5, "eps_warm_up": 0.4, "epochs": 1},
    "ecoc": BRIEFLY,
    "ecoc-vib": BRIEFLY,
}


def under_the_papers_pgd(network, test):
    """The accuracy, with the attack on the loss that the authors' code trains with.

    For a code that is the hinge on its bits, whose gradient is zero once every bit is past its
    margin. Also gives the share of samples at which it is.
    """
    model, labels_of, loss = to_module(network), lambda scores: scores.argmax(1), cross_entropy
    if network.provenance["head"] != "softmax":
        head = Ecoc(network.classes)
        model = to_module(without_decoder(network))
        labels_of, loss = head.labels, head.loss
    right = flat = 0
    for x, y in zip(*(torch.from_numpy(a).split(100) for a in (test.x, test.y)), strict=True):

        def is_wrong(points, outputs, y):
            return labels_of(outputs) != y

        def is_over(points, outputs, y):
            return is_wrong(points, outputs, y) | (loss(outputs, y) == 0) & (loss != cross_entropy)

        attack = {"steps": STEPS, "step_size": STEP / EPS, "loss": loss, "stop": is_over}
        outputs = model(pgd(model, x, y, Threat(EPS), **attack))
        right += int((~is_wrong(x, outputs, y) & ~is_wrong(x, model(x), y)).sum())
        flat += int((loss(outputs, y) == 0).sum())
    return right / len(test), flat / len(test)


def main(data="mnist", out=Path("out/ecoc-paper"), samples=1000, full=False):
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    dataset = mantlet.load_data(data, limit=samples)
    rows = []
    for name, (clean, robust) in PUBLISHED.items():
        file = out / f"{name}{'-full' * full}.onnx"
        if not file.exists():
            shorter = {} if full else SHORT[name]
            mantlet.train(dataset, out=file, recipe=PAPERS / f"{name}.toml", **shorter)
        network = read_network(file)
        theirs, flat = under_the_papers_pgd(network, dataset.test)
        ours = mantlet.evaluate(file, dataset, EPS, effort="quick")
        weights = sum(node.op.parameters for node in network.nodes if node.op.learned)
        rows.append(
            f"| {name} | {weights:,} | {clean} / {robust} | {100 * ours.clean_accuracy:.1f} "
            f"| {100 * theirs:.1f} | {100 * ours.robust_accuracy:.1f} | {flat:.0%} |"
        )
        logging.info(rows[-1])
    print("| Model | Parameters | Published | Clean | Paper's PGD | evaluate | No gradient |")
    print("|---" * 7 + "|", *rows, sep="\n")


if __name__ == "__main__":
    cyclopts.run(main)
