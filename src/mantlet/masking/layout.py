"""Where weights and activations lie in memory."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mantlet.masking.program import Convolution, Elementwise, Program


@dataclass(frozen=True)
class Tile:
    """The weights that `rows` outputs give one input: all first shares, then all second shares."""

    rows: int
    rotation: int
    """Of the second shares, so that loading them over the first never pairs a weight's two."""

    def place(self, row: int, share: int) -> int:
        return self.rows + (row + self.rotation) % self.rows if share else row


THUMB_TILE = Tile(rows=4, rotation=2)
HOST_TILE = Tile(rows=16, rotation=0)


class WeightLayout:
    """A panel holds a tile of biases and then a tile for each input. A layer is a row of panels."""

    def __init__(self, program: Program, tile: Tile) -> None:
        self.tile = tile
        self.starts: dict[Convolution, int] = {}
        """In tiles."""
        self.panel_starts: list[int] = []
        self.tiles = 0
        for step in program.convolutions:
            self.starts[step] = self.tiles
            end = self.tiles + self.panels(step) * self.panel_tiles(step)
            self.panel_starts += range(self.tiles, end, self.panel_tiles(step))
            self.tiles = end

    def groups(self, step: Convolution) -> tuple[int, int]:
        """How many groups have panels of their own, and the outputs of each."""
        groups = 1 if step.depthwise else step.groups
        return groups, len(step.bias) // groups

    def panels(self, step: Convolution) -> int:
        groups, outputs = self.groups(step)
        return groups * -(-outputs // self.tile.rows)

    def panel_tiles(self, step: Convolution) -> int:
        return 1 + step.weights[0].size

    def values(self) -> NDArray[np.uint32]:
        """(tiles, rows), in two's complement. Spare rows are zero."""
        parts = []
        for step in self.starts:
            (groups, outputs), rows = self.groups(step), self.tile.rows
            table = np.column_stack([step.bias, step.weights.reshape(len(step.bias), -1)])
            table = np.pad(
                table.reshape(groups, outputs, -1), [(0, 0), (0, -outputs % rows), (0, 0)]
            )
            parts.append(
                table.reshape(self.panels(step), rows, -1).swapaxes(1, 2).reshape(-1, rows)
            )
        return np.concatenate(parts).astype(np.uint32)

    def shares(self, values: NDArray[np.uint32]) -> NDArray[np.uint32]:
        """(tiles, 2 * rows): the values under masks from the system's generator."""
        masks = random_words(values.shape)
        return np.hstack([values - masks, np.roll(masks, self.tile.rotation, axis=1)])


def random_words(shape: Sequence[int]) -> NDArray[np.uint32]:
    return np.frombuffer(secrets.token_bytes(4 * int(np.prod(shape))), np.uint32).reshape(shape)


def place_tensors(program: Program, alignment: int) -> tuple[list[int], int]:
    """Each tensor's offset in an arena, and the arena's size, in words for each share."""
    last_readers = program.last_readers()
    live: dict[int, tuple[int, int]] = {}
    offsets, extent = list[int](), 0
    for tensor, size in enumerate(program.sizes):
        step = program.steps[tensor - 1] if tensor else None
        start = 0
        for first, end in sorted(live.values()):
            if start + size > first:
                start = max(start, end)
        if isinstance(step, Elementwise) and not any(step.starts):
            spent = [source for source in step.sources if last_readers[source] == tensor]
            start = offsets[spent[0]] if spent else start
        offsets.append(start)
        live = {other: span for other, span in live.items() if last_readers.get(other, 0) > tensor}
        live[tensor] = start, start + -(-size // alignment) * alignment
        extent = max(extent, live[tensor][1])
    return offsets, extent
