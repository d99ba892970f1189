"""The training loop: phases of steps, a weight average, validation, and a state to resume from."""

import math
import time
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Generator, Tensor

from mantlet import workers
from mantlet.attacks import Threat
from mantlet.attacks.loop import untouched
from mantlet.checkpoints import load_state, save_state
from mantlet.data import Split
from mantlet.errors import CheckError
from mantlet.evaluation.subject import best_device
from mantlet.network import Network
from mantlet.progress import Progress
from mantlet.results import NOT_IN_JSON
from mantlet.training.batches import Batches
from mantlet.training.defences import Batch
from mantlet.training.phases import Learners, Phase
from mantlet.training.recipe import Recipe
from mantlet.training.schedule import Schedule, batch_size, planned_samples
from mantlet.training.stem import Stem

SECONDS_BETWEEN_SAVES = 20.0

_AVERAGED_SHARE = 0.03  # of the steps so far
_STEPS_BETWEEN_COPIES = 200  # unlike processors round differently, so weights would drift apart
_FEWEST_VALIDATED = 500
_VALIDATION_BATCH = 128


@dataclass(frozen=True)
class Checkpoint:
    epochs: float
    clean_accuracy: float
    robust_accuracy: float | None
    """Under PGD alone, or certified under `ibp`: good for choosing, not for reporting."""
    samples: int
    network: Network = field(repr=False, metadata=NOT_IN_JSON)


class Trainer:
    """`origin` is as for `Learners`. With a `state_file`, a killed run goes on where it was.

    Workers share each batch. Whatever steers the run is their mean, or the first worker's.
    """

    def __init__(
        self,
        network: Network,
        classes: int,
        splits: tuple[Split, Split],
        threat: Threat,
        recipe: Recipe,
        origin: str,
        state_file: Path | None = None,
    ) -> None:
        self._threat, self._recipe, self._origin = threat, recipe, origin
        self._team = team = workers.current()
        self._state_file = file = state_file if team.is_first else None
        # A job that may lose a worker has a checkpoint from its first step on.
        self._saved_at = -math.inf if team.is_launched else time.monotonic()
        saved = team.first(lambda: file and load_state(file, torch.from_numpy)) or {}
        self.stem = stem = Stem(network, best_device())
        with untouched(None, recipe.seed, stem.device):
            self.learners = Learners(stem.body, classes, recipe, origin, stem.device)
        team.combine(self.learners.numbers())  # a script may have drawn a module in each worker
        fitting, validation = splits
        self._planned = planned_samples(recipe, network, len(fitting))
        # Validation stays a small part of the work, however short the run.
        self._validation = validation[: max(self._planned // 400, _FEWEST_VALIDATED)]
        reach = threat.eps * (recipe.overshoot or 1) * (recipe.method.is_robust or recipe.cafe)
        sharing = 1 if saved else team.size  # a checkpoint that gives no size is one process's
        size = saved.get("batch_size") or batch_size(recipe, self._planned, len(fitting), sharing)
        self._batches = Batches(
            fitting, size, stem, replace(threat, eps=reach), recipe.augment or (), recipe.seed
        )
        self._phases = self.learners.phases(self._batches.each_epoch)
        self._steps = self._model_steps = 0
        self._validated: list[dict[str, Any]] = []
        # A new network has no features to lose. A given one copes at a third of a guess's loss.
        self._bearable = math.inf if origin == "fresh" else math.log(classes) / 3
        self._start = self._resume(saved) if saved else (0, None)

    def run(self) -> tuple[Checkpoint, ...]:
        """The averaged weights at a few points. A given model comes first."""
        first, schedule = self._start
        if self._origin in ("given", "robust") and not self._validated:
            self._validate()
        for place in range(first, len(self._phases)):
            self._run_phase(place, schedule or self._schedule(self._phases[place]))
            schedule = None
        return tuple(self._checkpoint(**entry) for entry in self._validated)

    def _schedule(self, phase: Phase) -> Schedule:
        recipe = self._recipe
        warm_up = (recipe.eps_warm_up or 0) * phase.warms_up
        if not recipe.minutes:
            return Schedule(self._planned * phase.epochs / self._batches.size, False, warm_up)
        share = phase.epochs * phase.cost / sum(each.epochs * each.cost for each in self._phases)
        return Schedule(60 * recipe.minutes * share, True, warm_up)

    def _run_phase(self, place: int, schedule: Schedule) -> None:
        phase, model, beta = self._phases[place], self.learners.model, self._recipe.beta or (0,)
        weights, averaged = (list(m.state_dict().values()) for m in (model, self.learners.average))
        progress = Progress(phase.title, 1)
        progress.advance(schedule.done)
        statistics, self._clock = self.learners.statistics(), time.monotonic()
        while (before := schedule.done) < 1:
            along = before if phase.warms_up else 1
            model.beta = float(np.interp(along, np.linspace(0, 1, len(beta)), beta))
            loss, seconds = self._step(phase, schedule, statistics)
            progress.advance(schedule.advance(loss < self._bearable, seconds), f"(loss {loss:.3f})")
            if phase.checkpoints:
                self._model_steps += 1
                torch._foreach_lerp_(averaged, weights, 1 / (1 + _AVERAGED_SHARE * schedule.steps))
            is_validated = any(before < point <= schedule.done for point in phase.checkpoints)
            if is_validated or not self._steps % _STEPS_BETWEEN_COPIES:
                self._team.combine(self.learners.numbers())
            if is_validated:
                self._require_finite(*averaged)
                seconds = self._validate()
                if schedule.is_timed and before < phase.checkpoints[0] and schedule.done < 1:
                    # The last validation must fit into the time too.
                    schedule.length -= min(seconds, (schedule.length - schedule.spent) / 4)
            if time.monotonic() - self._saved_at >= SECONDS_BETWEEN_SAVES:
                self._save(place, schedule)

    def _step(
        self, phase: Phase, schedule: Schedule, statistics: list[Tensor]
    ) -> tuple[float, float]:
        """Gives the last loss, and the seconds since the step before."""
        seconds = 0.0
        with self._batches.numbered(self._steps, schedule.eps) as batch:
            for optimiser, loss in zip(phase.optimisers, phase.losses(batch), strict=True):
                slopes, loss = optimiser.slopes(loss), loss.detach().clone()
                earlier, self._clock = self._clock, time.monotonic()
                lap = loss.new_tensor(self._clock - earlier, dtype=torch.float32)
                self._team.combine([lap, *statistics], [loss, *slopes], self._batches.share)
                self._require_finite(loss)
                optimiser.step(slopes, schedule.done)
                seconds += lap.item()
        self._steps += 1
        return loss.item(), seconds

    def _validate(self) -> float:
        """Gives the seconds that it took."""
        model, device, count = self.learners.average, self.stem.device, len(self._validation)
        generator, clean, robust = Generator(device).manual_seed(self._recipe.seed), 0, 0
        started, own = time.monotonic(), self._validation[self._team.rank :: self._team.size]
        for start in range(0, len(own), _VALIDATION_BATCH):
            part = own[start : start + _VALIDATION_BATCH]
            x, threat = self.stem(torch.from_numpy(part.x).to(device), self._threat)
            y = torch.from_numpy(part.y).to(device)
            correct = model.head.labels(model.outputs(x)) == y
            clean += int(correct.sum())
            if threat.eps:
                holds = self.learners.defence.withstands(model, Batch(x, y, threat, generator))
                robust += int((correct & holds).sum())
        clean, robust = map(sum, zip(*self._team.gather((clean, robust)), strict=True))
        self._validated.append(
            {
                "epochs": self._model_steps * self._batches.size / self._batches.samples,
                "clean_accuracy": clean / count,
                "robust_accuracy": robust / count if self._threat.eps else None,
                "weights": {name: tensor.clone() for name, tensor in model.state_dict().items()},
            }
        )
        return self._team.first(lambda: time.monotonic() - started)

    def _checkpoint(self, weights: dict[str, Tensor], **figures: Any) -> Checkpoint:
        model = self.learners.average
        model.load_state_dict(weights)
        network = model.head.decoding(self.stem.joined(model.to_network()))
        return Checkpoint(**figures, samples=len(self._validation), network=network)

    def _save(self, place: int, schedule: Schedule) -> None:
        if self._state_file:
            state = {
                "phase": place,
                "batch_size": self._batches.size,
                "schedule": asdict(schedule),
                "steps": [self._steps, self._model_steps],
                "validated": self._validated,
                "learners": self.learners.state_dict(),
                "optimisers": [each.state() for each in self._phases[place].optimisers],
            }
            save_state(self._state_file, state)
        self._saved_at = time.monotonic()

    def _resume(self, state: dict[str, Any]) -> tuple[int, Schedule]:
        (self._steps, self._model_steps), self._validated = state["steps"], state["validated"]
        self.learners.load_state_dict(state["learners"])
        optimisers = self._phases[state["phase"]].optimisers
        for optimiser, saved in zip(optimisers, state["optimisers"], strict=True):
            optimiser.restore(saved)
        return state["phase"], Schedule(**state["schedule"])

    def _require_finite(self, *tensors: Tensor) -> None:
        if not all(math.isfinite(tensor.detach().sum()) for tensor in tensors):
            if self._state_file:
                self._state_file.unlink(missing_ok=True)  # it could only lead here again
            raise CheckError(
                f"training diverged at step {self._steps}: the loss or the weights are no longer "
                "finite. Check --rate, the data's range and the model's --scale, --mean and --std"
            )
