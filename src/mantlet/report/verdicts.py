"""Each stage's result in a sentence, for the terminal, the page and the JSON alike."""

from mantlet.detection import Guard
from mantlet.detection.examples import PLAIN
from mantlet.evaluation import Evaluation, GuardResult
from mantlet.masking import DEVICES, Firmware
from mantlet.report.record import State, Verdict
from mantlet.side_channel.findings import Leakage


def judge(
    evaluation: Evaluation, guard: Guard, firmware: Firmware, leakage: Leakage
) -> tuple[Verdict, ...]:
    detection = _detection(guard, evaluation.guard or guard.informed, firmware)
    return _attacks(evaluation), detection, _power(leakage, firmware), _size(firmware)


def percent(share: float | None) -> str:
    """Only all is 100%, and only none is 0%."""
    if share is None:
        return "-"
    return f"{min(max(share, 0.001), 0.999):.1%}" if 0 < share < 1 else f"{share:.0%}"


def t_value(t: float) -> str:
    return f"{t:.1f}" if t < 1000 else "over 1,000"


def kilobytes(size: int) -> str:
    return f"{size / 1024:,.1f} KB"


def _attacks(evaluation: Evaluation) -> Verdict:
    guessing = max(group.samples for group in evaluation.classes) / evaluation.samples
    is_weak = evaluation.robust_accuracy <= guessing
    return Verdict(
        "Crafted inputs",
        "limited" if is_weak else "measured",
        f"{percent(evaluation.robust_accuracy)} right under attack",
        f"The compiled model gets {percent(evaluation.clean_accuracy)} of "
        f"{evaluation.samples:,} test samples right. The attacker may move every value by "
        f"{evaluation.eps:.4g}."
        + is_weak
        * " Under attack it does no better than always naming the commonest class.",
    )


def _detection(guard: Guard, informed: GuardResult, firmware: Firmware) -> Verdict:
    plain = [found for found in guard.detection if found.attack in PLAIN and found.successful]
    rates = [found.detection_rate or 0 for found in plain]
    ends = dict.fromkeys(percent(pick(rates)) for pick in (min, max) if rates)
    flagged = f"{' to '.join(ends)} of plain attacks flagged" if rates else "No attack to flag"
    return Verdict(
        "Detection",
        "limited",
        f"{flagged}; {percent(informed.wrong_and_unflagged)} wrong and unflagged if it is known",
        "Plain attacks ignore the detector, and only those that fooled the model count: "
        f"{sum(found.successful for found in plain):,} in all. The second figure is for an "
        f"attacker who knows it, as a share of {informed.samples:,} test samples. It also "
        f"flags {percent(guard.false_alarms)} of clean samples. The firmware "
        + ("contains it." if firmware.guarded else "does not contain it."),
    )


_LEAK_WORDS: dict[bool | None, tuple[State, str]] = {
    False: ("passed", "No first-order leak in simulation"),
    True: ("failed", "The firmware leaks"),
    None: ("inconclusive", "The leak test gave no answer"),
}


def _power(leakage: Leakage, firmware: Firmware) -> Verdict:
    state, headline = _LEAK_WORDS[leakage.leaks]
    sentences = [leakage.verdict]
    counted = [control for name, control in leakage.controls.items() if name not in leakage.waived]
    if counted and all(control.leaks for control in counted):
        sentences.append("The control without randomness was flagged, as it must be.")
    for name in leakage.waived:
        test = leakage.tests[name]
        sentences.append(
            f"The test on {name} was waived; its largest |t| is {t_value(test.max_abs_t)}, "
            f"against a threshold of {test.threshold:.1f}."
        )
    if leakage.waived and state == "passed":
        state, headline = "limited", f"The {' and the '.join(leakage.waived)} are not protected"
    return Verdict("Power analysis", state, headline, " ".join([*sentences, *firmware.cautions]))


def _size(firmware: Firmware) -> Verdict:
    ram, flash = firmware.ram_bytes + firmware.stack_bytes, firmware.flash_bytes
    needs = (
        f"The masked {firmware.target} firmware takes {kilobytes(ram)} of RAM, stack included, "
        f"and {kilobytes(flash)} of flash."
    )
    if firmware.device is None or firmware.device_ram_bytes is None:
        headline = f"Needs {kilobytes(ram)} of RAM"
        return Verdict("Device", "measured", headline, f"{needs} No --device was named.")
    part = f"the {firmware.device.upper()}" if firmware.device in DEVICES else firmware.device
    spare = f"That leaves {kilobytes(firmware.device_ram_bytes - ram)} of RAM for the application."
    return Verdict("Device", "passed", f"Fits {part}", f"{needs} {spare}")
