"""`assess`: a report on a model and traces as they are, and a gate against an earlier report."""

import hashlib
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mantlet import masking, workers
from mantlet.attacks.threat import Norm
from mantlet.data import Bounds, Dataset, load_data, parse_eps
from mantlet.errors import InputError
from mantlet.evaluation import evaluate
from mantlet.evaluation.effort import EffortName
from mantlet.network import as_module, check_preprocessing, match_classes
from mantlet.network.inputs import Numbers
from mantlet.output import new_folder
from mantlet.pipeline.baseline import Baseline
from mantlet.pipeline.given import swept_samples
from mantlet.pipeline.origin import TEST_SAMPLES, Origin, command_line, is_path, name_of, noting
from mantlet.progress import log
from mantlet.report import FILES, Report, judged, write
from mantlet.side_channel import check_traces, leakage, tvla
from mantlet.side_channel.traces.opening import open_traces

_VALUES_A_BLOCK = 1 << 23


@workers.alone()
def assess(
    model: Any = None,
    *,
    out: str | Path,
    data: Any = None,
    eps: float | str | None = None,
    capture: Any = None,
    groups: Any = None,
    control: Any = None,
    control_groups: Any = None,
    baseline: str | Path | None = None,
    tolerance: float = 0.005,
    require_robust: float | None = None,
    norm: Norm = "linf",
    effort: EffortName = "default",
    traces: int | None = None,
    bounds: Bounds = None,
    limit: int | None = None,
    scale: float = 1.0,
    mean: Numbers = 0.0,
    std: Numbers = 1.0,
    seed: int = 0,
) -> Report:
    """Attacks a model and tests measured traces, and writes the report to the folder `out`.

    Either part may be left out, and nothing is changed or fitted. See `passed` in the result.

    Args:
        model: Whatever `evaluate` takes. A Cortex-M folder also gets the simulated leak test.
        capture: Traces as for `tvla`, with their `groups`; or a pair, the fixed and the random.
        control: The same capture with the masking off, which must show a leak.
        baseline: An earlier `report.json`. An accuracy that is lower by more than `tolerance`, a
            fraction, fails the report.
    """
    origin = Origin(command_line(assess, locals()), name_of(model), name_of(data), seed)
    _check(model, data, eps, capture, control, groups, control_groups)
    for option, share in ("--tolerance", tolerance), ("--require-robust", require_robust or 0):
        if not 0 <= share <= 1:
            raise InputError(f"{option} is a fraction from 0 to 1, not {share}")
    if require_robust is not None and model is None:
        raise InputError("--require-robust needs a model")
    check_traces(traces)
    compiled = masking.open_compiled(model) if is_path(model) and Path(model).is_dir() else None
    simulated = compiled if compiled and compiled.firmware.target != "host" else None
    if traces and not simulated:
        raise InputError("--traces counts simulated traces of a Cortex-M folder; see --capture")
    earlier = None if baseline is None else Baseline.read(Path(baseline), Path(out), tolerance)
    origin.add_file(baseline)
    found: dict[str, Any] = {}
    dataset = None
    with new_folder(out, FILES) as folder, noting() as notices:
        if model is not None:
            preprocessing: dict[str, Any] = {"scale": scale, "mean": mean, "std": std}
            reading = {"bounds": bounds, "limit": limit, "fitting": False, **preprocessing}
            dataset = load_data(data, **reading)
            radius = parse_eps(eps, dataset.domain, norm)  # type: ignore[arg-type]
            origin.add_samples(dataset, TEST_SAMPLES)
            if earlier:
                earlier.require_alike(
                    origin, len(dataset.test), eps=radius, norm=norm, effort=effort
                )
            dataset = _matched(
                compiled.model.network if compiled else model, dataset, preprocessing
            )
        for key, source, split in (
            ("tvla", capture, groups),
            ("tvla_control", control, groups if control_groups is None else control_groups),
        ):
            if source is not None:
                found[key] = _tested(source, split, origin)
        if dataset:
            log.info("Attacking the model")
            settings = {"norm": norm, "effort": effort, "seed": seed, **preprocessing}
            few = swept_samples(dataset)
            is_whole = few >= len(dataset.test)
            found["evaluation"] = whole = evaluate(
                model, dataset, radius, curve=is_whole, **settings
            )
            found["sweep"] = (
                whole
                if is_whole
                else evaluate(model, dataset.limited(few), radius, curve=True, **settings)
            )
        for name in ("reference.npz", "firmware.elf") if compiled else ():
            origin.add_file(Path(model, name))
        origin.add_file(model)
        if simulated:
            found |= {"firmware": simulated.firmware, "layers": masking.layer_costs(simulated)}
            found["leakage"] = leakage(model, traces, seed=seed)
        report = Report(job="assess", notices=tuple(notices), run=origin.finished({}), **found)
        if earlier:
            report = replace(report, changes=earlier.changes_to(report))
        report = judged(report, require_robust)
        write(report, dataset, folder)
    return report


def _check(model: Any, data: Any, eps: Any, capture: Any, *with_capture: Any) -> None:
    if model is None and capture is None:
        raise InputError("give a model, a --capture of traces, or both")
    if len({model is None, data is None, eps is None}) > 1:
        raise InputError("a model, --data and --eps go together")
    if capture is None and any(option is not None for option in with_capture):
        raise InputError("--groups and --control go with --capture")


def _matched(model: Any, dataset: Dataset, preprocessing: dict[str, Any]) -> Dataset:
    module = as_module(model, dataset, allow_random=True, **preprocessing)
    dataset = match_classes(module, dataset)
    check_preprocessing(module, dataset, strict=True, **preprocessing)
    return dataset


def _tested(source: Any, groups: Any, origin: Origin) -> Any:
    is_listed = isinstance(source, Sequence) and not is_path(source)
    sources = list(source) if is_listed else [source]
    if not 1 <= len(sources) <= 2:
        raise InputError("a capture is one file of traces, or two: the fixed group and the random")
    result = tvla(*sources, groups=groups)
    origin.add_file(groups)
    for one in sources:
        if is_path(one) and Path(one).is_file() and Path(one).suffix.lower() != ".cwp":
            origin.add_file(one)
        else:  # a project's traces lie in other files
            title = f"The traces in {name_of(one)}"
            if title in origin.inputs:
                title += f" ({len(origin.inputs)})"
            origin.inputs[title] = _digest(one)
    return result


def _digest(source: Any) -> str:
    found = hashlib.sha256()
    with ExitStack() as files:
        recording = open_traces(source, files)
        for _, block in recording.blocks(0, recording.shape[0], _VALUES_A_BLOCK):
            found.update(np.ascontiguousarray(block).data)
    return found.hexdigest()
