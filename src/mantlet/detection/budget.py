"""What a detector may cost: in the file, under onnxruntime, and in masked firmware."""

import math
import re
import timeit
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np
from onnx import ModelProto

from mantlet import masking
from mantlet.data import Domain
from mantlet.errors import InputError
from mantlet.network import INPUT, Guarded, Network, Node, ops, to_onnx
from mantlet.network.runner import open_session

SMALL = 32_000
RECORD_BYTES = 200
"""For the file's note of how the guard was made, and as much again for each detector."""

# Unless a budget is measured, these estimates hold: the same inputs then give the same detector.
_MICROSECONDS_A_NODE, _PRODUCTS_A_MICROSECOND = 0.5, 100_000
_TIME_SHARE, _LEAST_MICROSECONDS = 0.06, 8
_PRODUCTS_AN_ACTIVATION = 20  # on shares
_MASKED_SHARE, _LEAST_MASKED_PRODUCTS = 0.5, 20_000
_LEAST_INSTRUCTIONS = 11 * _LEAST_MASKED_PRODUCTS


def parse_memory(memory: int | str) -> int:
    found = re.fullmatch(r"(\d{1,12}(?:\.\d{1,9})?) *([kmg]?)b?", str(memory).strip().lower())
    if not found:
        raise InputError(f"--memory is a size such as 4000, 32k or 1.5M, and is {memory!r}")
    return int(float(found[1]) * 1000 ** " kmg".index(found[2] or " "))


def check_latency(latency: float | None) -> None:
    if latency is not None and not 0 < latency < math.inf:
        raise InputError(f"--latency is a number of microseconds above 0, and is {latency}")


@dataclass(frozen=True)
class Budget:
    network: Network
    domain: Domain
    memory: int
    """Bytes added to the file."""
    latency: float | None = None
    """Microseconds added at batch 1, as measured here."""
    device: str | None = None
    firmware: Mapping[str, Any] = field(default_factory=dict)
    is_frugal: bool = True
    """Whether estimates limit the time and the masked work where nothing else does."""

    def objection(self, guarded: Guarded) -> str | None:
        """The first limit that the detector passes."""
        if 4 * sum(node.op.parameters for node in guarded.detector) > self.memory:
            return f"its weights alone take over {self.memory:,} bytes"
        if self.is_frugal and (excess := self._estimated_excess(guarded)):
            return excess
        model = guarded.to_onnx()
        added = self.bytes_added(model) + RECORD_BYTES * (1 + len(guarded.alarms))
        if added > self.memory:
            return f"it adds {added:,} bytes, and --memory allows {self.memory:,}"
        if self.latency is not None:
            bare, whole = microseconds([self._bare, model], self.domain.low)
            if whole - bare > self.latency:
                return f"it adds {whole - bare:.1f} µs, and --latency allows {self.latency:g}"
        return self._masked_excess(guarded) if self.device else None

    def bytes_added(self, model: ModelProto) -> int:
        return model.ByteSize() - self._bare.ByteSize()

    def check_device(self) -> None:
        if self.device:
            self._bare_instructions  # noqa: B018 (raises if the model alone does not fit)

    def _estimated_excess(self, guarded: Guarded) -> str | None:
        own, nodes = self.network.multiplications, self.network.nodes
        added = guarded.joint.multiplications - own
        time = max(_TIME_SHARE * _time(own, nodes), _LEAST_MICROSECONDS)
        if self.latency is None and _time(added, guarded.detector) > time:
            return "it would slow the model down"
        work = max(_MASKED_SHARE * _masked_work(own, nodes), _LEAST_MASKED_PRODUCTS)
        if not self.device and _masked_work(added, guarded.detector) > work:
            return "it would slow masked firmware down"
        return None

    def _masked_excess(self, guarded: Guarded) -> str | None:
        try:
            instructions = self._instructions(guarded)
        except InputError as error:
            return f"with it, {error}"
        own = self._bare_instructions
        allowed = own + max(_MASKED_SHARE * own, _LEAST_INSTRUCTIONS)
        return "it would slow the firmware down" if instructions > allowed else None

    def _instructions(self, model: Network | Guarded) -> int:
        needs = masking.footprint(model, None, self.device, self.domain, **self.firmware)
        return needs.instructions

    @cached_property
    def _bare_instructions(self) -> int:
        return self._instructions(self.network)

    @cached_property
    def _bare(self) -> ModelProto:
        return to_onnx(self.network)


def microseconds(models: Sequence[ModelProto], sample: np.ndarray, rounds: int = 15) -> list[float]:
    """Each model's best time at batch 1 on one thread. They take turns, so load hits all alike."""
    sessions = [open_session(model.SerializeToString(), threads=1) for model in models]
    timers = [timeit.Timer(partial(s.run, None, {INPUT: sample[None]})) for s in sessions]
    calls = math.ceil(0.002 / min(timers[-1].repeat(3, 1)))
    times = [[timer.timeit(calls) for timer in timers] for _ in range(rounds)]
    return (1e6 / calls * np.min(times, axis=0)).tolist()


def _time(multiplications: int, nodes: Sequence[Node]) -> float:
    return multiplications / _PRODUCTS_A_MICROSECOND + _MICROSECONDS_A_NODE * len(nodes)


def _masked_work(multiplications: int, nodes: Iterable[Node]) -> int:
    values = sum(math.prod(node.shape) for node in nodes if isinstance(node.op, ops.Elementwise))
    return multiplications + _PRODUCTS_AN_ACTIVATION * values
