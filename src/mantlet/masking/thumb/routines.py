"""The loops that touch shares on a Cortex-M: gadgets, with loads and stores around them.

A routine takes one argument, an array of pointers indexed by `Slot`. It runs its body at least
once, and again until its first stream reaches `Slot.END`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

from mantlet.masking import chacha
from mantlet.masking.boolean import Shared
from mantlet.masking.gadgets import Gadget, multiply_accumulate, refresh
from mantlet.masking.layout import THUMB_TILE
from mantlet.masking.words import Circuit, Role, Word

ROWS = THUMB_TILE.rows
REFRESH_TILES = 3
"""Tiles of weights that one pass of the refresh loop takes."""


class Slot(IntEnum):
    END = 0
    OUT0 = 1
    OUT1 = 2
    A0 = 3
    A1 = 4
    B0 = 5
    B1 = 6
    RANDOM = 7


STATE = 2
PREPARED = STATE + chacha.COUNTER + 1
GENERATOR_FIELDS = (("generator", STATE + 4), ("key", 8), ("counter", 1), ("prepared", 12))
"""The generator's argument, in words: END and OUT0, ChaCha's state, its counter-free part."""


@dataclass(frozen=True)
class Stream:
    slot: Slot
    pointer: Word
    stride: int
    """Words that the pointer advances in each pass."""


class Routine:
    def __init__(self, gadget: str, *, loops: bool = True) -> None:
        self.gadget, self.loops = gadget, loops
        self.circuit = Circuit()
        self.argument = self.circuit.input()
        self.streams: list[Stream] = []
        self.blocks: dict[Word, Sequence[Word]] = {}
        """For a load or store, those that a core may transfer together with it."""
        self.stores: list[Word] = []
        self.totals: list[tuple[Word, Word]] = []
        """Loads that happen once, each with what a pass turns it into; stored back at the end."""
        self.may_alias = False
        """Whether one pass may read an element that the pass before it read."""
        self.randoms = 0
        """Random words that a pass takes."""

    def stream(self, slot: Slot, stride: int) -> Word:
        self.streams.append(Stream(slot, self.load(self.argument, [slot])[0], stride))
        return self.streams[-1].pointer

    def load(
        self,
        pointer: Word,
        offsets: Sequence[int],
        role: Role = Role.PUBLIC,
        secrets: Sequence[object] | None = None,
    ) -> list[Word]:
        block = [
            self.circuit.record("load", pointer, number=offset, role=role, secret=secret)
            for offset, secret in zip(offsets, secrets or offsets, strict=True)
        ]
        self.blocks.update(dict.fromkeys(block, block))
        return block

    def store(
        self, pointer: Word, offsets: Sequence[int], values: Sequence[Word], early: bool = False
    ) -> None:
        """`early` stores as soon as the values exist, to free their registers."""
        words = self.circuit.words
        block = [
            Word(self.circuit, "store", (pointer, value), offset)
            for offset, value in zip(offsets, values, strict=True)
        ]
        place = 1 + max(map(words.index, values)) if early else len(words)
        words[place:place] = block
        self.blocks.update(dict.fromkeys(block, block))
        self.stores += block

    def load_shares(
        self, pointers: Sequence[Word], offsets: Sequence[int], name: str
    ) -> list[Shared]:
        """With one pointer the values are public, and their second share is zero."""
        if len(pointers) == 1:
            return [(x, self.circuit.constant(0)) for x in self.load(pointers[0], offsets)]
        names = [(name, offset) for offset in offsets]
        first, second = (self.load(pointer, offsets, Role.SHARE, names) for pointer in pointers)
        return list(zip(first, second, strict=True))

    def load_weights(
        self, pointer: Word, rows: Sequence[int], masked: bool, tile: int = 0
    ) -> list[Shared]:
        if not masked:
            return self.load_shares([pointer], rows, "weight")
        names = [("weight", tile, row) for row in rows]
        first, second = (
            self.load(pointer, _weight_offsets(rows, share, tile), Role.SHARE, names)
            for share in (0, 1)
        )
        return list(zip(first, second, strict=True))


def _weight_offsets(rows: Sequence[int], share: int, tile: int) -> list[int]:
    return [2 * ROWS * tile + THUMB_TILE.place(row, share) for row in rows]


def elementwise(gadget: Gadget, secret: tuple[bool, ...]) -> Routine:
    routine = Routine(gadget.name)
    routine.may_alias = gadget.arity > 1
    outputs = [routine.stream(slot, 1) for slot in (Slot.OUT0, Slot.OUT1)[: 1 + any(secret)]]
    inputs = []
    for slots, is_secret in zip(((Slot.A0, Slot.A1), (Slot.B0, Slot.B1)), secret, strict=False):
        pointers = [routine.stream(slot, 1) for slot in slots[: 1 + is_secret]]
        inputs += routine.load_shares(pointers, [0], slots[0].name)
    routine.randoms = len(gadget.trace(secret).randoms)
    randoms = [routine.circuit.constant(0)] * 3
    if routine.randoms:
        pool = routine.stream(Slot.RANDOM, routine.randoms)
        randoms = [routine.load(pool, [n], Role.RANDOM)[0] for n in range(routine.randoms)]
    result = gadget.apply(iter(randoms).__next__, *inputs)
    for pointer, share in zip(outputs, result, strict=False):
        routine.store(pointer, [0], [share])
    return routine


def refresh_weights() -> Routine:
    """From B0 to OUT0, which may be the same place."""
    routine = Routine("refresh")
    routine.randoms = ROWS * REFRESH_TILES
    target, source = (routine.stream(slot, 2 * routine.randoms) for slot in (Slot.OUT0, Slot.B0))
    pool = routine.stream(Slot.RANDOM, routine.randoms)
    for tile in range(REFRESH_TILES):
        weights = routine.load_weights(source, range(ROWS), masked=True, tile=tile)
        masks = routine.load(pool, range(tile * ROWS, (tile + 1) * ROWS), Role.RANDOM)
        for share, values in enumerate(zip(*refresh(weights, masks), strict=True)):
            routine.store(target, _weight_offsets(range(ROWS), share, tile), values, early=True)
    return routine


def start(rows: int, masked: bool) -> Routine:
    """Puts a tile's biases, at B0, into the outputs under new masks: the totals that `dot` uses."""
    routine = Routine("start", loops=False)
    outputs = [routine.stream(slot, 0) for slot in (Slot.OUT0, Slot.OUT1)[: 1 + masked]]
    biases = routine.load_weights(routine.stream(Slot.B0, 0), range(rows), masked)
    if masked:
        routine.randoms = rows
        masks = routine.load(routine.stream(Slot.RANDOM, 0), range(rows), Role.RANDOM)
        biases = refresh(biases, masks)
    for pointer, values in zip(outputs, zip(*biases, strict=True), strict=False):
        routine.store(pointer, range(rows), values, early=True)
    return routine


def dot(rows: int, masked: bool, secret_input: bool, depthwise_stride: int = 0) -> Routine:
    """Adds weights at B0 times inputs at A to the totals at OUT0, one input a pass.

    In a depthwise layer each row has an input of its own, and the next lies a stride away.
    """
    routine = Routine("depthwise" if depthwise_stride else "dot")
    weights = routine.stream(Slot.B0, ROWS * (1 + masked))
    slots = (Slot.A0, Slot.A1)[: 1 + secret_input]
    inputs = [routine.stream(slot, depthwise_stride or 1) for slot in slots]
    (output,) = routine.load(routine.argument, [Slot.OUT0])
    before = routine.load(output, range(rows), Role.BLINDED if masked else Role.PUBLIC)
    together = 2 if depthwise_stride else rows  # as many as the registers hold
    for first in range(0, rows, together):
        some = range(first, min(first + together, rows))
        x = routine.load_shares(inputs, some if depthwise_stride else [0], "input")
        w = routine.load_weights(weights, some, masked)
        totals = before[first : some.stop]
        after = multiply_accumulate(totals, w, x if depthwise_stride else x * rows)
        routine.totals += zip(totals, after, strict=True)
    return routine


def _load_pairs(routine: Routine, offsets: Sequence[int]) -> list[Word]:
    pairs = (offsets[n : n + 2] for n in range(0, len(offsets), 2))
    return [word for pair in pairs for word in routine.load(routine.argument, pair, Role.RANDOM)]


def _first_state(routine: Routine) -> list[Word]:
    known = _load_pairs(routine, range(STATE, STATE + chacha.COUNTER + 1))
    return known + [routine.circuit.constant(0)] * 3


# The words outside column 0, in the order in which the first diagonal round reads them.
_PREPARED_WORDS = (5, 15, 10, 1, 6, 11, 2, 7, 13, 3, 14, 9)


def prepare_key() -> Routine:
    routine = Routine("generator", loops=False)
    state = chacha.counter_free_part(_first_state(routine))
    for offset, index in enumerate(_PREPARED_WORDS, PREPARED):
        routine.store(routine.argument, [offset], [state[index]], early=True)
    return routine


def keystream() -> Routine:
    """One ChaCha8 block a pass, after `prepare_key`."""
    routine = Routine("generator")
    output = routine.stream(Slot.OUT0, 16)
    state = {n: routine.load(routine.argument, [STATE + n], Role.RANDOM)[0] for n in (0, 4, 8, 12)}
    prepared = _load_pairs(routine, range(PREPARED, PREPARED + len(_PREPARED_WORDS)))
    state.update(zip(_PREPARED_WORDS, prepared, strict=True))
    mixed = chacha.remaining_rounds([state[n] for n in range(16)])
    first = _first_state(routine)
    for pair in ((n, n + 1) for n in range(0, 16, 2)):
        routine.store(output, pair, [first[n] + mixed[n] for n in pair])
    routine.store(routine.argument, [STATE + chacha.COUNTER], [first[chacha.COUNTER] + 1])
    return routine
