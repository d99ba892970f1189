"""An exhaustive first-order probing check, at a word size small enough to try every mask."""

from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np
from numpy.typing import NDArray

from mantlet.masking.boolean import Shared
from mantlet.masking.words import Circuit, Role, Word


def probe(circuit: Circuit, results: Sequence[Word]) -> list[Word]:
    """The words whose distribution depends on the secrets. A sound circuit has none.

    The two operands of an AND or a product are probed together, since two-operand machine code
    overwrites one of them with the result.
    """
    words = [word for word in circuit.needed_for(results) if word.args]
    expected: dict[Word, NDArray] = {}
    leaking = set()
    for values in _runs(circuit, results):
        for word in words:
            seen = word.args if word.op in ("and", "mul") else (word,)
            counts = _histogram([values[part] for part in seen], circuit.bits)
            if not np.array_equal(expected.setdefault(word, counts), counts):
                leaking.add(word)
    return [word for word in words if word in leaking]


def is_fresh(circuit: Circuit, output: Shared) -> bool:
    """Whether the output's sharing is uniform whatever the input shares are.

    This is what lets gadgets compose: no later gadget can tell how this one's inputs were shared.
    """
    shares = [word for word in circuit.words if word.role is Role.SHARE]
    for values in _runs(circuit, output):
        counts = _histogram([values[word] for word in (output[1], *shares)], circuit.bits)
        counts = counts.reshape(1 << circuit.bits, -1)
        if (counts != counts[0]).any():
            return False
    return True


def _runs(circuit: Circuit, results: Sequence[Word]) -> Iterator[dict[Word, NDArray]]:
    """For each choice of secrets, every word's value under every choice of masks."""
    pairs: dict[object, list[Word]] = {}
    for word in circuit.words:
        if word.role is Role.SHARE:
            pairs.setdefault(word.secret, []).append(word)
    free = [word for word in circuit.words if word.role in (Role.RANDOM, Role.BLINDED)]
    free += [second for _, second in pairs.values()]
    size = 1 << circuit.bits
    grid = np.indices((size,) * len(free), np.uint8).reshape(len(free), -1)
    masks = dict(zip(free, grid, strict=True))
    for secrets in product(range(size), repeat=len(pairs)):
        firsts = {
            first: (secret - masks[second]) & (size - 1)
            for secret, (first, second) in zip(secrets, pairs.values(), strict=True)
        }
        yield circuit.run(masks | firsts, results)


def _histogram(values: Sequence[NDArray], bits: int) -> NDArray:
    joint = np.zeros(1, np.intp)
    for value in values:
        joint = (joint << bits) | value
    return np.bincount(joint, minlength=1 << (bits * len(values)))
