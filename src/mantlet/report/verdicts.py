"""Each threat's result in a sentence, for the terminal, the page and the JSON alike."""

from dataclasses import replace

from mantlet.detection.examples import PLAIN
from mantlet.masking import DEVICES, Firmware
from mantlet.report.figures import cells, distance, kilobytes, percent, t_value
from mantlet.report.record import Change, Report, State, Verdict
from mantlet.report.untested import untested
from mantlet.side_channel.findings import Leakage
from mantlet.side_channel.plan import ENOUGH_TRACES
from mantlet.side_channel.tvla import Tvla

_NOT_TESTED = "Not tested"


def judged(report: Report, require_robust: float | None = None) -> Report:
    """With its verdicts, and the list of what it leaves out."""
    verdicts = [_attacks(report, require_robust), _detection(report)]
    if report.leakage and report.firmware:
        verdicts.append(_simulated(report.leakage, report.firmware))
    if report.tvla:
        verdicts.append(_measured(report.tvla, report.tvla_control))
    elif not report.leakage:
        cautions = report.firmware.cautions if report.firmware else ()
        why = " ".join(["No leak test ran, simulated or measured.", *cautions])
        verdicts.append(Verdict("Power analysis", "untested", _NOT_TESTED, why))
    if report.firmware:
        verdicts.append(_size(report.firmware))
    if report.job == "assess" and report.changes:
        verdicts.append(_regression(report.changes))
    passed = not any(verdict.state in ("failed", "inconclusive") for verdict in verdicts)
    return replace(report, passed=passed, verdicts=tuple(verdicts), untested=untested(report))


def _attacks(report: Report, required: float | None) -> Verdict:
    if not (evaluation := report.evaluation):
        return Verdict("Crafted inputs", "untested", _NOT_TESTED, "No model was attacked.")
    robust, eps = evaluation.robust_accuracy, distance(evaluation.eps)
    reach = f"every value by {eps}" if evaluation.norm == "linf" else f"a sample by {eps} in L2"
    state: State = "measured"
    detail = (
        f"The {'compiled ' * ('integer' in evaluation.judged_by)}model gets "
        f"{percent(evaluation.clean_accuracy)} of {evaluation.samples:,} test samples right. "
        f"The attacker may move {reach}."
    )
    if required is not None:
        state = "passed" if robust >= required else "failed"
        detail += f" {100 * required:g}% under attack is required."
    if robust <= max(group.samples for group in evaluation.classes) / evaluation.samples:
        state = "failed" if state == "failed" else "limited"
        detail += " Under attack it does no better than always naming the commonest class."
    return Verdict("Crafted inputs", state, f"{percent(robust)} right under attack", detail)


def _detection(report: Report) -> Verdict:
    guard, evaluation, firmware = report.guard, report.evaluation, report.firmware
    informed = (evaluation and evaluation.guard) or (guard and guard.informed)
    if not informed:
        if evaluation:
            return Verdict("Detection", "untested", "No detector", "Nothing flags an attack.")
        return Verdict("Detection", "untested", _NOT_TESTED, "No detector was attacked.")
    counts, alarms = [(informed.fooled, informed.detection_rate)], informed.false_alarms
    if guard:
        counts = [(d.successful, d.detection_rate) for d in guard.detection if d.attack in PLAIN]
        alarms = guard.false_alarms
    rates = [rate or 0 for fooled, rate in counts if fooled]
    ends = dict.fromkeys(percent(pick(rates)) for pick in (min, max) if rates)
    flagged = f"{' to '.join(ends)} of plain attacks flagged" if rates else "No attack to flag"
    held = "contains" if firmware and firmware.guarded else "does not contain"
    return Verdict(
        "Detection",
        "limited",
        f"{flagged}; {percent(informed.wrong_and_unflagged)} wrong and unflagged if it is known",
        "Plain attacks ignore the detector, and only those that fooled the model count: "
        f"{sum(fooled for fooled, _ in counts):,} in all. The second figure is for an "
        f"attacker who knows it, as a share of {informed.samples:,} test samples. It also "
        f"flags {percent(alarms)} of clean samples." + f" The firmware {held} it." * bool(firmware),
    )


_LEAK_WORDS: dict[bool | None, tuple[State, str]] = {
    False: ("passed", "No first-order leak in simulation"),
    True: ("failed", "The firmware leaks"),
    None: ("inconclusive", "The leak test gave no answer"),
}


def _simulated(leakage: Leakage, firmware: Firmware) -> Verdict:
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
    if leakage.traces < ENOUGH_TRACES and state == "passed":
        state = "limited"
        sentences.append(f"Fewer than {ENOUGH_TRACES:,} traces show only strong leaks.")
    return Verdict("Power analysis", state, headline, " ".join([*sentences, *firmware.cautions]))


def _measured(test: Tvla, control: Tvla | None) -> Verdict:
    state: State = "passed"
    headline = f"No first-order leak in {test.traces:,} traces"
    detail = (
        f"The largest |t| is {t_value(test.max_abs_t)}, at sample {test.peak_sample:,} of "
        f"{test.samples:,}, against a threshold of {test.threshold:.1f}. "
    )
    if test.leaks:
        state, headline = "failed", f"The device leaks in {test.traces:,} traces"
        detail += f"Samples that leak: {test.leaking_samples:,}."
    elif not control:
        state = "limited"
        detail += "With no control, nothing shows that this set-up would have seen a leak."
    elif not control.leaks:
        state, headline = "inconclusive", "The traces give no answer"
        detail += "The control shows no leak either, so this set-up may be blind."
    else:
        detail += "The control was flagged, as it must be."
    return Verdict("Measured traces", state, headline, detail)


def _size(firmware: Firmware) -> Verdict:
    ram, flash = firmware.ram_bytes + firmware.stack_bytes, firmware.flash_bytes
    needs = (
        f"The {'un' * (not firmware.masked)}masked {firmware.target} firmware takes "
        f"{kilobytes(ram)} of RAM, stack included, and {kilobytes(flash)} of flash."
    )
    if firmware.device is None or firmware.device_ram_bytes is None:
        headline = f"Needs {kilobytes(ram)} of RAM"
        return Verdict("Device", "measured", headline, f"{needs} No --device was named.")
    part = f"the {firmware.device.upper()}" if firmware.device in DEVICES else firmware.device
    spare = f"That leaves {kilobytes(firmware.device_ram_bytes - ram)} of RAM for the application."
    return Verdict("Device", "passed", f"Fits {part}", f"{needs} {spare}")


def _regression(changes: tuple[Change, ...]) -> Verdict:
    worse = [cells(change) for change in changes if change.is_regression]
    if not worse:
        detail = "No figure is worse than the baseline's by more than the tolerance."
        return Verdict("Regression", "passed", "As good as the baseline", detail)
    steps = (f"{name}: {'gone' if new == '-' else new}, from {old}." for name, old, new, _ in worse)
    return Verdict("Regression", "failed", "Worse than the baseline", " ".join(steps))
