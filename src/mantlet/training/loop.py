"""The training loop: AdamW on a defence's loss, a weight average, and validation on the way."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import Generator, Tensor, nn

from mantlet.attacks import Threat, pgd
from mantlet.data import Split
from mantlet.errors import CheckError
from mantlet.network import Network
from mantlet.progress import Progress
from mantlet.results import NOT_IN_JSON
from mantlet.training.defences import Batch, Defence
from mantlet.training.schedule import Schedule
from mantlet.training.stem import Stem
from mantlet.training.tempered import Tempered

# A tensor's peak learning rate is this share of its size at the start, so that the units in which
# a model takes its input do not matter.
FRESH_RATE, FINE_TUNING_RATE = 0.08, 0.03

_GAIN_RATE = 0.05
_DECAY_EPOCHS = 16  # at the peak fresh rate, weights forget over this long
_FASTEST_DECAY = 3e-3
_AVERAGED_SHARE = 0.03  # of the steps so far
_CHECKPOINTS = (0.7, 0.85, 1.0)
_VALIDATION_STEPS = 20
_FEWEST_VALIDATED = 500
_SMALLEST_SHIFTED = 16


@dataclass(frozen=True)
class Checkpoint:
    epochs: float
    clean_accuracy: float
    robust_accuracy: float | None
    """Under PGD alone: good for choosing, and above what `evaluate` will find."""
    samples: int
    network: Network = field(repr=False, metadata=NOT_IN_JSON)


@dataclass
class Trainer:
    network: Network
    fitting: Split
    validation: Split
    threat: Threat
    defence: Defence
    schedule: Schedule
    is_fresh: bool
    seed: int

    def __post_init__(self) -> None:
        self._stem = Stem(self.network)
        self._generator = Generator().manual_seed(self.seed)
        # Validation stays a small part of the work, however short the run.
        count = max(self.schedule.planned_samples // 200, _FEWEST_VALIDATED)
        self.validation = self.validation[:count]

    def checkpoints(self) -> Iterator[Checkpoint]:
        """Trains, and yields the averaged weights at a few points. A given model comes first."""
        model, average = (Tempered(self._stem.body, learns) for learns in (True, False))
        model.log_gain.requires_grad_(not self.is_fresh)
        weights: list[Tensor] = list(model.parameters())
        averaged: list[Tensor] = list(average.parameters())
        optimiser, schedule = self._optimiser(model), self.schedule
        progress, pending = Progress("Training", 1), list(_CHECKPOINTS)
        # A new network has no features to lose. A given one copes at a third of a guess's loss.
        bearable = math.inf if self.is_fresh else math.log(self.network.classes) / 3
        if not self.is_fresh:
            yield self._validate(average)
        for batch in self._batches():
            for group in optimiser.param_groups:
                group["lr"] = group["peak"] * schedule.rate
            loss = self.defence.loss(model, batch)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            with torch.no_grad():
                share = 1 / (1 + _AVERAGED_SHARE * schedule.steps)
                torch._foreach_lerp_(averaged, weights, share)
            self._require_finite(loss)
            progress.advance(schedule.advance(loss.item() < bearable), f"(loss {loss.item():.3f})")
            if schedule.done >= pending[0]:
                self._require_finite(*averaged)
                yield self._validate(average)
                if not (pending := [point for point in pending if point > schedule.done]):
                    return

    def _optimiser(self, model: Tempered) -> torch.optim.Optimizer:
        rate = FRESH_RATE if self.is_fresh else FINE_TUNING_RATE
        decay = min(self.schedule.batch_size / len(self.fitting) / _DECAY_EPOCHS, _FASTEST_DECAY)
        groups = [{"params": model.log_gain, "peak": _GAIN_RATE, "weight_decay": 0.0}]
        for tensor in model.body.parameters():
            is_matrix = tensor.ndim > 1
            size = max(tensor.detach().square().mean().sqrt().item(), 1e-8 if is_matrix else 0.05)
            shrink = is_matrix * decay / (FRESH_RATE * size)
            groups.append({"params": tensor, "peak": rate * size, "weight_decay": shrink})
        return torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=True)

    def _batches(self) -> Iterator[Batch]:
        x, y = torch.from_numpy(self.fitting.x), torch.from_numpy(self.fitting.y)
        domain, size = self.threat.domain, self.schedule.batch_size
        shifts = domain and domain.is_image and min(x.shape[2:]) >= _SMALLEST_SHIFTED
        while True:
            order = torch.randperm(len(y), generator=self._generator)
            for rows in order[: len(y) // size * size].split(size):
                samples = x.index_select(0, rows)
                if shifts:
                    samples = shifted(samples, self._generator)
                eps = self.threat.eps * self.schedule.eps * self.defence.is_robust
                samples, threat = self._stem(samples, replace(self.threat, eps=eps))
                yield Batch(samples, y[rows], threat, self._generator)

    def _validate(self, model: Tempered) -> Checkpoint:
        clean = robust = 0
        count, size = len(self.validation), max(self.schedule.batch_size, 128)
        for start in range(0, count, size):
            part = self.validation[start : start + size]
            x, threat = self._stem(torch.from_numpy(part.x), self.threat)
            y = torch.from_numpy(part.y)
            correct = model(x).argmax(1) == y
            clean += int(correct.sum())
            if threat.eps:
                attacked = pgd(model, x, y, threat, steps=_VALIDATION_STEPS, seed=self.seed)
                robust += int((correct & (model(attacked).argmax(1) == y)).sum())
        return Checkpoint(
            epochs=self.schedule.steps * self.schedule.batch_size / len(self.fitting),
            clean_accuracy=clean / count,
            robust_accuracy=robust / count if self.threat.eps else None,
            samples=count,
            network=model.scaled(self._stem.joined(model.body.to_network())),
        )

    def _require_finite(self, *tensors: Tensor) -> None:
        if not all(math.isfinite(tensor.detach().sum()) for tensor in tensors):
            raise CheckError(
                f"training diverged at step {self.schedule.steps}: the loss or the weights are no "
                "longer finite. Check the data's range and the model's --scale, --mean and --std"
            )


def shifted(images: Tensor, generator: Generator) -> Tensor:
    """Moves the first half of a batch, in place, by up to a pixel along each axis."""
    count, (height, width) = len(images) // 2, images.shape[2:]
    padded = nn.functional.pad(images[:count], (1, 1, 1, 1), mode="replicate")
    down, across = torch.randint(3, (2, count), generator=generator)
    windows = padded.unfold(2, height, 1).unfold(3, width, 1)
    images[:count] = windows[torch.arange(count), :, down, across]
    return images
