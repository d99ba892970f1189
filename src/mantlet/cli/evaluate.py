from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import Parameter, validators

import mantlet
from mantlet.cli.common import READING, Json, save_json, say, sharing, table

if TYPE_CHECKING:
    from mantlet.evaluation import Evaluation, GuardResult

_SHARE = Parameter(validator=validators.Number(gte=0, lte=1))
_MOST_CLASSES_SHOWN = 20


@sharing(*READING, "eps", "effort", "attack", "limit", "seed")
def evaluate(
    model: Path,
    /,
    *,
    norm: Literal["linf", "l2"] = "linf",
    source: Path | None = None,
    curve: bool = False,
    require_robust: Annotated[float | None, _SHARE] = None,
    save_adversarial: Path | None = None,
    json: Json = None,
    **shared: Any,
) -> int:
    """Measure accuracy under attack, and certify the samples that no attack can break.

    Args:
        model: A model file, or a folder that compile wrote.
        norm: How the size of a change is measured.
        source: Add a transfer attack from this model, which gets the same preprocessing.
        curve: Also evaluate from 0 to twice eps.
        require_robust: Exit with status 1 if the robust accuracy is below this fraction.
        save_adversarial: An .npz file for an example of every sample that is not robust.
    """
    preprocessing = {name: shared.get(name) for name in ("scale", "mean", "std")}
    result = mantlet.evaluate(
        model,
        norm=norm,
        source=source and mantlet.load(source, **preprocessing),
        curve=curve,
        save_adversarial=save_adversarial,
        **shared,
    )
    save_json(json, result)
    show(result)
    if require_robust is None or result.robust_accuracy >= require_robust:
        return 0
    say(f"FAILED: robust accuracy {result.robust_accuracy:.2%} is below {require_robust:.2%}")
    return 1


def show(result: "Evaluation") -> None:
    low, high = result.robust_interval
    models = " and ".join(result.judged_by) + " model" + "s" * (len(result.judged_by) > 1)
    threat = f"{result.norm} eps {result.eps:.4g}"
    say(f"{result.samples:,} test samples, {threat}, judged by the {models}")
    proved = result.certified_accuracy is not None
    table(
        [
            ("Clean", _percent(result.clean_accuracy), ""),
            ("Robust", _percent(result.robust_accuracy), f"95% interval {low:.2%} to {high:.2%}"),
            (
                "Certified",
                _percent(result.certified_accuracy),
                f"for the {result.certified_model} model" if proved else "an operator has no bound",
            ),
        ]
    )
    if result.guard:
        show_guard(result.guard)
    if result.effort is None:
        say("Only the chosen attacks ran; the default cascade may break more.")
    _section(
        ("Attack", "Broke", "Accuracy after"),
        [(a.name, a.broken, _percent(a.accuracy)) for a in result.attacks],
    )
    classes = list(result.classes)
    if len(classes) > _MOST_CLASSES_SHOWN:
        classes = sorted(classes, key=lambda c: c.robust_accuracy)[:_MOST_CLASSES_SHOWN]
    _section(
        (
            "Class" if len(classes) == len(result.classes) else "Weakest",
            "Samples",
            "Clean",
            "Robust",
        ),
        [
            (c.name, c.samples, _percent(c.clean_accuracy), _percent(c.robust_accuracy))
            for c in classes
        ],
    )
    _section(
        ("Eps", "Robust", "Certified"),
        [
            (f"{p.eps:.4g}", _percent(p.robust_accuracy), _percent(p.certified_accuracy))
            for p in result.curve
        ],
    )
    _section(("Signs of hidden gradients",), [(sign,) for sign in result.signs])


def show_guard(guard: "GuardResult") -> None:
    fooled = f"of {guard.fooled:,} right answers turned wrong"
    every = f"of {guard.samples:,} samples"
    _section(
        ("Detector", "", ""),
        [
            ("False alarms", _percent(guard.false_alarms), every),
            ("Flagged, if the attacker ignores it", _percent(guard.detection_rate), fooled),
            ("Flagged, if the attacker knows it", _percent(guard.informed_detection_rate), fooled),
            ("Wrong and unflagged under that attack", _percent(guard.wrong_and_unflagged), every),
            ("Accepted, and never wrong unflagged", _percent(guard.guarded_accuracy), every),
        ],
    )


def _section(heading: tuple[str, ...], rows: list[tuple]) -> None:
    if rows:
        say("")
        table([heading, *rows])


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.2%}"
