"""Writes circuits and tables as C."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from mantlet.masking import chacha
from mantlet.masking.boolean import Shared
from mantlet.masking.gadgets import fold, partial_sums, refresh
from mantlet.masking.plan import Kernel
from mantlet.masking.words import Circuit, Role, Word

_EXPRESSIONS = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "and": "{0} & {1}",
    "xor": "{0} ^ {1}",
    "not": "~{0}",
    "shl": "{0} << {n}",
    "shr": "{0} >> {n}",
    "sar": "(lanes)((signed_lanes){0} >> {n})",
    "ror": "({0} >> {n}) | ({0} << (32 - {n}))",
}


def body(inputs: Mapping[Word, str], outputs: Mapping[str, Word], hide: bool = True) -> str:
    """With `hide`, the optimiser sees no result, so it can neither merge shares nor branch."""
    names, lines = dict(inputs), list[str]()
    for word in next(iter(inputs)).circuit.needed_for(outputs.values()):
        if word.op == "constant":
            names[word] = f"V(spread)(0x{word.number:x}u)"
        elif word.op != "input":
            value = _EXPRESSIONS[word.op].format(*(names[arg] for arg in word.args), n=word.number)
            names[word] = f"v{len(lines)}"
            lines.append(f"const lanes {names[word]} = {f'V(hide)({value})' if hide else value};")
    return "\n".join(lines + [f"{target} = {names[word]};" for target, word in outputs.items()])


def gadget_body(kernel: Kernel) -> tuple[str, int]:
    """Reads `a`, `b` and `random`, writes `out`. Also gives the number of random vectors."""
    trace = kernel.gadget.trace(kernel.secret)
    names = {word: f"random[{n}]" for n, word in enumerate(trace.randoms)}
    for name, operand in zip("ab", trace.inputs, strict=False):
        names |= {word: f"{name}[{n}]" for n, word in enumerate(operand)}
    outputs = {f"out[{n}]": word for n, word in enumerate(trace.output)}
    return body(names, outputs, hide=any(kernel.secret)), len(trace.randoms)


class _Arguments:
    """Names a circuit's inputs after the elements of C arrays."""

    def __init__(self) -> None:
        self.circuit = Circuit()
        self.names: dict[Word, str] = {}

    def array(self, name: str, count: int) -> list[Word]:
        words = [self.circuit.input(Role.SHARE) for _ in range(count)]
        self.names |= {word: f"{name}[{n}]" for n, word in enumerate(words)}
        return words

    def shared(self, name: str, secret: bool = True) -> Shared:
        first, second = self.array(name, 2)
        return first, second if secret else self.circuit.constant(0)

    def body(self, name: str, results: Sequence[Word], hide: bool) -> str:
        return body(self.names, {f"{name}[{n}]": word for n, word in enumerate(results)}, hide)


def refresh_body() -> str:
    given = _Arguments()
    return given.body("w", refresh([given.shared("w")], given.array("mask", 1))[0], hide=True)


def partial_sums_body(masked: bool, secret_input: bool) -> str:
    given = _Arguments()
    weight, x = given.shared("w", masked), given.shared("x", secret_input)
    return given.body("sums", partial_sums(given.array("sums", 4), weight, x), hide=masked)


def fold_body(masked: bool) -> str:
    given = _Arguments()
    total = fold(given.array("total", 1)[0], given.array("sums", 4))
    return given.body("total", [total], hide=masked)


def chacha_body() -> str:
    given = _Arguments()
    first = given.array("state", 16)
    mixed = chacha.remaining_rounds(chacha.counter_free_part(first))
    return given.body("block", [a + b for a, b in zip(first, mixed, strict=True)], hide=False)


def table(words: NDArray, columns: int = 8) -> str:
    """An initialiser's rows. Formatted in bulk: a model has up to millions of words."""
    digits = np.asarray(words).astype(">u4").tobytes().hex(" ", 4)
    text = "0x" + digits.replace(" ", ", 0x") + ","
    width = columns * len("0x00000000, ")
    return "\n".join(text[at : at + width].rstrip() for at in range(0, len(text), width))


def comment(text: object) -> str:
    """Users' text, made harmless inside a comment of C or assembly."""
    kept = (c if c.isascii() and (c.isalnum() or c in " _.,:+-=()") else "_" for c in str(text))
    return "".join(kept)[:100]


def string(text: str) -> str:
    """A C string literal. Octal escapes have a fixed length, and rule out trigraphs."""
    raw = text.encode(errors="replace")
    return '"' + "".join(chr(b) if bytes([b]).isalnum() else f"\\{b:03o}" for b in raw) + '"'
