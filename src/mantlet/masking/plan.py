"""What a build decides before any code is written: what is shared, and where everything lies."""

import re
from bisect import bisect_right
from dataclasses import dataclass
from functools import cached_property

from mantlet.errors import InputError
from mantlet.masking.devices import CORTEX_TARGETS, UNLIMITED, Device, find_device
from mantlet.masking.gadgets import Gadget, Linear
from mantlet.masking.layout import HOST_TILE, THUMB_TILE, WeightLayout, place_tensors
from mantlet.masking.program import Convolution, Elementwise, Gather, Pool, Program
from mantlet.masking.thumb.routines import REFRESH_TILES

TARGETS = ("host", *CORTEX_TARGETS)
STACK_RESERVE = 1024
"""Bytes kept free on a device: for mantlet's frames, and its caller's."""
_STATE_BYTES = 704
"""At most: the generator's pool and state, and a few pointers."""
# The figures are from docs/compile.md, which says how to measure them again.
_MEASURED = "|t| = {} at 1,000 simulated traces of a reference network; `leakage` tests this one."
_PUBLIC_INPUT = "--public-input leaves the input in the clear. It leaks: " + _MEASURED.format(72)
_FLASH_WEIGHTS = "--weights flash never refreshes the weights. They leak: " + _MEASURED.format(54)


@dataclass(frozen=True)
class Options:
    target: str = "host"
    device: Device | None = None
    masked: bool = True
    public_input: bool = False
    weights: str = "ram"
    name: str = "model"

    @classmethod
    def checked(
        cls,
        target: str | None = None,
        device: str | None = None,
        unmasked: bool = False,
        public_input: bool = False,
        weights: str = "ram",
        name: str = "model",
    ) -> "Options":
        part = None if device is None else find_device(device)
        target = target or (part.target if part else "host")
        if target not in TARGETS:
            raise InputError(f"unknown target {target!r}; choose from {', '.join(TARGETS)}")
        if part and not part.runs(target):
            raise InputError(f"{part.name} is a {part.target}, and cannot run a {target} build")
        if weights not in ("ram", "flash"):
            raise InputError(f"--weights is ram or flash, not {weights!r}")
        if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,39}", name):
            raise InputError(
                f"--name {name!r} is no C prefix: use a letter, then up to 39 letters, digits or _"
            )
        return cls(target, part, not unmasked, public_input, "flash" if unmasked else weights, name)

    @property
    def refreshes(self) -> bool:
        return self.weights == "ram"

    @property
    def cautions(self) -> tuple[str, ...]:
        if not self.masked:
            return ("Nothing is masked: this build is a baseline, and leaks inputs and weights.",)
        given_away = {_PUBLIC_INPUT: self.public_input, _FLASH_WEIGHTS: not self.refreshes}
        return tuple(caution for caution, applies in given_away.items() if applies)


@dataclass(frozen=True)
class Kernel:
    """A gadget, and which of its operands are shared."""

    gadget: Gadget
    secret: tuple[bool, ...]


@dataclass(frozen=True)
class Bank:
    first: int
    count: int
    """In tiles, as is `stored`, which rounds up to whole passes of the refresh loop."""

    @property
    def stored(self) -> int:
        return -(-self.count // REFRESH_TILES) * REFRESH_TILES


class Plan:
    def __init__(self, program: Program, options: Options) -> None:
        self.program, self.options = program, options
        self.on_host = options.target == "host"
        self.layout = WeightLayout(program, HOST_TILE if self.on_host else THUMB_TILE)
        self.planes = 1 + options.masked
        self.tile_words = self.planes * self.layout.tile.rows
        # The host reads and writes whole vectors, the last of which may overhang.
        lanes = HOST_TILE.rows if self.on_host else 1
        self.offsets, extent = place_tensors(program, lanes)
        self.arena_words = extent + (lanes if self.on_host else 0)
        self.secret = [options.masked and not options.public_input]
        for step in program.steps:
            tainted = isinstance(step, Convolution) or any(self.secret[n] for n in step.sources)
            self.secret.append(options.masked and tainted)

    def kernels_of(self, tensor: int) -> list[Kernel]:
        """A pool has a copy, for a window's first element, and then its gadget."""
        step = self.program.steps[tensor - 1]
        secret = tuple(self.secret[source] for source in step.sources)
        if isinstance(step, Elementwise):
            return [Kernel(step.gadget, secret)]
        if isinstance(step, Pool):
            return [Kernel(Linear(), secret), Kernel(step.gadget, secret * 2)]
        # To join a secret tensor a public source needs a mask: add it to zero times a secret.
        copies = [Kernel(Linear(), (s,)) for s in secret]
        if any(secret):
            copies = [k if k.secret[0] else Kernel(Linear((1, 0)), (False, True)) for k in copies]
        return copies if isinstance(step, Gather) else []

    @cached_property
    def kernels(self) -> dict[Kernel, str]:
        """Each with its name in the code."""
        tensors = range(1, len(self.program.sizes))
        distinct = dict.fromkeys(kernel for n in tensors for kernel in self.kernels_of(n))
        return {kernel: f"{kernel.gadget.name}_{n}" for n, kernel in enumerate(distinct)}

    @cached_property
    def banks(self) -> list[Bank]:
        """The weights spill into a device's second bank only when the first is full."""
        whole, sizes = Bank(0, self.layout.tiles), self.device.banks
        alone = self._bytes(whole) + self._fixed_bytes <= sizes[0]
        if len(sizes) == 1 or alone or not self.options.refreshes:
            return [whole]
        room = (sizes[0] - self._fixed_bytes) // (4 * self.tile_words) - REFRESH_TILES
        starts = self.layout.panel_starts
        cut = starts[max(bisect_right(starts, room) - 1, 0)]
        return [Bank(0, cut), Bank(cut, whole.count - cut)]

    @property
    def device(self) -> Device:
        return self.options.device or UNLIMITED

    @property
    def weight_bytes(self) -> int:
        return sum(map(self._bytes, self.banks))

    @property
    def ram_by_bank(self) -> list[int]:
        """Bytes at most, with the stack."""
        needs = self._static_bytes()
        needs[self.stack_bank] += STACK_RESERVE
        return needs

    @property
    def stack_bank(self) -> int:
        fits_first = self._static_bytes()[0] + STACK_RESERVE <= self.device.banks[0]
        return 0 if fits_first else len(self.device.banks) - 1

    def _static_bytes(self) -> list[int]:
        needs = [0] * len(self.device.banks)
        for n, bank in enumerate(self.banks if self.options.refreshes else []):
            needs[n] = self._bytes(bank)
        needs[0] += self._fixed_bytes
        return needs

    @property
    def _fixed_bytes(self) -> int:
        return 4 * self.planes * self.arena_words + _STATE_BYTES

    def _bytes(self, bank: Bank) -> int:
        return 4 * self.tile_words * bank.stored
