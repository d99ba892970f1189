"""What a report says nothing about."""

from mantlet.report.figures import distance
from mantlet.report.record import Report


def untested(report: Report) -> tuple[str, ...]:
    return (
        *_of_inputs(report),
        *_of_power(report),
        "Fault injection, and reading the weights out of memory.",
        "Poisoned training data, backdoors, and copying the model through its answers.",
    )


def _of_inputs(report: Report) -> list[str]:
    if not (evaluation := report.evaluation):
        return ["Accuracy, clean or under attack."]
    other = "L2" if evaluation.norm == "linf" else "L-infinity"
    missing = [
        f"Changes larger than {distance(evaluation.eps)}, such as a sticker, a rotation or a "
        f"replaced sensor, and attacks that are bounded in {other}.",
        "Inputs unlike the test data.",
    ]
    if "integer" not in evaluation.judged_by:
        missing.append("The accuracy of firmware made from this model.")
    return missing


def _of_power(report: Report) -> list[str]:
    leakage, missing = report.leakage, []
    if not leakage and not report.tvla:
        return ["Power analysis, at any order, in simulation or on a board."]
    if report.tvla:
        missing.append("That the traces came from this model, and any code outside the capture.")
    else:
        missing.append("Power analysis on a real board, with its glitches, coupling and pipeline.")
    if leakage:
        missing.append(
            "Leaks in the host build, in model_init, in the random generator, and in "
            "model_predict, which handles the input and the label in the clear."
        )
        if leakage.coverage < 1:
            missing.append(f"Leaks in {1 - leakage.coverage:.1%} of the instructions.")
    return [*missing, "Attacks that combine two points of a trace, or use more traces than here."]
