"""The memories of common parts."""

import re
from dataclasses import dataclass

from mantlet.errors import InputError

K = 1024
M = K * K
CORTEX_TARGETS = ("cortex-m4", "cortex-m0")
_STM32_FLASH = 0x0800_0000
RAM_ORIGINS = (0x2000_0000, 0x1000_0000)
"""The main bank, and the second one of those STM32 parts that have two."""


@dataclass(frozen=True)
class Device:
    name: str
    target: str
    flash: int
    banks: tuple[int, ...]
    """Bytes of RAM at each of `RAM_ORIGINS`."""
    megahertz: int | None = None
    """Its rated clock."""
    flash_origin: int = _STM32_FLASH

    @property
    def ram(self) -> int:
        return sum(self.banks)

    def runs(self, target: str) -> bool:
        return target in (self.target, "cortex-m0")


# Each with the most flash that the part comes with; the RP2040 with the Pico board's.
DEVICES = {
    device.name: device
    for device in (
        Device("stm32f072", "cortex-m0", 128 * K, (16 * K,), 48),
        Device("stm32f091", "cortex-m0", 256 * K, (32 * K,), 48),
        Device("stm32g0b1", "cortex-m0", 512 * K, (144 * K,), 64),
        Device("stm32f401", "cortex-m4", 512 * K, (96 * K,), 84),
        Device("stm32f405", "cortex-m4", 1 * M, (128 * K, 64 * K), 168),
        Device("stm32f407", "cortex-m4", 1 * M, (128 * K, 64 * K), 168),
        Device("stm32f411", "cortex-m4", 512 * K, (128 * K,), 100),
        Device("stm32f415", "cortex-m4", 1 * M, (128 * K, 64 * K), 168),
        Device("stm32f429", "cortex-m4", 2 * M, (192 * K, 64 * K), 180),
        Device("stm32f446", "cortex-m4", 512 * K, (128 * K,), 180),
        Device("stm32g474", "cortex-m4", 512 * K, (128 * K,), 170),
        Device("stm32l476", "cortex-m4", 1 * M, (96 * K, 32 * K), 80),
        Device("stm32l4r5", "cortex-m4", 2 * M, (640 * K,), 120),
        Device("nrf52832", "cortex-m4", 512 * K, (64 * K,), 64, flash_origin=0),
        Device("nrf52833", "cortex-m4", 512 * K, (128 * K,), 64, flash_origin=0),
        Device("nrf52840", "cortex-m4", 1 * M, (256 * K,), 64, flash_origin=0),
        Device("rp2040", "cortex-m0", 2 * M, (264 * K,), 133, flash_origin=0x1000_0000),
    )
}
UNLIMITED = Device("unlimited", "cortex-m4", 128 * M, (256 * M,))
"""The whole of the usual flash and RAM regions."""

_SIZE = r"(\d{1,10})\s*([km]?)i?b?"


def find_device(text: str) -> Device:
    """A part's name, or sizes such as `ram=128K+64K,flash=1M`."""
    name = text.strip().lower()
    if name in DEVICES:
        return DEVICES[name]
    ram = re.fullmatch(rf"(?:.*,\s*)?ram=({_SIZE}(?:\+{_SIZE})?)(?:,.*)?", name)
    flash = re.fullmatch(rf"(?:.*,\s*)?flash=({_SIZE})(?:,.*)?", name)
    if not ram or not flash or name.count(",") != 1:
        raise InputError(
            f"unknown device {text!r}: give sizes, such as ram=128K+64K,flash=1M, "
            f"or one of {', '.join(DEVICES)}"
        )
    banks, (flash_bytes,) = _sizes(ram[1]), _sizes(flash[1])
    if sum(banks) > UNLIMITED.ram or flash_bytes > UNLIMITED.flash:
        raise InputError(f"{text!r} is past what a Cortex-M maps: 256M of RAM and 128M of flash")
    return Device(f"ram={ram[1]},flash={flash[1]}", "cortex-m4", flash_bytes, banks)


def _sizes(text: str) -> tuple[int, ...]:
    units = {"": 1, "k": K, "m": M}
    return tuple(int(count) * units[unit] for count, unit in re.findall(_SIZE, text))
