"""Batches as a network's body sees them. Each follows from its number alone, so runs resume."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch

from mantlet import workers
from mantlet.attacks import Threat
from mantlet.attacks.loop import untouched
from mantlet.data import Split
from mantlet.training.augmentation import AUGMENTATIONS
from mantlet.training.defences import Batch
from mantlet.training.stem import Stem


class Batches:
    """Of `size` samples, of which this worker gets its `share`."""

    def __init__(
        self, split: Split, size: int, stem: Stem, threat: Threat, augment: Sequence[str], seed: int
    ) -> None:
        self.size, self.samples, self.each_epoch = size, len(split), len(split) // size
        self._split, self._stem, self._threat, self._seed = split, stem, threat, seed
        self._changes = [AUGMENTATIONS[name] for name in augment]
        self._epoch, self._order = -1, np.arange(0)
        self._team = team = workers.current()
        # In a batch too small to go round, some samples count twice.
        dealt = np.arange(size if team.size == 1 else max(size, 2 * team.size)) % size
        self._places = dealt[team.rank :: team.size]
        self.share = len(self._places) / len(dealt)

    @contextmanager
    def numbered(self, number: int, ramp: float = 1.0) -> Iterator[Batch]:
        """Inside the block, PyTorch's global randomness follows from the number too."""
        epoch, place = divmod(number, self.each_epoch)
        if epoch != self._epoch:
            random = np.random.default_rng([self._seed, epoch])
            self._epoch, self._order = epoch, random.permutation(self.samples)
        rows, device = self._order[place * self.size + self._places], self._stem.device
        x, y = (torch.from_numpy(a[rows]).to(device) for a in (self._split.x, self._split.y))
        # PyTorch's generator on the CPU reads only the low 32 bits of a seed.
        seeds = np.random.SeedSequence([self._seed, number]).generate_state(self._team.size)
        with untouched(None, int(seeds[self._team.rank]), device) as generator:
            for change in self._changes:
                x = change(x, generator)
            x, threat = self._stem(x, replace(self._threat, eps=self._threat.eps * ramp))
            yield Batch(x, y, threat, generator, number, ramp)
