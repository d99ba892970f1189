from pathlib import Path
from textwrap import wrap
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import Parameter

import mantlet
from mantlet.cli.common import READING, Json, save_json, say, sharing, table

if TYPE_CHECKING:
    from mantlet.report import Report


@sharing(*READING, "eps", "epochs", "minutes", "false_alarms", "limit", "seed")
def harden(
    model: Path | None = None,
    /,
    *,
    out: Path,
    device: str | None = None,
    from_scratch: bool = False,
    skip: Annotated[tuple[str, ...], Parameter(show_default=False, metavar="STAGE")] = (),
    rerun: bool = False,
    public_input: bool = False,
    weights: Literal["ram", "flash"] = "ram",
    max_loss: float | None = None,
    traces: int | None = None,
    json: Json = None,
    **shared: Any,
) -> int:
    """Run every stage: train, guard, compile, evaluate, test for leaks, report.

    Args:
        model: Start from this model. Without one, a new network is trained.
        out: The folder for the models, the firmware and the report.
        device: The part that the firmware must fit. For a new network, stm32f407 unless given.
        from_scratch: Train a new network that fits, and only compare it with the model.
        skip: Leave out train, guard, compile, evaluate or leakage. May be repeated.
        rerun: Reuse no stage that an earlier run finished.
        public_input: Handle the input in the clear. Its leak test is waived.
        weights: With flash they take no RAM, and leak. Their leak test is waived.
        max_loss: The points of accuracy that fixed point may cost, as for compile.
        traces: For each leak test, as for leakage. Lifts its time budget.
    """
    shared |= {"device": device, "from_scratch": from_scratch, "skip": skip, "rerun": rerun}
    shared |= {"public_input": public_input, "weights": weights, "max_loss": max_loss}
    return conclude(mantlet.harden(model, out=out, traces=traces, **shared), out, json)


def conclude(report: "Report", out: Path, json: Path | None) -> int:
    from mantlet.report.figures import table_of_changes

    save_json(json, report)
    for verdict in report.verdicts:
        say("", f"{verdict.topic}: {verdict.headline}" + " (FAILED)" * (verdict.state == "failed"))
        say(*(f"  {line}" for line in wrap(verdict.detail, 78)))
    if report.changes:
        say("")
        table(table_of_changes(report))
    say("", f"Wrote {out}. Open {out / 'report.html'} for the evidence and its limits.")
    return 0 if report.passed else 1
