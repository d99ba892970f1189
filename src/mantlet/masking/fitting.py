"""Whether a program fits a device, and what would."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from mantlet.data.dataset import Domain
from mantlet.errors import InputError
from mantlet.masking.approximations import LADDER
from mantlet.masking.coding import InputCoding
from mantlet.masking.devices import DEVICES, K
from mantlet.masking.integer_model import extremes
from mantlet.masking.lowering import Model, expanded, lower, require_supported, whole
from mantlet.masking.plan import Options, Plan
from mantlet.masking.program import Program
from mantlet.masking.thumb.library import Library, Meter
from mantlet.network import ops

MAX_WEIGHTS = 16_000_000
"""Their shares nearly fill the flash that a Cortex-M maps, and the C compiler takes 6 GB."""


@dataclass(frozen=True)
class Footprint:
    """At most."""

    ram_bytes: int
    """With the stack."""
    flash_bytes: int
    instructions: int
    """Of one inference, estimated."""


def footprint(
    model: Model,
    target: str | None,
    device: str | None,
    domain: Domain | None = None,
    **trades: Any,
) -> Footprint:
    """A masked Cortex-M build's needs, without data. Raises InputError if they exceed the device.

    It assumes the costliest approximation, so the network still fits after training.
    `trades` are `public_input` and `weights`, as for `compile`.
    """
    options = Options.checked(target or (None if device else "cortex-m4"), device, **trades)
    program = _uncalibrated(model, domain)
    needs, meter = require_fit(program, options), Meter(Library(Plan(program, options)))
    return Footprint(*needs, round((meter.work + meter.generator).instructions))


def require_room(model: Model, options: Options, domain: Domain) -> None:
    """Refuses, before any calibration, a model whose weights alone are too many."""
    size, device = _checked_weights(model) * (8 if options.masked else 4), options.device
    if device and size > min(device.flash, device.ram if options.refreshes else device.flash):
        require_fit(_uncalibrated(model, domain), options)


def _checked_weights(model: Model) -> int:
    layers = (node.op for node in whole(model).nodes)
    count = sum(op.weight.size for op in layers if isinstance(op, ops.Dense | ops.Conv))
    if count > MAX_WEIGHTS:
        raise InputError(f"the model has {count:,} weights; firmware holds at most {MAX_WEIGHTS:,}")
    return count


def _uncalibrated(model: Model, domain: Domain | None) -> Program:
    require_supported(whole(model))
    _checked_weights(model)
    shape = whole(model).input_shape
    domain = domain or replace(Domain.pixels(shape), is_image=len(shape) == 3)
    model, coding = expanded(model), InputCoding(domain)
    noise = coding.decode(np.random.default_rng(0).integers(coding.levels, size=(8, *shape)))
    return lower(model, coding, extremes(whole(model), noise), LADDER[-1])


class _Bytes(NamedTuple):
    ram_bytes: int
    flash_bytes: int


def require_fit(program: Program, options: Options) -> _Bytes:
    needs, fits = _measure(program, options)
    if fits:
        return needs
    device = Plan(program, options).device
    banks = " + ".join(map(_kilobytes, device.banks))
    message = (
        f"the model needs {_kilobytes(needs.ram_bytes)} of RAM, stack included, and "
        f"{_kilobytes(needs.flash_bytes)} of flash; {device.name} has {banks} of RAM and "
        f"{_kilobytes(device.flash)} of flash."
    )
    raise InputError(" ".join([message, *_remedies(program, options, needs)]))


def _measure(program: Program, options: Options) -> tuple[_Bytes, bool]:
    plan = Plan(program, options)
    needs = _Bytes(sum(plan.ram_by_bank), plan.weight_bytes + Library(plan).code_bytes)
    banks = zip(plan.ram_by_bank, plan.device.banks, strict=True)
    return needs, needs.flash_bytes <= plan.device.flash and all(a <= b for a, b in banks)


def _remedies(program: Program, options: Options, needs: _Bytes) -> list[str]:
    plan, remedies = Plan(program, options), []
    parts = [
        name
        for name, device in DEVICES.items()
        if _measure(program, replace(options, device=device, target=device.target))[1]
    ]
    if parts:
        remedies.append(f"It would fit {', '.join(parts)}.")
    if options.refreshes and _measure(program, replace(options, weights="flash"))[1]:
        remedies.append("It would fit with --weights flash, which lets the weights leak.")
    room = plan.device.flash - (needs.flash_bytes - plan.weight_bytes)
    other_ram = needs.ram_bytes - plan.weight_bytes * options.refreshes
    if options.refreshes:
        room = min(room, plan.device.ram - other_ram)
    if other_ram > plan.device.banks[0] or room <= 0:
        remedies.append("Even without weights it is too large: it needs smaller layers.")
    else:
        room = min(room, plan.weight_bytes)
        remedies.append(f"There is room for about {int(0.95 * room / 4 / plan.planes):,} weights.")
    return remedies


def _kilobytes(count: int) -> str:
    return f"{count / K:,.0f} KB"
