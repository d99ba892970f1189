"""Table 1 of Kim, Lee and Ro (2023): five defences, without and with CAFE, at equal compute.

    python recipes/cafe_paper.py [--data cifar10] [--out out/cafe-paper] [--epochs N] [--full]

Each defence trains one base model. That goes on twice: with CAFE, and with the defence alone for
as much processor time as CAFE took. `--full` uses recipes/papers/cafe.toml as it stands, which
needs a GPU. Finished steps are kept in `--out`, and a killed run resumes.
"""

import json
import logging
import time
from functools import partial
from pathlib import Path

import cyclopts
import numpy as np
import torch
from check_models import evaluated

import mantlet
from mantlet.attacks import Threat, apgd, cw, dlr, fgsm, pgd
from mantlet.evaluation.kernels import streamlined
from mantlet.network import read_network, save, to_module
from mantlet.training.recipe import read_recipe

PAPER = read_recipe(Path(__file__).with_name("papers") / "cafe.toml")
SMALL = {
    "arch": "tiny",
    "activation": "silu",
    "attack_steps": 3,
    "step_size": 0.5,
    "eps_warm_up": 0.1,
    "augment": ["shift", "flip"],
    "optimiser": "muon",
    "regression": "scaled",
    "rate": None,
    "decay": None,
}
DEFENCES = "adv", "trades", "mart", "awp", "help"
ATTACKS = {
    "FGSM": fgsm,
    "PGD": partial(pgd, steps=30, step_size=0.1),
    "CW": partial(cw, steps=30),
    "AP": partial(apgd, steps=30),
    "DLR": partial(apgd, steps=30, loss=dlr),
}
COLUMNS = "Natural", *ATTACKS, "AA", "evaluate"
LAYERS = "arch", "activation"
FOLDED_SPEED_UP = 1.1  # a saved model goes on without batch normalisation


def clock():
    """Processor time, so that other work on the machine does not tilt the comparison."""
    return time.perf_counter() if torch.cuda.is_available() else time.process_time()


def trained(file, dataset, settings):
    """Its seconds. A model that was given does not compete: both arms must have moved."""
    record = file.with_suffix(".json")
    if not record.exists():
        started = clock()
        result = mantlet.train(**settings | {"data": dataset, "out": file})
        seconds = clock() - started
        moved = [point for point in result.checkpoints if point.epochs]
        best = max(reversed(moved), key=lambda point: point.robust_accuracy)
        if best is not result.validation:
            save(best.network, file)
        record.write_text(json.dumps({"seconds": seconds, "epochs": result.epochs}))
    return json.loads(record.read_text())["seconds"]


def trained_for(seconds, an_epoch, file, dataset, settings):
    """Starts again if the guess at an epoch's time left it over a tenth short."""
    while (
        took := trained(file, dataset, settings | {"epochs": seconds / an_epoch})
    ) < 0.9 * seconds:
        an_epoch *= took / seconds
        file.with_suffix(".json").unlink()
    return took


def survivors(file, dataset):
    """For each column, which test samples stay right."""
    record = file.with_suffix(f".{len(dataset.test)}.npz")
    if not record.exists():
        model, threat = to_module(streamlined(read_network(file))), Threat(PAPER["eps"])
        x, y = torch.from_numpy(dataset.test.x), torch.from_numpy(dataset.test.y)
        right = {"Natural": model(x).argmax(1) == y}
        for name, attack in ATTACKS.items():
            right[name] = right["Natural"].clone()
            for rows in right["Natural"].nonzero()[:, 0].split(128):
                right[name][rows] = (
                    model(attack(model, x[rows], y[rows], threat)).argmax(1) == y[rows]
                )
        right["AA"] = right["AP"] & right["DLR"]  # as in the authors' code
        np.savez(record, **right, evaluate=evaluated(file, dataset, threat.eps, effort="quick")[1])
    return dict(np.load(record))


def gain(before, after):
    """In points, with its 95% interval from the samples on which the two differ."""
    change = 100 * (after.astype(float) - before)
    return f"{change.mean():+.1f} ± {1.96 * change.std(ddof=1) / len(change) ** 0.5:.1f}"


def main(data="cifar10", out=Path("out/cafe-paper"), epochs=30.0, samples=10_000, full=False):
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    dataset = mantlet.load_data(data, limit=samples)
    settings = (PAPER if full else PAPER | SMALL) | {"cafe": False, "epochs": epochs}
    inoculation = {
        "cafe": True,
        "regression": settings.pop("regression"),
        "epochs": epochs * 4 / 30,
    }
    rows, pairs = [], []
    for defence in DEFENCES:
        base, plain, cafe = (out / f"{defence}-{arm}.onnx" for arm in ("base", "plain", "cafe"))
        settings["defence"] = defence
        an_epoch = trained(base, dataset, settings) / epochs
        further = settings | dict.fromkeys(LAYERS) | {"from_model": base}
        spent = trained(cafe, dataset, further | inoculation)
        matched = trained_for(spent, an_epoch / FOLDED_SPEED_UP, plain, dataset, further)
        pairs.append([survivors(file, dataset) for file in (plain, cafe)])
        for name, right, seconds in zip(("", " + CAFE"), pairs[-1], (matched, spent), strict=True):
            cells = " | ".join(f"{100 * right[column].mean():.1f}" for column in COLUMNS)
            rows.append(
                f"| {defence.upper()}{name} | {cells} | {an_epoch * epochs:.0f} + {seconds:.0f} |"
            )
            logging.info(rows[-1])
    print(
        f"| | {' | '.join(COLUMNS)} | Seconds |", "|---" * (len(COLUMNS) + 2) + "|", *rows, sep="\n"
    )
    print(f"\n| CAFE's gain | {' | '.join(COLUMNS)} |", "|---" * (len(COLUMNS) + 1) + "|", sep="\n")
    mean = [{c: np.mean([pair[arm][c] for pair in pairs], 0) for c in COLUMNS} for arm in (0, 1)]
    for name, (before, after) in zip((*DEFENCES, "mean"), (*pairs, mean), strict=True):
        print(f"| {name.upper()} | {' | '.join(gain(before[c], after[c]) for c in COLUMNS)} |")


if __name__ == "__main__":
    cyclopts.run(main)
