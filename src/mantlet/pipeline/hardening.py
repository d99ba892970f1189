"""`harden` and `demo`: every stage in order, into one folder that appears whole or not at all."""

from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from mantlet import masking
from mantlet.data import Bounds, demo_digits, load_data
from mantlet.detection import FALSE_ALARMS, check_false_alarms, guard
from mantlet.detection.graph import Detector, attach
from mantlet.evaluation import evaluate
from mantlet.masking.integer_model import loss_limit
from mantlet.masking.plan import Options
from mantlet.masking.sources import HOST_SOURCES
from mantlet.network import Guarded, Network, ops, save
from mantlet.network.inputs import Numbers
from mantlet.output import check_folder, new_folder
from mantlet.pipeline.origin import Origin, command_line, name_of
from mantlet.progress import log
from mantlet.report import Hardening, judge, render
from mantlet.results import to_json
from mantlet.side_channel import check_traces, leakage
from mantlet.training.assembly import DEFAULT_DEVICE
from mantlet.training.inputs import positive_eps
from mantlet.training.recipe import Recipe
from mantlet.training.run import Job

DEMO_EPS = 0.1
_DEMO_EPOCHS = 25
_SWEPT_SAMPLES = 100, 250


def harden(
    model: Any = None,
    *,
    data: Any,
    eps: float | str,
    out: str | Path,
    device: str | None = None,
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
) -> Hardening:
    """Trains, guards, compiles, evaluates and leak-tests a model, and writes it all to `out`.

    Without `model` it trains a new network that fits `device`, by default an STM32F407. A leak
    raises nothing: see `leakage.leaks` in the result.
    """
    command = command_line(harden, locals())
    origin = Origin(command, None if model is None else name_of(model), name_of(data), seed)
    recipe = Recipe(epochs=epochs, minutes=minutes, seed=seed)
    check_folder(out)
    options: dict[str, Any] = {"public_input": public_input, "weights": weights}
    Options.checked(None, device, **options)
    dataset = load_data(data, bounds=bounds, limit=limit)
    radius = positive_eps(eps, dataset.domain)
    device = device or (DEFAULT_DEVICE if model is None else None)
    training = Job.of(
        model, dataset, radius, recipe, device, options, scale=scale, mean=mean, std=std
    )
    return _Job(training, device, options, false_alarms, max_loss, traces).run(out, origin)


def demo(out: str | Path, *, seed: int = 0) -> Hardening:
    """`harden` on the bundled digits, at eps 0.1."""
    origin = Origin(command_line(demo, locals()), None, "the bundled MNIST digits", seed)
    recipe = Recipe(epochs=_DEMO_EPOCHS, seed=seed)
    training = Job.of(None, demo_digits(), DEMO_EPS, recipe, DEFAULT_DEVICE)
    return _Job(training, DEFAULT_DEVICE).run(out, origin)


@dataclass(frozen=True)
class _Job:
    training: Job
    device: str | None
    options: dict[str, Any] = field(default_factory=dict)
    """For both builds."""
    false_alarms: float = FALSE_ALARMS
    max_loss: float | None = None
    traces: int | None = None

    def run(self, out: str | Path, origin: Origin) -> Hardening:
        target = self._check()
        firmware = f"firmware/{target}"
        shipped = "model.onnx", "guarded.onnx", f"{firmware}/firmware.elf"
        code = (
            f"firmware/{to}/{name}"
            for to in ("host", target)
            for name in (*HOST_SOURCES, "model.h")
        )
        with new_folder(out, (*shipped, *code, "report.html", "report.json")) as folder:
            dataset, eps, seed = self.training.dataset, self.training.eps, self.training.recipe.seed
            log.info("[1/5] Training against attacks")
            training = self.training.run(Path(out).resolve())
            network = training.network
            save(network, folder / "model.onnx")

            log.info("[2/5] Fitting the detector")
            fitting: dict[str, Any] = {"device": self.device, "firmware": self.options}
            guarded = guard(
                network, dataset, eps, false_alarms=self.false_alarms, seed=seed, **fitting
            )
            save(guarded.model, folder / "guarded.onnx")

            log.info("[3/5] Compiling to masked firmware")
            integer = masking.quantise(guarded.guarded, dataset, max_loss=self.max_loss)
            build = partial(masking.build, **self.options)
            host = build(model=integer, out=folder / "firmware/host", target="host")
            built = build(model=integer, out=folder / firmware, target=target, device=self.device)

            log.info("[4/5] Attacking the compiled model")
            attack = partial(evaluate, data=dataset, eps=eps, seed=seed)
            evaluation = attack(guarded.guarded, compiled=integer)
            # A sweep costs four times as much a sample.
            swept = min(max(len(dataset.test) // 4, _SWEPT_SAMPLES[0]), _SWEPT_SAMPLES[1])
            labels_only = replace(integer, read_source=lambda: network)
            sweep = attack(network, compiled=labels_only, limit=swept, curve=True)

            log.info("[5/5] Testing the firmware for leaks")
            tested = leakage(folder / firmware, self.traces, seed=seed)

            result = Hardening(
                verdicts=judge(evaluation, guarded, built, tested),
                training=training,
                evaluation=evaluation,
                sweep=sweep,
                guard=guarded,
                firmware=built,
                host_firmware=host,
                leakage=tested,
                run=origin.finished(folder, shipped),
            )
            (folder / "report.json").write_text(to_json(result))
            (folder / "report.html").write_text(render(result, dataset), encoding="utf-8")
        self.training.forget(Path(out).resolve())
        return result

    def _check(self) -> str:
        """Whatever would stop a later stage, before the first has spent time. Gives the target."""
        network, dataset = self.training.untrained, self.training.dataset
        check_traces(self.traces)
        loss_limit(network, self.max_loss)
        check_false_alarms(self.false_alarms, len(dataset.train))
        dataset.test  # noqa: B018 (a damaged file shows only when it is decoded)
        target = masking.find_device(self.device).target if self.device else "cortex-m4"
        least = _with_least_detector(network)
        masking.footprint(least, target, self.device, dataset.domain, **self.options)
        return target


def _with_least_detector(network: Network) -> Guarded:
    """Every guard has at least the margin between the two best scores."""
    logits, gap = network.nodes[-1].name, np.array([-1.0, 1.0])
    return attach(network, [Detector("", (), lambda e: e.chain(logits, ops.Largest(2)), gap)])
