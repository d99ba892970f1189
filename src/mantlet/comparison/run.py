"""`compare`: trains one model under each defence, and evaluates each on the same samples."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from itertools import combinations
from numbers import Integral
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch

from mantlet import __version__, workers
from mantlet.attacks.loop import untouched
from mantlet.checkpoints import digest_of, load_state, save_state
from mantlet.comparison import intervals
from mantlet.comparison.result import Comparison, Difference, Estimate, Row, Run
from mantlet.data import Bounds, Dataset, load_data
from mantlet.errors import CheckError, InputError
from mantlet.evaluation import evaluate
from mantlet.evaluation.chosen import CASCADE, Attack, choose, listed, name_of
from mantlet.evaluation.effort import EFFORTS, EffortName
from mantlet.fingerprint import fingerprint
from mantlet.network import read_network, save
from mantlet.network.inputs import Numbers
from mantlet.output import check_folder
from mantlet.progress import log
from mantlet.training.defaults import completed
from mantlet.training.inputs import chosen, positive_eps
from mantlet.training.recipe import Recipe
from mantlet.training.run import Job

Choice = str | Callable[..., Any] | Mapping[str, Any]

_KINDS = "clean", "robust", "certified"
_MOST_RUNS = 100


@workers.alone()
def compare(
    model: Any = None,
    *,
    data: Any,
    eps: float | str,
    defences: Sequence[Choice] | Mapping[str, Choice] = ("none", "adv", "trades"),
    out: str | Path | None = None,
    runs: int = 3,
    effort: EffortName = "default",
    attack: str | Attack | Sequence[str | Attack] = (),
    limit: int | None = None,
    bounds: Bounds = None,
    scale: float = 1.0,
    mean: Numbers = 0.0,
    std: Numbers = 1.0,
    seed: int = 0,
    **settings: Any,
) -> Comparison:
    """Trains the same model under each defence at the same budget, and evaluates each.

    Args:
        model: A file or an `nn.Module` that every run starts from, or a function or class that
            makes a module, which is called under each run's seed. Without one, a new network.
        defences: Names, functions of a `Step`, or dictionaries of `train`'s settings. Give a
            dictionary of those to name the rows yourself.
        out: A folder that keeps every finished run. Repeating the call does only what is missing.
        runs: How many seeds each defence is trained from, counting up from `seed`.
        settings: Those of `train` that all defences share, such as `epochs`.
    """
    if not isinstance(runs, Integral) or not 1 <= runs <= _MOST_RUNS:
        raise InputError(f"--runs must be a whole number from 1 to {_MOST_RUNS}, and is {runs!r}")
    if "defence" in settings:
        raise InputError("compare takes defences, a list, in place of train's defence")
    chosen("--effort", effort, EFFORTS)
    attacks = listed(attack)
    attack_names = [CASCADE] * (CASCADE in attacks) + list(choose(attacks, None))
    rows, folder = _named(defences), None if out is None else check_folder(out)
    preprocessing: dict[str, Any] = {"scale": scale, "mean": mean, "std": std}
    dataset = load_data(data, bounds=bounds, limit=limit, **preprocessing)
    radius = positive_eps(eps, dataset.domain)
    shared = _shared(Recipe.of({**settings, "seed": seed}), dataset, radius, model is None)
    replace(shared, seed=seed + runs - 1)  # which must be a seed too

    def job(name: str, seed: int) -> Job:
        recipe = _with(replace(shared, seed=seed), rows[name])
        return Job.of(_made(model, seed), dataset, radius, recipe, **preprocessing)

    first_jobs = {name: _naming(name, job, name, seed) for name in rows}
    bench = _Bench(folder, {"effort": effort, "attack": attacks, "seed": seed}, dataset)
    done: dict[str, list[Run]] = {name: [] for name in rows}
    for name in rows:
        for number in range(runs):
            log.info("%s, run %d of %d", name, number + 1, runs)
            this = job(name, seed + number) if number else first_jobs[name]
            done[name].append(_naming(name, bench.run, name, this))
    return Comparison(
        samples=len(dataset.test),
        eps=radius,
        runs=runs,
        attacks=tuple(attack_names),
        effort=effort,
        rows={name: _row(done[name], first_jobs[name].recipe) for name in rows},
        differences=tuple(
            Difference(
                name, baseline, *_estimates(intervals.difference, done[name], done[baseline])
            )
            for baseline, name in combinations(rows, 2)
        ),
    )


def _named(defences: Any) -> dict[str, Mapping[str, Any]]:
    """Each row's own settings."""

    def label(choice: Any) -> str:
        if isinstance(choice, Mapping):
            return " ".join(f"{k}={label(v)}".removeprefix("defence=") for k, v in choice.items())
        return name_of(choice) if callable(choice) else str(choice)

    if isinstance(defences, str) or callable(defences):
        defences = [defences]
    if not isinstance(defences, Mapping):
        names = [label(choice) for choice in defences]
        for name in (name for name in names if names.count(name) > 1):
            raise InputError(f"two defences are called {name}; in Python a dictionary names them")
        defences = dict(zip(names, defences, strict=True))
    if not defences:
        raise InputError("give at least one defence")
    return {str(k): v if isinstance(v, Mapping) else {"defence": v} for k, v in defences.items()}


def _shared(recipe: Recipe, dataset: Dataset, eps: float, is_new: bool) -> Recipe:
    """`train` suits the layers and the augmentation to the defence. Here they must stay put.

    Its threshold is a defence of its own, and its SiLU would handicap interval bounds.
    """
    usual = completed(replace(recipe, defence="adv"), dataset, eps, None)
    fixed: dict[str, Any] = {"augment": usual.augment}
    if is_new:
        fixed |= {"arch": usual.arch, "widths": usual.widths, "threshold": bool(recipe.threshold)}
    return replace(recipe, **fixed)


def _with(shared: Recipe, own: Mapping[str, Any]) -> Recipe:
    if "seed" in own:
        raise InputError("all defences share their seeds, so that their runs pair up")
    settings = shared.given()
    if "arch" in own:
        settings["widths"] = None
    if own.keys() & {"epochs", "minutes"}:
        settings |= {"epochs": None, "minutes": None}
    return Recipe.of({**settings, **own})


def _made(model: Any, seed: int) -> Any:
    if isinstance(model, torch.nn.Module) or not callable(model):
        return model
    with untouched(None, seed, torch.device("cpu")):
        return model()


def _naming(name: str, work: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return work(*arguments)
    except (InputError, CheckError) as error:
        raise type(error)(f"under the defence {name}: {error}") from error


@dataclass
class _Bench:
    """Trains and evaluates, or reads back. Files are named after all that decides their content."""

    folder: Path | None
    judging: dict[str, Any]
    dataset: Dataset

    def __post_init__(self) -> None:
        test = self.dataset.test
        self._judged_as = digest_of(fingerprint(self.judging), (test.x, test.y))

    def run(self, name: str, job: Job) -> Run:
        file = record_file = record = None
        if self.folder:
            stem = re.sub(r"[^\w.=]+", "-", name, flags=re.ASCII).strip("-.")[:40] or "defence"
            digest = digest_of((__version__, job.digest), ())
            file = self.folder / f"{stem}.{job.recipe.seed}.{digest}.onnx"
            record_file = file.with_suffix(".npz")
            record = load_state(record_file, torch.from_numpy) if file.exists() else None
        if file and record:
            network = read_network(file, job.dataset)
        else:
            import_module("torch._dynamo")  # as the first optimiser would, on its run's clock
            trained = job.run()
            network, record = trained.network, {"evaluations": {}}
            record |= {key: getattr(trained, key) for key in ("epochs", "seconds", "state_dict")}
            if file and record_file:
                save_state(record_file, record)
                save(network, file)
        if self._judged_as not in record["evaluations"]:
            found = evaluate(network, job.dataset, job.eps, **self.judging)
            kinds = _KINDS if found.certified_accuracy is not None else _KINDS[:2]
            outcomes = {kind: found.outcomes[kind] for kind in kinds}
            record["evaluations"][self._judged_as] = {"outcomes": outcomes, "signs": found.signs}
            if record_file:
                save_state(record_file, record)
        evaluation = record["evaluations"][self._judged_as]
        outcomes = {kind: np.asarray(each) for kind, each in evaluation["outcomes"].items()}
        shares = {kind: float(each.mean()) for kind, each in outcomes.items()}
        return Run(
            seed=job.recipe.seed,
            clean_accuracy=shares["clean"],
            robust_accuracy=shares["robust"],
            certified_accuracy=shares.get("certified"),
            epochs=record["epochs"],
            seconds=record["seconds"],
            signs=tuple(evaluation["signs"]),
            file=file,
            outcomes=outcomes,
            network=network,
            state_dict=record["state_dict"],
        )


def _row(runs: Sequence[Run], recipe: Recipe) -> Row:
    clean, robust, certified = _estimates(intervals.accuracy, runs)
    seconds = median(run.seconds for run in runs)
    return Row(clean, robust, certified, seconds, recipe.described(), tuple(runs))


def _estimates(estimate: Callable[..., Estimate], *groups: Sequence[Run]) -> list[Any]:
    """For each kind of accuracy; None where a model has no certificate."""
    return [
        estimate(*(np.stack([run.outcomes[kind] for run in runs]) for runs in groups))
        if all(kind in run.outcomes for runs in groups for run in runs)
        else None
        for kind in _KINDS
    ]
