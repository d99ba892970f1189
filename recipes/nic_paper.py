"""Reproduces Figures 4-6 and 8-10 of Joo, Kim and Kim (2022), "Software-based Adversarial Attack
Detection System for Embedded Systems", on narrow and briefly trained networks.

    python recipes/nic_paper.py [--data cifar10] [--out out/nic-paper] [--only PART]

Networks, detectors and results are kept in the output folder, so a later run repeats only what is
missing. Detectors are fitted, chosen and calibrated on training data; the test set is only scored.
"""

import argparse
import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure

import mantlet
from mantlet.attacks import Threat, fgsm
from mantlet.detection import calibration, nic
from mantlet.detection.benign import to_bytes
from mantlet.detection.budget import Budget
from mantlet.detection.evidence import Evidence, layers
from mantlet.detection.examples import Attacker
from mantlet.detection.graph import attach, scorer
from mantlet.detection.team import calibrate, choose
from mantlet.network import Runner, read_network, save, to_module
from mantlet.network.limits import MODEL_BYTES
from mantlet.training.holdout import hold_out

NETWORKS = {
    "carlini": (0.5, 5),
    "alexnet": (0.125, 2),
    "mobilenet": (0.25, 3),
    "squeezenet": (0.5, 2),
}
"""Each with its width and its epochs."""
EPSILONS = {"8/255": 8 / 255, "0.3": 0.3}
FALSE_ALARMS = 0.05
FITTED, COMPARED, HELD_OUT, SCORED, ATTACKED = 4000, 1000, 2000, 2000, 300
PAPER = {  # per cent less: total time, t_diff, peak memory
    "carlini": (93.3, 96.7, 32.7),
    "alexnet": (94.3, 96.8, 11.1),
    "mobilenet": (91.7, 99.6, 83.9),
    "squeezenet": (95.2, 99.3, 23.2),
}
RUNTIMES = Path(__file__).resolve().parents[1] / "benchmarks" / "guard_runtimes.py"
DESIGNS = "processes", "threads", "fused"


def trained(name, data, out):
    if not (path := out / f"{name}.onnx").exists():
        width, epochs = NETWORKS[name]
        mantlet.train(data, out=path, arch=name, width=width, defence="none", epochs=epochs)
    return read_network(path, data)


def successful_fgsm(network, split, eps):
    run = Runner(network)
    split = split[run(split.x).argmax(1) == split.y][:ATTACKED]
    x, y = torch.from_numpy(split.x), torch.from_numpy(split.y)
    points = to_bytes(fgsm(to_module(network), x, y, Threat(eps)).numpy())
    return points[run(points).argmax(1) != split.y]


def detection(network, data, stem):
    """Figures 4-6. Also writes the model with every invariant, and with the chosen ones."""
    known, held_out = hold_out(data.train, FITTED + COMPARED)
    held_out, test = held_out[:HELD_OUT], data.test[:SCORED]
    # The paper gives no eps. Its detection rates appear at 0.3, so the layers are chosen there.
    attacker = Attacker(network, EPSILONS["0.3"], data.domain, seed=0)
    budget = Budget(network, data.domain, MODEL_BYTES, is_frugal=False)
    every = list(nic.invariants(Evidence(known[:-COMPARED], attacker, budget)))
    score, depth = scorer(network, every), layers(network)
    limits = [calibration.threshold(column, FALSE_ALARMS) for column in score(held_out.x).T]
    inputs = {"clean": test.x} | {k: successful_fgsm(network, test, v) for k, v in EPSILONS.items()}
    fired = {kind: score(x) > limits for kind, x in inputs.items()}

    def place(detector):
        return {"kind": detector.kind, "layer": depth.index(detector.layers[-1]) + 1}

    result = {
        "accuracy": float(np.mean(Runner(network)(test.x).argmax(1) == test.y)),
        "invariants": [
            place(detector) | {kind: float(f[:, column].mean()) for kind, f in fired.items()}
            for column, detector in enumerate(every)
        ],
        "any": {kind: float(f.any(1).mean()) for kind, f in fired.items()},
    }
    teams = {
        "all": dict.fromkeys(every, 1 / len(every)),
        "chosen": choose(every, known[-COMPARED:], attacker, budget, FALSE_ALARMS),
    }
    for name, team in teams.items():
        guarded = attach(network, calibrate(team, held_out, attacker, FALSE_ALARMS))
        save(guarded.to_onnx(), path := Path(f"{stem}-{name}.onnx"))
        result[name] = {kind: float(guarded.flags(x).mean()) for kind, x in inputs.items()}
        result[name] |= {"members": list(map(place, team)), "bytes": path.stat().st_size}
    return result


def measured(what, design, path):
    """In a fresh process."""
    command = [sys.executable, RUNTIMES, path, "--design", design, "--measure", what]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def in_each_design(what, stem):
    """Figures 8-10."""
    designs = ("bare", *DESIGNS) if what == "time" else DESIGNS
    result = {design: measured(what, design, f"{stem}-chosen.onnx") for design in designs}
    return result | {"all layers": measured(what, "threads", f"{stem}-all.onnx")}


def kept(path, work):
    if not path.exists():
        path.write_text(json.dumps(work()))
    return json.loads(path.read_text())


def table(title, heading, rows):
    print(f"\n{title}\n")
    for row in heading, ["---"] * len(heading), *rows:
        print("|", " | ".join(map(str, row)), "|")


def show_detection(results, out):
    def rates(found):
        return " / ".join(f"{found[kind]:.0%}" for kind in ("clean", *EPSILONS))

    def of_kind(result, kind):
        return [found for found in result["invariants"] if found["kind"] == kind]

    def summary(result, kind):
        found = of_kind(result, kind)
        best = " / ".join(f"{max(f[eps] for f in found):.0%}" for eps in EPSILONS)
        return f"{1 - max(f['clean'] for f in found):.1%}", best

    def chosen(result):
        members = (f"{m['kind'][0].upper()}I {m['layer']}" for m in result["chosen"]["members"])
        sizes = (f"{result[team]['bytes'] / 1e6:.1f}" for team in ("all", "chosen"))
        return ", ".join(members), " → ".join(sizes)

    table(
        "Figures 4-6: the least share of clean images passed, and the best layer's FGSM detection",
        ["Network", "Accuracy", "VI passes", "VI finds", "PI passes", "PI finds"],
        [
            [name, f"{r['accuracy']:.1%}", *summary(r, nic.VALUE), *summary(r, nic.PROVENANCE)]
            for name, r in results.items()
        ],
    )
    table(
        f"Flagged: clean / FGSM at {' / '.join(EPSILONS)}",
        ["Network", "Any, at 5% each", "All, at 5% together", "Chosen", "Members", "MB"],
        [
            [name, *(rates(r[team]) for team in ("any", "all", "chosen")), *chosen(r)]
            for name, r in results.items()
        ],
    )
    figure = Figure(figsize=(11, 4.6), layout="constrained")
    grid = figure.subplots(2, len(results), sharey=True, squeeze=False)
    for row, kind in zip(grid, (nic.VALUE, nic.PROVENANCE), strict=True):
        for axes, (name, result) in zip(row, results.items(), strict=True):
            found = of_kind(result, kind)
            for key in (*EPSILONS, "clean"):
                label = key if key == "clean" else f"FGSM {key}"
                shares = [100 * f[key] for f in found]
                axes.plot([f["layer"] for f in found], shares, ".-", label=label)
            axes.set(title=f"{name}: {kind}", xlabel="Layer")
            axes.title.set_size(10)
            axes.xaxis.get_major_locator().set_params(integer=True)
        row[0].set_ylabel("Flagged, %")
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    figure.savefig(out / "nic-paper-5-6.png", dpi=80)


def less(before, after):
    return f"{1 - after / before:.0%}"


def show_time(results, _):
    for place, (key, title) in enumerate(
        [("total", "Figure 8: total"), ("lag", "Figure 9: t_diff")]
    ):
        rows = []
        for name, r in results.items():
            cut = less(r["processes"][key], r["threads"][key])
            times = (f"{1e6 * r[design][key]:,.0f}" for design in r)
            rows.append([name, *times, cut, f"{PAPER[name][place]}%"])
        table(f"{title}, µs", ["Network", *r, "Threads save", "Paper"], rows)


def show_memory(results, _):
    rows = []
    for name, r in results.items():
        sizes = (f"{r[design]['peak'] / 1e6:,.0f}" for design in r)
        cut = less(r["all layers"]["peak"], r["threads"]["peak"])
        rows.append([name, *sizes, cut, f"{PAPER[name][2]}%"])
    table("Figure 10: peak memory, MB", ["Network", *r, "Choosing saves", "Paper"], rows)


def main():
    shows = {"detection": show_detection, "memory": show_memory, "time": show_time}
    parser = argparse.ArgumentParser(description=__doc__.split("\n\n")[0])
    parser.add_argument("--data", default="cifar10")
    parser.add_argument("--out", type=Path, default=Path("out/nic-paper"))
    parser.add_argument("--only", choices=shows, help="memory and time come after detection")
    arguments = parser.parse_args()
    out, data = arguments.out, mantlet.load_data(arguments.data)
    out.mkdir(parents=True, exist_ok=True)

    def result(part, name):
        if part == "detection":
            return detection(trained(name, data, out), data, out / name)
        return in_each_design(part, out / name)

    for part in [arguments.only] if arguments.only else shows:
        found = {n: kept(out / f"{n}-{part}.json", partial(result, part, n)) for n in NETWORKS}
        shows[part](found, out)


if __name__ == "__main__":
    main()
