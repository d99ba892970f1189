"""The assembly routines that one model needs, and what running them costs."""

from collections.abc import Callable
from functools import cache, partial

import numpy as np

from mantlet.masking import chacha
from mantlet.masking.plan import Kernel, Plan
from mantlet.masking.program import Convolution, Elementwise, Gather, Pool
from mantlet.masking.thumb import routines
from mantlet.masking.thumb.cores import assemble
from mantlet.masking.thumb.emitter import Assembly, Cost
from mantlet.masking.thumb.routines import ROWS, Routine

POOL_WORDS = 16 * chacha.BLOCKS_A_KEY - chacha.KEY_WORDS
"""Random words that one refill gives."""

# Instructions of the C driver around the routines, as Clang compiles it at -O2. Approximate.
_AROUND_REFILL = 22
_AROUND_REFRESH = 22
_AROUND_MAP = 65
_AROUND_TILE = 70
_AROUND_TAP = 35
_CYCLES_A_DRIVER_INSTRUCTION = 1.7


@cache
def _assembly(target: str, make: Callable[..., Routine], *settings: object) -> Assembly:
    return assemble(partial(make, *settings), target)


class Library:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.assemblies: dict[str, Assembly] = {}
        if plan.options.masked:
            self._add("prepare_key", routines.prepare_key)
            self._add("keystream", routines.keystream)
        if plan.options.refreshes:
            self._add("refresh", routines.refresh_weights)
        for kernel, name in plan.kernels.items():
            self._add(name, routines.elementwise, kernel.gadget, kernel.secret)
        self.of_layer = {step: self._add_layer(step) for step in plan.program.convolutions}
        """The start and dot routines for a layer's whole tiles, and for its last."""

    def _add(self, name: str, make: Callable[..., Routine], *settings: object) -> str:
        self.assemblies[name] = _assembly(self.plan.options.target, make, *settings)
        return name

    def _add_layer(self, step: Convolution) -> list[tuple[str, str]]:
        outputs, masked = self.plan.layout.groups(step)[1], self.plan.options.masked
        secret = self.plan.secret[step.sources[0]]
        stride = step.grid.channels * step.grid.columns.dilation if step.depthwise else 0
        kind = (f"depthwise_{stride}" if stride else "dot") + ("" if secret else "_public")
        return [
            (
                self._add(f"start_{rows}", routines.start, rows, masked),
                self._add(f"{kind}_{rows}", routines.dot, rows, masked, secret, stride),
            )
            for rows in (min(outputs, ROWS), outputs % ROWS or ROWS)
        ]

    @property
    def code_bytes(self) -> int:
        """At most, with the C driver and its tables."""
        steps = self.plan.program.steps
        tables = sum(12 * len(step.runs) for step in steps if isinstance(step, Gather))
        tables += sum(8 * len(step.padding) for step in self.plan.program.convolutions)
        width = 4 if self.plan.options.target == "cortex-m4" else 2
        lines = sum(len(assembly.lines) for assembly in self.assemblies.values())
        return width * lines + tables + 256 * len(steps) + 3072


class Meter:
    """Counts one inference, call by call: routines exactly, and the C around them roughly."""

    def __init__(self, library: Library) -> None:
        self._library, self._plan = library, library.plan
        self._words_left = self._refills = self._drawn = 0
        self.work = Cost()
        self.so_far: list[tuple[Cost, int]] = []
        """The work done and the random words drawn, after the refresh and after each step."""
        if self._plan.options.refreshes:
            for bank in self._plan.banks:
                self._chunks("refresh", bank.stored * ROWS, POOL_WORDS, _AROUND_REFRESH)
        self.so_far.append((self.work, self._drawn))
        for tensor, step in enumerate(self._plan.program.steps, 1):
            kernels = self._plan.kernels_of(tensor)
            if isinstance(step, Convolution):
                self._convolution(step)
            elif isinstance(step, Elementwise):
                self._map(kernels[0], step.count)
            elif isinstance(step, Pool):
                for taps in (step.grid.taps >= 0).sum(1).tolist():
                    for kernel in kernels[:1] + kernels[1:] * (taps - 1):
                        self._map(kernel, step.grid.channels)
                self._driver(step.grid.taps.size * _AROUND_TAP)
            elif isinstance(step, Gather):
                for source, _, length in step.runs[
                    np.argsort(step.runs[:, 0], kind="stable")
                ].tolist():
                    self._map(kernels[source], length)
            self.so_far.append((self.work, self._drawn))
        self.random_words = self._refills * POOL_WORDS
        work, self.work = self.work, Cost()
        if self._refills:
            self._call("prepare_key", self._refills, self._refills, _AROUND_REFILL)
            self._call("keystream", self._refills, self._refills * chacha.BLOCKS_A_KEY, 0)
        self.generator, self.work = self.work, work

    def _driver(self, instructions: int) -> None:
        self.work += Cost(1, _CYCLES_A_DRIVER_INSTRUCTION) * instructions

    def _call(self, name: str, calls: int, passes: int, around: int) -> None:
        assembly = self._library.assemblies[name]
        self.work += assembly.call * calls + assembly.each_pass * passes
        self._driver(around * calls)

    def _draw(self, words: int) -> None:
        if self._words_left < words:
            self._refills, self._words_left = self._refills + 1, POOL_WORDS
        self._words_left -= words
        self._drawn += words

    def _chunks(self, name: str, count: int, most: int, around: int) -> None:
        randoms = self._library.assemblies[name].randoms
        a_pass = randoms if name == "refresh" else 1
        for done in range(0, count, most):
            self._draw(min(most, count - done) * randoms // a_pass)
        self._call(name, -(-count // most), count // a_pass, around)

    def _map(self, kernel: Kernel, count: int) -> None:
        name = self._plan.kernels[kernel]
        randoms = self._library.assemblies[name].randoms
        self._chunks(name, count, POOL_WORDS // randoms if randoms else count, _AROUND_MAP)

    def _convolution(self, step: Convolution) -> None:
        grid, (groups, outputs) = step.grid, self._plan.layout.groups(step)
        inside = (grid.taps >= 0).reshape(grid.pixels, grid.rows.kernel, -1)
        runs = int(inside.any(2).sum() if step.joined else inside.sum())
        outside = int((~inside).sum())
        padded = outside if step.padding else 0
        passes = (int(inside.sum()) + padded) * step.weights.shape[2]
        tiles = (outputs // ROWS, int(outputs % ROWS > 0))
        for (start, dot), count in zip(self._library.of_layer[step], tiles, strict=True):
            count *= groups
            self._call(start, count * grid.pixels, count * grid.pixels, _AROUND_TILE)
            self._call(dot, count * (runs + padded), count * passes, _AROUND_TAP)
            self._driver(count * (outside - padded) * _AROUND_TAP // 2)
        if self._plan.options.masked:
            for rows in ([ROWS] * tiles[0] + [outputs % ROWS] * tiles[1]) * groups * grid.pixels:
                self._draw(rows)
