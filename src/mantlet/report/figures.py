"""How numbers are written, in the terminal and on the page alike."""

from mantlet.report.record import Change, Report, Unit


def percent(share: float | None) -> str:
    """Only all is 100%, and only none is 0%."""
    if share is None:
        return "-"
    return f"{min(max(share, 0.001), 0.999):.1%}" if 0 < share < 1 else f"{share:.0%}"


def distance(eps: float) -> str:
    """An eps, as a fraction of 255 where that is how it must have been given."""
    is_fraction = round(255 * eps, 6).is_integer() and round(eps, 6) != eps
    return f"{255 * eps:.0f}/255" if is_fraction else f"{eps:.4g}"


def t_value(t: float) -> str:
    return f"{t:.1f}" if t < 1000 else "over 1,000"


def kilobytes(size: float) -> str:
    return f"{size / 1024:,.1f} KB"


def milliseconds(seconds: float) -> str:
    return f"{1000 * seconds:,.{2 if seconds < 0.001 else 1}f} ms"


def table_of_changes(report: Report) -> list[tuple[str, ...]]:
    """The first row holds the headings."""
    before = "Before" if report.run.model else "Unprotected"
    headings = ("Baseline", "Now") if report.job == "assess" else (before, "Hardened")
    return [("", *headings, "Change"), *map(cells, report.changes)]


def cells(change: Change) -> tuple[str, str, str, str]:
    """Its name, its two values and the step between them."""
    before, after, step = change.before, change.after, ""
    if before is not None and after is not None and change.unit == "share":
        step = f"{100 * (after - before):+.1f} points"
    elif before and after:
        step = f"{after / before:,.2f} times"
    return change.figure, _written(before, change.unit), _written(after, change.unit), step


def _written(value: float | None, unit: Unit) -> str:
    ways = {"share": percent, "bytes": kilobytes, "seconds": milliseconds}
    return "-" if value is None else ways[unit](value) if unit in ways else f"{value:,.0f}"
