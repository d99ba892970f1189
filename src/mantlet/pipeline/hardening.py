"""`harden` and `demo`: their arguments, and whatever would stop a stage, before any has run."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from mantlet import masking, workers
from mantlet.data import Bounds, demo_digits, load_data
from mantlet.detection import FALSE_ALARMS, check_false_alarms
from mantlet.detection.graph import Detector, attach
from mantlet.errors import InputError
from mantlet.masking.integer_model import classifier_of, loss_limit
from mantlet.masking.plan import Options
from mantlet.network import Guarded, Network, ops, read_guarded
from mantlet.network.inputs import Numbers
from mantlet.output import check_folder
from mantlet.pipeline.given import Given
from mantlet.pipeline.job import STAGES, Hardening
from mantlet.pipeline.origin import TEST_SAMPLES, TRAINING_SAMPLES, Origin, command_line, name_of
from mantlet.report import Report
from mantlet.side_channel import check_traces
from mantlet.training.assembly import DEFAULT_DEVICE
from mantlet.training.inputs import chosen, positive_eps
from mantlet.training.recipe import Recipe
from mantlet.training.run import Job

DEMO_EPS = 0.1
_DEMO_EPOCHS = 25


@workers.alone()
def harden(
    model: Any = None,
    *,
    data: Any,
    eps: float | str,
    out: str | Path,
    device: str | None = None,
    from_scratch: bool = False,
    skip: str | Iterable[str] = (),
    rerun: bool = False,
    public_input: bool = False,
    weights: str = "ram",
    epochs: float | None = None,
    minutes: float | None = None,
    false_alarms: float = FALSE_ALARMS,
    max_loss: float | None = None,
    traces: int | None = None,
    bounds: Bounds = None,
    limit: int | None = None,
    scale: float = 1.0,
    mean: Numbers = 0.0,
    std: Numbers = 1.0,
    seed: int = 0,
) -> Report:
    """Trains, guards, compiles, evaluates and leak-tests a model, and writes it all to `out`.

    Without `model` it trains a new network that fits `device`, by default an STM32F407. A stage
    that ran into `out` before, with the same inputs, is reused. A leak raises nothing: see
    `passed` and `leakage.leaks` in the result.

    Args:
        from_scratch: Train a new network that fits, and only compare it with `model`.
        skip: Any of "train", "guard", "compile", "evaluate" and "leakage".
        rerun: Reuse no finished stage.
    """
    skip = tuple(",".join([skip] if isinstance(skip, str) else skip).replace(",", " ").split())
    origin = Origin(command_line(harden, locals()), name_of(model), name_of(data), seed)
    stages = _stages(skip, model is not None)
    if "train" not in stages and (from_scratch or epochs or minutes):
        raise InputError(
            "--from-scratch, --epochs and --minutes are for training, which is skipped"
        )
    recipe = Recipe(epochs=epochs, minutes=minutes, seed=seed)
    check_folder(out)
    options: dict[str, Any] = {"public_input": public_input, "weights": weights}
    Options.checked(None, device, **options)
    preprocessing: dict[str, Any] = {"scale": scale, "mean": mean, "std": std}
    dataset = load_data(data, bounds=bounds, limit=limit, **preprocessing)
    radius = positive_eps(eps, dataset.domain)
    origin.add_file(model)
    for title in TEST_SAMPLES, TRAINING_SAMPLES:
        origin.add_samples(dataset, title)
    given = None if model is None else Given.of(model, dataset, preprocessing)
    is_new = given is None or from_scratch
    device = device or (DEFAULT_DEVICE if is_new else None)
    dataset = given.dataset if given else dataset
    start: Job | Network | Guarded
    if given and "train" not in stages:
        guarded = "guard" not in stages and read_guarded(model, dataset, **preprocessing)
        start = guarded or given.network
    elif given and is_new:
        start = Job.of(None, dataset, radius, recipe, device, options)
    else:
        start = Job.of(model, dataset, radius, recipe, device, options, **preprocessing)
        given = None if start.is_untrained else given
    settings = device, options, false_alarms, max_loss, traces
    job = Hardening(origin, dataset, radius, start, given, stages, *settings)
    _check(job, may_shrink=not is_new)
    return job.run(out, reuse=not rerun)


@workers.alone()
def demo(out: str | Path, *, seed: int = 0) -> Report:
    """`harden` on the bundled digits, at eps 0.1."""
    origin = Origin(command_line(demo, locals()), None, "the bundled MNIST digits", seed)
    digits = demo_digits()
    for title in TEST_SAMPLES, TRAINING_SAMPLES:
        origin.add_samples(digits, title)
    start = Job.of(None, digits, DEMO_EPS, Recipe(epochs=_DEMO_EPOCHS, seed=seed), DEFAULT_DEVICE)
    return Hardening(origin, digits, DEMO_EPS, start, device=DEFAULT_DEVICE).run(out, reuse=True)


def _stages(skip: tuple[str, ...], has_model: bool) -> tuple[str, ...]:
    for name in skip:
        chosen("--skip", name, STAGES)
    if "train" in skip and not has_model:
        raise InputError("--skip train needs a model to start from")
    skip += ("leakage",) * ("compile" in skip)
    if not (stages := tuple(name for name in STAGES if name not in skip)):
        raise InputError("--skip leaves nothing to do")
    return stages


def _check(job: Hardening, may_shrink: bool) -> None:
    model = job.start.untrained if isinstance(job.start, Job) else job.start
    check_traces(job.traces)
    loss_limit(classifier_of(model), job.max_loss)
    if "guard" in job.stages:
        check_false_alarms(job.false_alarms, len(job.dataset.train))
        model = _with_least_detector(classifier_of(model))
    if "compile" not in job.stages and not job.device:
        return
    try:
        masking.footprint(model, job.target, job.device, job.dataset.domain, **job.options)
    except InputError as error:
        remedy = " --from-scratch trains a new network that fits, and compares it with this one."
        raise InputError(f"{str(error).rstrip('.')}.{remedy * may_shrink}") from error


def _with_least_detector(network: Network) -> Guarded:
    """Every guard has at least the margin between the two best scores."""
    logits, gap = network.nodes[-1].name, np.array([-1.0, 1.0])
    return attach(network, [Detector("", (), lambda e: e.chain(logits, ops.Largest(2)), gap)])
