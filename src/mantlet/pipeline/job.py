"""The stages of `harden` in order, into one folder that appears whole or not at all."""

import tempfile
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from mantlet import masking
from mantlet.data import Dataset
from mantlet.detection import FALSE_ALARMS, Guard, guard
from mantlet.errors import CheckError, InputError
from mantlet.evaluation import Evaluation, evaluate
from mantlet.masking import Compiled, Firmware, IntegerModel
from mantlet.masking.integer_model import classifier_of
from mantlet.masking.sources import HOST_SOURCES
from mantlet.network import Guarded, Network, save
from mantlet.output import file_hash, new_folder
from mantlet.pipeline.given import Given, swept_samples
from mantlet.pipeline.origin import TEST_SAMPLES, TRAINING_SAMPLES, Origin, noting
from mantlet.pipeline.stages import Stages
from mantlet.progress import log
from mantlet.report import FILES, Before, Report, judged, write
from mantlet.report.changes import cost_of_hardening
from mantlet.side_channel import leakage
from mantlet.training import Training
from mantlet.training.run import Job

STAGES = {
    "train": "Training against attacks",
    "guard": "Fitting the detector",
    "compile": "Compiling to masked firmware",
    "evaluate": "Attacking the result",
    "leakage": "Testing the firmware for leaks",
}


@dataclass(frozen=True)
class Hardening:
    origin: Origin
    dataset: Dataset
    eps: float
    start: Job | Network | Guarded
    """A `Job` unless training is skipped."""
    given: Given | None = None
    stages: tuple[str, ...] = tuple(STAGES)
    device: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    """For both builds."""
    false_alarms: float = FALSE_ALARMS
    max_loss: float | None = None
    traces: int | None = None

    @property
    def target(self) -> str:
        return masking.find_device(self.device).target if self.device else "cortex-m4"

    def run(self, out: str | Path, reuse: bool) -> Report:
        kept, firmware = Stages(out, reuse), f"firmware/{self.target}"
        shipped = "model.onnx", "guarded.onnx", f"{firmware}/firmware.elf"
        sources = (*HOST_SOURCES, "model.h")
        code = (f"firmware/{to}/{name}" for to in ("host", self.target) for name in sources)
        with new_folder(out, (*shipped, *code, *FILES)) as folder, noting() as notices:
            found = self._results(kept, folder)
            hashes = {
                name: file_hash(folder / name) for name in shipped if (folder / name).exists()
            }
            run = self.origin.finished(hashes, kept.reused)
            report = Report(job="harden", notices=tuple(notices), run=run, **found)
            report = judged(replace(report, changes=cost_of_hardening(report)))
            write(report, self.dataset, folder)
            kept.copy_to(folder)
        kept.forget()
        if isinstance(self.start, Job):
            self.start.forget(kept.beside)
        return report

    def _results(self, kept: Stages, folder: Path) -> dict[str, Any]:
        found: dict[str, Any] = {}
        model, compiled = self.start, None
        if isinstance(model, Job):
            self._begins("train")
            found["training"] = training = _trained(model, kept)
            model = training.network
        network = classifier_of(model)
        save(network, folder / "model.onnx")
        if self._begins("guard"):
            found["guard"] = fitted = self._guard(network, kept)
            model = fitted.guarded
        if isinstance(model, Guarded):
            save(model.to_onnx(), folder / "guarded.onnx")
        if self._begins("compile"):
            host, compiled = self._compiled(model, kept, folder / "firmware")
            found |= {"host_firmware": host.firmware, "firmware": compiled.firmware}
            found["layers"] = masking.layer_costs(compiled)
        if self._begins("evaluate"):
            integer = compiled.model if compiled else None
            attack = partial(self._attacked, model, integer)
            rounding = integer and (self.origin.inputs[TRAINING_SAMPLES], self.max_loss)
            inputs: Any = model, rounding, self._testing
            found["evaluation"], found["sweep"] = kept.result("evaluate", inputs, attack)
        if compiled and self._begins("leakage"):
            inputs = file_hash(compiled.folder / "firmware.elf"), self.traces, self.origin.seed
            test = partial(leakage, compiled.folder, self.traces, seed=self.origin.seed)
            found["leakage"] = kept.result("leakage", inputs, test)
        return found | {"before": self._before(network, kept)}

    def _begins(self, stage: str) -> bool:
        if stage in self.stages:
            log.info("[%d/%d] %s", self.stages.index(stage) + 1, len(self.stages), STAGES[stage])
        return stage in self.stages

    @property
    def _testing(self) -> Any:
        return self.origin.inputs[TEST_SAMPLES], self.eps, self.origin.seed

    @property
    def _fitting(self) -> Any:
        return self.origin.inputs[TRAINING_SAMPLES], self.device, self.options

    def _guard(self, network: Network, kept: Stages) -> Guard:
        def fit() -> Guard:
            fitting: dict[str, Any] = {"device": self.device, "firmware": self.options}
            fitting |= {"false_alarms": self.false_alarms, "seed": self.origin.seed}
            fitted = guard(network, self.dataset, self.eps, **fitting)
            return replace(fitted, model=None)  # type: ignore[arg-type]

        inputs = network, self._fitting, self._testing, self.false_alarms
        fitted = kept.result("guard", inputs, fit)
        return replace(fitted, model=fitted.guarded.to_onnx())

    def _compiled(self, model: Network | Guarded, kept: Stages, folder: Path) -> list[Compiled]:
        """The very files are kept: each build shares the weights anew, and one was leak-tested."""

        def build() -> dict[str, NDArray]:
            integer = masking.quantise(model, self.dataset, max_loss=self.max_loss)
            for target, device in ("host", None), (self.target, self.device):
                masking.build(
                    integer, folder / target, target=target, device=device, **self.options
                )
            files = (file for file in folder.rglob("*") if file.is_file())
            return {file.relative_to(folder).as_posix(): np.fromfile(file, "u1") for file in files}

        files = kept.result("compile", (model, self._fitting, self.max_loss), build)
        for name, content in files.items():
            if not (file := folder / name).resolve().is_relative_to(folder.resolve()):
                raise InputError(f"the stored firmware is damaged ({name}): give --rerun")
            file.parent.mkdir(parents=True, exist_ok=True)
            content.tofile(file)
        return [masking.open_compiled(folder / target) for target in ("host", self.target)]

    def _attacked(
        self, model: Network | Guarded, integer: IntegerModel | None
    ) -> tuple[Evaluation, Evaluation]:
        attack = partial(evaluate, data=self.dataset, eps=self.eps, seed=self.origin.seed)
        network, few = classifier_of(model), swept_samples(self.dataset)
        labels_only = integer and replace(integer, read_source=lambda: network)
        evaluation = attack(model, compiled=integer)
        return evaluation, attack(network, compiled=labels_only, limit=few, curve=True)

    def _before(self, trained: Network, kept: Stages) -> Before:
        given, evaluation, firmware = self.given, None, None
        if given and "evaluate" in self.stages:
            log.info("Attacking the given model, for comparison")
            attack = partial(given.evaluated, self.eps, self.origin.seed)
            evaluation = kept.result("before", (given.network, self._testing), attack)
        if "compile" in self.stages:
            network = given.network if given else trained
            inputs = network, self.origin.inputs[TRAINING_SAMPLES], self.target
            firmware = kept.result("unmasked", inputs, partial(self._unmasked, network))
        return Before(evaluation, firmware)

    def _unmasked(self, network: Network) -> Firmware | None:
        """At its cheapest, whatever accuracy that costs, so that no comparison flatters."""
        try:
            integer = masking.quantise(network, self.dataset, max_loss=100)
            with tempfile.TemporaryDirectory() as folder:
                return masking.build(integer, folder, target=self.target, unmasked=True)
        except (InputError, CheckError) as error:
            log.warning("The given model's memory and time are unknown: %s", error)
            return None


def _trained(job: Job, kept: Stages) -> Training:
    def train() -> Training:
        result = job.run(kept.beside)
        arrays: Any = {name: t.numpy(force=True) for name, t in (result.state_dict or {}).items()}
        return replace(result, state_dict=arrays)

    result = kept.result("train", (job.digest, job.untrained, job.given), train)
    weights = {name: torch.tensor(array) for name, array in (result.state_dict or {}).items()}
    return replace(result, state_dict=weights or None)
