"""One run ahead of the tests, to learn the inference's length and where each routine first runs."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mantlet.errors import CheckError
from mantlet.side_channel.simulator.micro import BLOCK
from mantlet.side_channel.simulator.program import Span
from mantlet.side_channel.subject import Device, Subject, check_length

WINDOW_STEPS = 1 << 15
"""An inference is recorded in windows of this many instructions."""


@dataclass(frozen=True)
class Survey:
    instructions: int
    points: NDArray[np.int64]
    """How many points each window has."""
    first_visits: NDArray[np.int64]
    """The steps at which an instruction runs for the first time within its layer."""
    layer_names: tuple[str | None, ...]
    layer_starts: NDArray[np.int64]
    layer_numbers: NDArray[np.int64]
    """Which of `layer_names` runs from each of `layer_starts` on."""

    def layers_at(self, steps: NDArray) -> NDArray[np.int64]:
        return self.layer_numbers[np.searchsorted(self.layer_starts, steps, "right") - 1]

    def window(self, number: int, size: int = WINDOW_STEPS) -> Span:
        return Span(int(number) * size, min((int(number) + 1) * size, self.instructions))


def survey(device: Device, rng: np.random.Generator) -> Survey:
    """Also checks the label against the integer model's, and that the generator moves on."""
    subject, program = device.subject, device.subject.program
    machine = device.machine(BLOCK)
    device.start_pilots(machine, rng)
    key = device.key(machine).copy()
    names = (None, *dict.fromkeys(subject.layers.values()))
    owners = _owners(subject, names)
    seen = np.zeros((len(names), len(owners)), bool)
    points, first_visits, starts, numbers = [], [], [0], [0]
    while not machine.returned:
        check_length(machine)
        first_step, recording = machine.step, machine.record(WINDOW_STEPS)
        points.append(len(recording.sums))
        slots = (recording.path.astype(np.intp) - program.code_start) >> 1
        # A layer lasts, through whatever it calls, until another layer or the entry point runs.
        in_owner = np.flatnonzero(owners[slots] >= 0)
        owner = owners[slots[in_owner]]
        changed = np.diff(owner, prepend=numbers[-1]) != 0
        edges = [0, *in_owner[changed], len(slots)]
        for layer, low, high in zip([numbers[-1], *owner[changed]], edges, edges[1:], strict=False):
            unseen = low + np.flatnonzero(~seen[layer][slots[low:high]])
            fresh, first = np.unique(slots[unseen], return_index=True)
            seen[layer, fresh] = True
            first_visits.append(first_step + unseen[first])
        starts += (first_step + in_owner[changed]).tolist()
        numbers += owner[changed].tolist()
    label = device.labels(machine)[0]
    if subject.reference and label != (expected := subject.reference(device.usual_input)):
        raise CheckError(
            f"{program.path} gives label {label} in the simulator, and its integer model "
            f"{expected}; compile the model again"
        )
    if key.size and np.array_equal(key, device.key(machine)):
        # Each simulated trace has a key of its own, so the tests themselves would not see this.
        raise CheckError(f"{program.path} never renews its generator's key, so its masks repeat")
    visits = np.sort(np.concatenate(first_visits))
    return Survey(machine.step, np.array(points), visits, names, *map(np.array, (starts, numbers)))


def _owners(subject: Subject, names: tuple[str | None, ...]) -> NDArray[np.int16]:
    """For each halfword of code: its layer's number, 0 in the entry point, and -1 elsewhere."""
    program = subject.program
    owners = np.full(program.spans.shape[1], -1, np.int16)
    for function, layer in {f"{subject.name}_predict_shared": None, **subject.layers}.items():
        for span in program.copies(function):
            start, end = ((address - program.code_start) // 2 for address in span)
            owners[start:end] = names.index(layer)
    return owners
