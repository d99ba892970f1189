"""What each layer of a build costs."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import pairwise

from mantlet.masking.folder import Compiled
from mantlet.masking.lowering import expanded, whole
from mantlet.masking.plan import Options, Plan
from mantlet.masking.program import Convolution
from mantlet.masking.thumb.emitter import Cost
from mantlet.masking.thumb.library import Library, Meter

_OWN_STEPS = {
    "refresh": "Refreshing the weights",
    "input": "Preparing the input",
    "argmax": "Choosing the label",
    "flag": "The detector",
}


@dataclass(frozen=True)
class LayerCost:
    """Of one inference, estimated, with the random words that the layer takes."""

    name: str
    """As in the leak test's findings. A layer includes the activation that follows it."""
    kind: str
    weight_bytes: int
    output_bytes: int
    """Of its largest result. Layers take turns in the same RAM."""
    instructions: int
    cycles: int


def layer_costs(compiled: Compiled) -> tuple[LayerCost, ...]:
    """Of a Cortex-M build, in running order. The detector is one row."""
    firmware, program = compiled.firmware, compiled.model.program
    trades = not firmware.masked, firmware.public_input, firmware.weights
    plan = Plan(program, Options.checked(firmware.target, firmware.device, *trades))
    meter = Meter(Library(plan))
    nodes = whole(expanded(compiled.model.network)).nodes
    kinds = _OWN_STEPS | {node.name: node.op.describe() for node in nodes}
    names = [step.layer if step.layer in kinds else "flag" for step in program.steps]

    costs: dict[str, Cost] = defaultdict(Cost)
    a_word = meter.generator * (1 / max(meter.so_far[-1][1], 1))
    spans = pairwise([(Cost(), 0), *meter.so_far])
    for name, ((work, words), (later, more)) in zip(["refresh", *names], spans, strict=True):
        costs[name] += later + work * -1 + a_word * (more - words)
    weights, outputs = Counter[str](), Counter[str]()
    for name, step in zip(names, program.steps, strict=True):
        outputs[name] = max(outputs[name], step.size)
        if isinstance(step, Convolution):
            weights[name] += step.weights.size + step.bias.size
    each = 4 * plan.planes
    return tuple(
        LayerCost(
            name,
            kinds[name],
            each * weights[name],
            each * outputs[name],
            round(cost.instructions),
            round(cost.cycles),
        )
        for name, cost in costs.items()
        if cost.instructions
    )
