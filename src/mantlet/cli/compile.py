from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import mantlet
from mantlet.cli.common import READING, Json, save_json, say, sharing, table

if TYPE_CHECKING:
    from mantlet.masking import Firmware


@sharing(*READING)
def compile(
    model: Path,
    /,
    *,
    out: Path,
    target: Literal["host", "cortex-m4", "cortex-m0"] | None = None,
    device: str | None = None,
    unmasked: bool = False,
    public_input: bool = False,
    weights: Literal["ram", "flash"] = "ram",
    name: str = "model",
    compiler: str | None = None,
    approximation: str | None = None,
    max_loss: float | None = None,
    json: Json = None,
    **shared: Any,
) -> None:
    """Compile a model to masked C, and build it.

    Args:
        model: The model file. A guarded model's detector is compiled with it.
        out: The folder to write.
        target: The core to build for. By default the device's, or else the host.
        device: Refuse a model that does not fit this part, such as stm32f407, nrf52840 or rp2040,
            or these sizes, such as ram=128K+64K,flash=1M.
        unmasked: Build the same integer model with no protection, as a baseline.
        public_input: Handle the input in the clear, which halves the first layer's products.
        weights: With flash, the weights take no RAM and are never refreshed, so they leak.
        name: The prefix of the C functions.
        compiler: Your own GCC or Clang command, such as arm-none-eabi-gcc.
        approximation: The polynomial for smooth activations, such as chebyshev-5 or taylor-9. By
            default the cheapest that keeps the accuracy.
        max_loss: The points of accuracy that fixed point may cost. By default 0.1 for one hidden
            dense layer, and 0.3 for anything deeper.
    """
    firmware = mantlet.compile(
        model,
        out=out,
        target=target,
        device=device,
        unmasked=unmasked,
        public_input=public_input,
        weights=weights,
        name=name,
        compiler=compiler,
        approximation=approximation,
        max_loss=max_loss,
        **shared,
    )
    save_json(json, firmware)
    say(f"Wrote {out}")
    show(firmware)


def show(firmware: "Firmware") -> None:
    def size(used: int, capacity: int | None = None) -> str:
        return f"{used:,} bytes" + (f" of the {firmware.device}'s {capacity:,}" if capacity else "")

    fidelity = firmware.fidelity
    core = " on a Cortex-M4" if firmware.target == "host" else ""
    a_weight = firmware.instructions / firmware.parameters
    rows = [
        ("Build", f"{'masked' if firmware.masked else 'unmasked'}, for {firmware.target}"),
        ("RAM", size(firmware.ram_bytes, firmware.device_ram_bytes)),
        ("Flash", size(firmware.flash_bytes, firmware.device_flash_bytes)),
        ("Stack", f"at most {size(firmware.stack_bytes)}"),
        ("Instructions", f"about {firmware.instructions:,}{core}, {a_weight:,.1f} a weight"),
        ("Cycles", f"about {firmware.cycles:,}{core}, with no wait states"),
        (
            "Accuracy",
            f"{fidelity.integer_accuracy:.2%} against {fidelity.float_accuracy:.2%} in float, "
            f"on {fidelity.samples:,} training samples",
        ),
    ]
    if fidelity.flag_disagreement is not None:
        rows.append(
            ("Guard", f"the same flag as in float on {1 - fidelity.flag_disagreement:.2%} of them")
        )
    table(rows + [("Activations", firmware.approximation)] * bool(firmware.approximation))
    say(*(f"Caution: {caution}" for caution in firmware.cautions))
