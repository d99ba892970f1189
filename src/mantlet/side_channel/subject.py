"""The firmware under test, and how to put chosen secrets into its simulated devices."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from mantlet.errors import InputError
from mantlet.masking import Compiled
from mantlet.side_channel.simulator.machine import BUFFERS, Machine, Memory
from mantlet.side_channel.simulator.micro import BLOCK
from mantlet.side_channel.simulator.program import Program, Span

Words = NDArray[np.uint32]

STATE_BYTES = 1_200_000_000
"""The most memory that the simulated devices take together."""

LONGEST_RUN = 2_000_000_000
"""Instructions after which a call counts as one that never returns."""

_SEED = Span(BUFFERS, BUFFERS + 32)
_LABEL = Span(_SEED.end, _SEED.end + 8)
_ROWS_A_DRAW = 512  # random words are drawn in pieces that stay in the cache


@dataclass(frozen=True)
class Subject:
    """What the tests need to know of a firmware. Its parts go by their symbols."""

    program: Program
    name: str
    inputs: int
    input_levels: int
    weights: tuple[str, ...]
    share_positions: tuple[NDArray, NDArray] | None
    """Where each weight's two shares lie among the words of `weights`; None if unmasked."""
    refreshes: bool
    key: str | None
    pool: str | None
    target: str = "cortex-m4"
    layers: Mapping[str, str] = field(default_factory=dict)
    gadgets: Mapping[str, str] = field(default_factory=dict)
    waived: tuple[str, ...] = ()
    reference: Callable[[Words], int] | None = None
    """The label that the firmware must give for one input's codes."""


def subject_of(compiled: Compiled) -> Subject:
    firmware, model, symbols = compiled.firmware, compiled.model, compiled.firmware.symbols
    if firmware.target == "host":
        raise InputError(
            f"{compiled.folder} was compiled for the host, and the simulator runs Cortex-M code: "
            "compile with --target cortex-m4 or cortex-m0"
        )
    in_flash = firmware.weights == "flash"
    waivers = {"inputs": firmware.public_input, "weights": in_flash}
    return Subject(
        program=Program(compiled.folder / "firmware.elf"),
        name=firmware.name,
        inputs=firmware.inputs,
        input_levels=firmware.input_levels,
        weights=tuple(symbols.weights),
        share_positions=compiled.share_positions() if firmware.masked else None,
        refreshes=firmware.masked and not in_flash,
        key=symbols.key,
        pool=symbols.pool,
        target=firmware.target,
        layers=symbols.layers,
        gadgets=symbols.gadgets,
        waived=tuple(test for test, waived in waivers.items() if waived and firmware.masked),
        reference=lambda codes: int(model.program.run(codes[None])[0, 0]) % 2**32,
    )


@dataclass(frozen=True)
class Secrets:
    """What one group of traces computes on. None stands for fresh random values in each trace."""

    inputs: Words | None
    weights: Words | None
    """The words of the weight objects, as one device would hold them."""


class Device:
    """The firmware after one boot, from which every simulated trace starts.

    Without `randomness`, the generator's pool holds zeros and every second share is zero.
    """

    def __init__(self, subject: Subject, rng: np.random.Generator, randomness: bool = True) -> None:
        self.subject, self._randomness = subject, randomness
        program, size = subject.program, 4 * subject.inputs
        self._shares = [Span(_LABEL.end + n * size, _LABEL.end + (n + 1) * size) for n in (0, 1)]
        objects = [program.symbol(name) for name in subject.weights]
        self.memory = Memory(program, self._shares[1].end - BUFFERS, private=objects)
        self.lane_bytes = self.memory.words.nbytes
        if self.lane_bytes * BLOCK > STATE_BYTES:
            raise InputError(
                f"{program.path} has {self.lane_bytes / 1e6:.0f} MB of RAM and weights; "
                f"the simulator takes up to {STATE_BYTES // BLOCK / 1e6:.0f} MB"
            )
        parts = [np.r_[self.memory.rows(span)] for span in objects]
        self._weight_rows = np.concatenate([np.empty(0, int), *parts])
        self._boot(rng)
        self.shipped = self.memory.words[self._weight_rows]
        self.usual_input = self.random_inputs(rng, 1)[:, 0]
        self.usual = Secrets(self.usual_input, self.shipped)
        """The shipped weights and one input. Lane 0 always runs these, as the pilot."""

    def _boot(self, rng: np.random.Generator) -> None:
        machine = self.machine(BLOCK)
        machine.reset()
        machine.at(_SEED)[:] = _random_words(rng, 8, 1)
        machine.call(f"{self.subject.name}_init", _SEED.start)
        finish(machine)
        self.memory.words[:] = machine.rows[:, 0]
        if not self._randomness and self.subject.share_positions:
            first, second = (self._weight_rows[p] for p in self.subject.share_positions)
            self.memory.words[first] += self.memory.words[second]
            self.memory.words[second] = 0

    def machine(self, lanes: int) -> Machine:
        """With at least that many lanes."""
        machine = Machine(self.subject.program, self.memory, -(-lanes // BLOCK) * BLOCK)
        if self.subject.pool and not self._randomness:
            machine.muted = self.subject.program.symbol(self.subject.pool)
        return machine

    def random_inputs(self, rng: np.random.Generator, count: int) -> Words:
        return rng.integers(0, self.subject.input_levels, (self.subject.inputs, count), np.uint32)

    def sharing(self, values: Words, rng: np.random.Generator) -> Words:
        """One stored sharing of other weights. `values` has a word for each stored word."""
        if self.subject.share_positions is None:
            return values
        first, second = self.subject.share_positions
        words = self.shipped.copy()
        words[second] = _random_words(rng, len(second), 1)[:, 0] * self._randomness
        words[first] = values[first] - words[second]
        return words

    def switch_on(self, machine: Machine, secrets: Secrets, rng: np.random.Generator) -> None:
        """Every lane becomes the booted device with these weights and a generator of its own."""
        machine.reset()
        if secrets.weights is not None and secrets.weights is not self.shipped:
            machine.rows[self._weight_rows, 1:] = secrets.weights[:, None]
        key = self.key(machine)
        key[:] = _random_words(rng, *key.shape) * self._randomness

    def key(self, machine: Machine) -> Words:
        """A view of the generator's state; empty if there is no generator."""
        name = self.subject.key
        return machine.at(self.subject.program.symbol(name)) if name else machine.rows[:0]

    def start(self, machine: Machine, secrets: Secrets, rng: np.random.Generator) -> Words:
        """Calls the inference on freshly shared inputs, and gives those inputs by lanes."""
        if secrets.weights is None:
            self._draw_weights(machine, rng)
        if secrets.inputs is None:
            inputs = self.random_inputs(rng, machine.lanes)
        else:
            inputs = secrets.inputs[:, None].repeat(machine.lanes, 1)
        inputs[:, 0] = self.usual_input
        self.call(machine, inputs, rng)
        return inputs

    def start_pilots(self, machine: Machine, rng: np.random.Generator) -> None:
        """Every lane runs the usual inference with the same masks, so that none can diverge."""
        self.switch_on(machine, self.usual, rng)
        self.start(machine, self.usual, rng)
        machine.rows[:] = machine.rows[:, :1].copy()

    def call(self, machine: Machine, inputs: Words, rng: np.random.Generator) -> None:
        masks = _random_words(rng, *inputs.shape) * self._randomness
        machine.at(self._shares[0])[:], machine.at(self._shares[1])[:] = inputs - masks, masks
        places = (span.start for span in (*self._shares, _LABEL))
        machine.call(f"{self.subject.name}_predict_shared", *places)

    def labels(self, machine: Machine) -> Words:
        return machine.at(_LABEL).sum(0, dtype=np.uint32)

    def _draw_weights(self, machine: Machine, rng: np.random.Generator) -> None:
        """Uniform words are a uniform sharing of uniform weights."""
        rows, shares = self._weight_rows, self.subject.share_positions
        if shares and not self._randomness:
            rows = rows[shares[0]]
        elif shares:
            rows = rows[np.concatenate(shares)]
        for start in range(0, len(rows), _ROWS_A_DRAW):
            some = rows[start : start + _ROWS_A_DRAW]
            machine.rows[some, 1:] = _random_words(rng, len(some), machine.lanes - 1)


def finish(machine: Machine) -> None:
    machine.skip(LONGEST_RUN)
    check_length(machine)


def check_length(machine: Machine) -> None:
    if machine.step >= LONGEST_RUN:
        raise InputError(f"{machine.program.path} runs for over {LONGEST_RUN:,} instructions")


def _random_words(rng: np.random.Generator, rows: int, lanes: int) -> Words:
    raw = rng.bit_generator.random_raw((rows * lanes + 1) // 2)
    return raw.view(np.uint32)[: rows * lanes].reshape(rows, lanes)
