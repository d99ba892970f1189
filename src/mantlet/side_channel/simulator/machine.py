"""The registers and memory of many devices that run one program in lock-step."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mantlet.errors import CheckError, InputError
from mantlet.side_channel.simulator import kernel
from mantlet.side_channel.simulator.micro import BUSES, COUNTED, LR, NONE, ROWS, SP, Stop
from mantlet.side_channel.simulator.program import Program, Span

BUFFERS = 0x6000_0000
"""The caller's buffers start here, where no part has memory, and the stack grows down from here."""

_STACK_BYTES = 1 << 13
_RETURN = BUFFERS + 16  # any address outside the code would do
_MOST_POINTS_A_STEP = 64  # a store of fourteen registers has 56
_CACHE_LINE = 64


class Divergence(CheckError):
    """The traces left lock-step at `step`: they differ in a branch or an address."""

    def __init__(self, kind: str, address: int, step: int) -> None:
        super().__init__(f"the {kind} at {address:#x} differs between traces")
        self.kind, self.address, self.step = kind, address, step


class Memory:
    """The map from addresses to rows, and one device's words for those rows.

    RAM, the stack, the buffers and the `private` parts of flash have a word for each lane. The
    rest of flash is the same in all lanes, and is held once.
    """

    def __init__(self, program: Program, buffer_bytes: int, private: Iterable[Span] = ()) -> None:
        spans = [Span(s.start, s.start + len(s.content)) for s in program.segments if s.writable]
        spans += [Span(BUFFERS - _STACK_BYTES, BUFFERS + buffer_bytes), *private]
        regions, row = [], ROWS
        for start, end in _merged(Span(start & ~3, (end + 3) & ~3) for start, end in spans):
            regions.append((start, end, row, 0))
            row += (end - start) // 4
        self.words = np.zeros(row, np.uint32)
        content = self.words.view(np.uint8)
        constants = bytearray()
        for segment in program.segments:
            data = np.frombuffer(segment.content, np.uint8)
            for start, end, row, _ in regions:
                low, high = max(start, segment.start), min(end, segment.start + len(data))
                if low < high and row != NONE:
                    part = data[low - segment.start : high - segment.start]
                    content[4 * row + low - start :][: len(part)] = part
            if not segment.writable:
                regions.append((segment.start, segment.start + len(data), NONE, len(constants)))
                constants += segment.content
        self.regions = np.array(regions, np.int64)
        self.constants = np.frombuffer(constants, np.uint8)

    def rows(self, span: Span) -> slice:
        """The rows of the whole words within `span`."""
        for start, end, row, _ in self.regions.tolist():
            if start <= span.start <= span.end <= end and row != NONE:
                return slice(row + (span.start - start + 3) // 4, row + (span.end - start) // 4)
        raise ValueError(f"{span} is not memory that each lane has to itself")


def _merged(spans: Iterable[Span]) -> list[Span]:
    merged: list[Span] = []
    for span in sorted(spans):
        if merged and span.start <= merged[-1].end:
            merged[-1] = Span(merged[-1].start, max(merged[-1].end, span.end))
        else:
            merged.append(span)
    return merged


@dataclass(frozen=True)
class Recording:
    """A stretch of the run. Its arrays are the machine's own, and last until it records again."""

    path: NDArray[np.uint32]
    """The address of each step's instruction."""
    starts: NDArray[np.uint32]
    """Each step's first point. A point is one sample of one channel."""
    channels: NDArray[np.uint8]
    sums: NDArray[np.uint16]
    """Each point's sum over the counted lanes."""
    squares: NDArray[np.uint32]
    samples: NDArray[np.uint8]
    """Each point's value in every lane, if that was asked for."""


class Machine:
    """`rows[n]` is register n in every lane; the memory's rows follow the registers."""

    def __init__(self, program: Program, memory: Memory, lanes: int) -> None:
        self.program, self.memory, self.lanes = program, memory, lanes
        size = 4 * lanes * len(memory.words)
        space = np.empty(size + _CACHE_LINE, np.uint8)
        aligned = space[-space.ctypes.data % _CACHE_LINE :][:size]
        self.rows = aligned.view(np.uint32).reshape(-1, lanes)
        self.muted = Span(0, 0)
        """Stores to these addresses write zero."""
        self.pc, self.step = _RETURN, 0
        self._buffers = self._new_buffers(0)

    def reset(self) -> None:
        """Gives every lane the memory's words, and counts none."""
        self.rows[:] = self.memory.words[:, None]

    def count(self, lanes: slice) -> None:
        """Chooses the lanes that enter the sums: at most 255."""
        self.rows[COUNTED] = 0
        self.rows[COUNTED, lanes] = 0xFFFF_FFFF

    def at(self, span: Span) -> NDArray[np.uint32]:
        """A view of memory, as words by lanes."""
        return self.rows[self.memory.rows(span)]

    def call(self, function: str, *arguments: int) -> None:
        self.rows[:COUNTED] = 0
        self.rows[: len(arguments)] = np.array(arguments, np.uint32)[:, None]
        self.rows[SP], self.rows[LR] = BUFFERS, _RETURN + 1
        self.pc, self.step = self.program.symbol(function).start, 0

    @property
    def returned(self) -> bool:
        return self.pc == _RETURN

    def skip(self, steps: int) -> None:
        """Runs without recording, for `steps` or until the call returns, and clears the buses."""
        if steps > 0:
            self._run(steps, False, np.empty((0, self.lanes), np.uint8))
            self.rows[BUSES.start : BUSES.stop] = 0

    def record(self, steps: int, *, samples: bool = False) -> Recording:
        """Runs for `steps` or until the call returns."""
        if steps > len(self._buffers[0]):
            self._buffers = self._new_buffers(steps)
        values = np.empty((samples * (steps * _MOST_POINTS_A_STEP + 1), self.lanes), np.uint8)
        done, points = self._run(steps, True, values)
        path, starts, channels, sums, squares = self._buffers
        by_point = channels[:points], sums[:points], squares[:points], values[:points]
        return Recording(path[:done], starts[:done], *by_point)

    @staticmethod
    def _new_buffers(steps: int) -> tuple[NDArray, NDArray, NDArray, NDArray, NDArray]:
        path, starts = np.empty((2, steps), np.uint32)
        points = steps * _MOST_POINTS_A_STEP
        return path, starts, np.empty(points, "u1"), np.empty(points, "u2"), np.empty(points, "u4")

    def _run(self, steps: int, record: bool, samples: NDArray[np.uint8]) -> tuple[int, int]:
        program, memory = self.program, self.memory
        step = point = 0
        while True:
            stop, self.pc, step, point, address = kernel.run(
                program.code_start,
                program.spans[int(record)],
                program.micros,
                self.rows,
                memory.regions,
                memory.constants,
                (self.muted.start, self.muted.end),
                record,
                *self._buffers,
                samples,
                self.pc,
                step,
                point,
                steps,
            )
            if stop != Stop.UNDECODED:
                break
            program.decode(self.pc)
        self.step += step
        if stop in (Stop.BRANCH_DIFFERS, Stop.ADDRESS_DIFFERS):
            kind = "branch" if stop == Stop.BRANCH_DIFFERS else "address"
            raise Divergence(kind, self.pc, self.step)
        if stop == Stop.BAD_ACCESS:
            raise InputError(
                f"{program.path} crashes: `{program.texts[self.pc]}` at {self.pc:#x} in "
                f"{program.function_at(self.pc)} may not access {address:#x}"
            )
        if stop == Stop.NO_CODE and not self.returned:
            raise InputError(f"{program.path} crashes: it jumps to {self.pc:#x}, outside its code")
        return step, point
