from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Parameter

import mantlet
from mantlet.cli.common import Data, Eps, Json, sharing
from mantlet.cli.harden import conclude

Files = Annotated[tuple[Path, ...], Parameter(show_default=False, metavar="FILE")]


@sharing("effort", "bounds", "limit", "scale", "mean", "std", "seed")
def assess(
    model: Path | None = None,
    /,
    *,
    out: Path,
    data: Data | None = None,
    eps: Eps | None = None,
    capture: Files = (),
    groups: str | None = None,
    control: Files = (),
    control_groups: str | None = None,
    baseline: Path | None = None,
    tolerance: float = 0.005,
    require_robust: float | None = None,
    norm: Literal["linf", "l2"] = "linf",
    traces: int | None = None,
    json: Json = None,
    **shared: Any,
) -> int:
    """Report on a model and on measured traces as they are. A leak or a regression gives status 1.

    Args:
        model: A model file, or a folder that compile wrote.
        out: The folder for the report.
        capture: Measured traces, as for tvla. Given twice: the fixed group, then the random one.
        groups: Each trace's group, as for tvla.
        control: The same capture with the masking off. It must show a leak.
        control_groups: The control's groups, if they are not the capture's.
        baseline: An earlier report.json, whose figures must be met.
        tolerance: How far an accuracy may fall below the baseline's, as a fraction.
        require_robust: Fail if the robust accuracy is below this fraction.
        norm: How the size of a change is measured.
        traces: For each simulated leak test of a Cortex-M folder, as for leakage.
    """
    shared |= {"data": data, "eps": eps, "norm": norm, "traces": traces}
    shared |= {"capture": capture or None, "groups": groups}
    shared |= {"control": control or None, "control_groups": control_groups}
    shared |= {"baseline": baseline, "tolerance": tolerance, "require_robust": require_robust}
    return conclude(mantlet.assess(model, out=out, **shared), out, json)
