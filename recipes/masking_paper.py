"""Reproduces Table 3, Table 5's accuracies and Figures 2, 3 and 5 of Kim et al. (2023),
"Masking Exponential-Based Neural Network via Approximated Activation Function".

    python recipes/masking_paper.py [--data mnist] [--out out/masking-paper]

Trained networks are kept in the output folder, so only the first run trains. Every setting is fixed
here or chosen on training data; the test set is only scored.
"""

import argparse
import ctypes
import hashlib
import os
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import nn

import mantlet
from mantlet.masking import open_compiled
from mantlet.masking.approximations import SIGMOID, TANH, Approximation
from mantlet.network import Runner, read_network

EPOCHS, BATCH, WIDTH = 30, 32, 128
PAPER_CLAMP = 4.75
MARGIN = 1e-6
"""The output clamp keeps this far inside the sigmoid's range."""
VARIANTS = [Approximation(method, n) for method in ("taylor", "chebyshev") for n in (1, 5, 9)]
CHEBYSHEV_5 = Approximation("chebyshev", 5)
PAPER_TABLE_3 = {
    "sigmoid": (97.53, 97.69),
    "taylor-1": (97.46, 97.68),
    "taylor-5": (97.47, 97.69),
    "taylor-9": (97.52, 97.71),
    "chebyshev-1": (97.52, 97.25),
    "chebyshev-5": (97.52, 97.75),
    "chebyshev-9": (97.50, 97.75),
}
PAPER_TABLE_5 = (97.75, 97.76, 97.74)


def adjusted(variant, curve=SIGMOID):
    """The polynomial under each way of taming it. The paper gives one interval only."""
    fit = variant.fit(curve, PAPER_CLAMP if (variant, curve) == (CHEBYSHEV_5, SIGMOID) else None)
    return {
        "input clamp": fit,
        "output clamp": lambda x: np.clip(fit.polynomial(x), MARGIN, 1 - MARGIN),
        "no clamp": fit.polynomial,
    }


def perceptron(hidden, normalised):
    """With Keras's initial weights. Normalisation has no learnt scale, which would undo it."""
    layers = [nn.Flatten()]
    for inputs, outputs in pairwise([784, *[WIDTH] * hidden, 10]):
        layers.append(dense := nn.Linear(inputs, outputs))
        nn.init.xavier_uniform_(dense.weight)
        nn.init.zeros_(dense.bias)
        if outputs == WIDTH:
            layers += [nn.BatchNorm1d(WIDTH, affine=False)] * normalised + [nn.Sigmoid()]
    return nn.Sequential(*layers)


def trained(train, cache, hidden, normalised=False):
    """The network after each epoch of the paper's training: Adam on cross-entropy."""
    path = cache / f"hidden-{hidden}{'-normalised' * normalised}-{EPOCHS}-epochs.pt"
    if not path.exists():
        print(f"Training {path.stem}", flush=True)
        torch.manual_seed(0)
        model, states = perceptron(hidden, normalised), []
        optimiser = torch.optim.Adam(model.parameters(), eps=1e-7, fused=True)
        x, y = torch.from_numpy(train.x), torch.from_numpy(train.y)
        for _ in range(EPOCHS):
            for rows in torch.randperm(len(y)).split(BATCH):
                optimiser.zero_grad()
                nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
                optimiser.step()
            states.append({name: value.clone() for name, value in model.state_dict().items()})
        torch.save(states, path.with_suffix(".part"))
        path.with_suffix(".part").replace(path)
    models = [perceptron(hidden, normalised).eval() for _ in range(EPOCHS)]
    for model, state in zip(models, torch.load(path, weights_only=True), strict=True):
        model.load_state_dict(state)
    return models


@torch.no_grad()
def accuracy(model, test, activation=SIGMOID):
    """In percent, with `activation` for each sigmoid. A score that overflowed counts as wrong."""
    x = torch.from_numpy(test.x)
    with np.errstate(over="ignore", invalid="ignore"):
        for layer in model:
            is_sigmoid = isinstance(layer, nn.Sigmoid)
            x = torch.from_numpy(activation(x.numpy())).float() if is_sigmoid else layer(x)
    return 100 * np.mean((x.argmax(1).numpy() == test.y) & x.isfinite().all(1).numpy())


def show(title, header, rows):
    print(f"\n{title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for row in rows:
        cells = (cell if isinstance(cell, str) else f"{cell:.2f}" for cell in row)
        print(f"| {' | '.join(cells)} |", flush=True)


def table_3(plain, normalised, test, paper):
    score = partial(accuracy, plain, test)
    yield "sigmoid", paper["sigmoid"], score(), "", "", accuracy(normalised, test)
    for variant in VARIANTS:
        ways = adjusted(variant)
        behind_normalisation = accuracy(normalised, test, ways["no clamp"])
        yield str(variant), paper[str(variant)], *map(score, ways.values()), behind_normalisation


def masked_labels(folder, test):
    """From the compiled library itself, with fresh masks."""
    library = ctypes.CDLL(str(folder.resolve() / "libmodel.so"))
    library.model_init(os.urandom(32))
    images = np.rint(test.x * 255).astype(np.uint8)
    return np.array([library.model_predict(image.tobytes()) for image in images])


def table_5_row(name, network, data, folder, approximation=None):
    mantlet.compile(network, data, folder, approximation=approximation)
    compiled, test = open_compiled(folder), data.test
    labels = Runner(network)(test.x).argmax(1), compiled.model.predict(test.x)
    scores = (100 * np.mean(found == test.y) for found in (*labels, masked_labels(folder, test)))
    return name, approximation or f"{compiled.firmware.approximation} (default)", *scores


def table_5(plain, data, cache, out):
    own = cache / "mantlet-train.onnx"
    if not own.exists():
        mantlet.train(
            data, out=own, defence="none", widths=[WIDTH], activation="sigmoid", epochs=EPOCHS
        )
    yield "the paper's figures", "chebyshev-1", *PAPER_TABLE_5
    for name, model in (("the paper's recipe", plain), ("mantlet train", own)):
        network = read_network(model, data)
        for approximation in ("chebyshev-1", None):
            folder = out / "firmware" / f"{name.split()[-1]}-{approximation or 'default'}"
            yield table_5_row(name, network, data, folder, approximation)


def draw_with_errors(panels, curve, functions, title, reach):
    x = np.linspace(-reach, reach, 801)
    values, errors = panels
    for name, function in functions.items():
        (line,) = values.plot(x, function(x), label=name, linewidth=1)
        errors.plot(x, function(x) - curve(x), color=line.get_color(), linewidth=1)
    values.plot(x, curve(x), "k:", label="exact")
    values.set(title=title, ylim=(curve(x).min() - 0.3, 1.3))
    values.legend(fontsize="small")
    errors.set(title="Error", xlabel="x")


def figure_2():
    figure = Figure(figsize=(11, 4.6), layout="constrained")
    columns = iter(figure.subplots(2, 4, sharex="col").T)
    for name, curve, reach in (("Sigmoid", SIGMOID, 8), ("Tanh", TANH, 4)):
        for method in ("taylor", "chebyshev"):
            chosen = (variant for variant in VARIANTS if variant.method == method)
            functions = {f"degree {v.degree}": adjusted(v, curve)["no clamp"] for v in chosen}
            panels = next(columns)
            draw_with_errors(panels, curve, functions, f"{name}, {method.title()}", reach)
            panels[1].set(ylim=(-0.2, 0.2))
    return figure


def figure_3():
    figure = Figure(figsize=(8, 2.8), layout="constrained")
    functions = {name: way for name, way in adjusted(CHEBYSHEV_5).items() if name != "no clamp"}
    draw_with_errors(figure.subplots(1, 2), SIGMOID, functions, "Sigmoid, Chebyshev 5", 10)
    return figure


def figure_5(plain, normalised, test):
    ways = adjusted(CHEBYSHEV_5)
    lines = {
        "sigmoid": (plain, SIGMOID),
        **{name: (plain, way) for name, way in ways.items()},
        "normalised, sigmoid": (normalised, SIGMOID),
        "normalised, no clamp": (normalised, ways["no clamp"]),
    }
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    whole, top = figure.subplots(1, 2)
    for name, (models, activation) in lines.items():
        scores = [accuracy(model, test, activation) for model in models]
        for axes in (whole, top):
            axes.plot(range(1, EPOCHS + 1), scores, label=name, linewidth=1)
    whole.set(xlabel="Epoch", ylabel="Test accuracy, %", title="Chebyshev 5, one hidden layer")
    whole.legend(fontsize="small")
    top.set(xlabel="Epoch", ylim=(93, 98.5), title="The top of the same plot")
    return figure


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n\n")[0])
    parser.add_argument("--data", default="mnist", help="MNIST: a folder, or the name to download")
    parser.add_argument("--out", type=Path, default=Path("out/masking-paper"))
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # batches of 32 gain nothing from more
    torch.set_flush_denormal(True)
    data, out = mantlet.load_data(arguments.data), arguments.out
    cache = out / f"trained-on-{hashlib.sha256(data.train.x.data).hexdigest()[:8]}"
    cache.mkdir(parents=True, exist_ok=True)
    runs = {n: [trained(data.train, cache, n, norm) for norm in (False, True)] for n in (1, 3)}
    for column, (hidden, (plain, normalised)) in enumerate(runs.items()):
        paper = {name: figures[column] for name, figures in PAPER_TABLE_3.items()}
        show(
            f"Table 3, hidden layers: {hidden}",
            ["Activation", "Paper", "Input clamp", "Output clamp", "No clamp", "Normalised"],
            table_3(plain[-1], normalised[-1], data.test, paper),
        )
    for number, figure in {2: figure_2(), 3: figure_3(), 5: figure_5(*runs[1], data.test)}.items():
        figure.savefig(out / f"figure-{number}.png", dpi=80)
    print(f"\nFigures 2, 3 and 5 are in {out}")
    rows = list(table_5(runs[1][0][-1], data, cache, out))
    show("Table 5", ["Network", "Polynomial", "Float", "Fixed point", "Masked"], rows)


if __name__ == "__main__":
    main()
