"""Fills the page's template. Everything that it shows is escaped, so users' text stays text."""

from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from mantlet.data import Dataset
from mantlet.report import figures, plots
from mantlet.report.record import Report
from mantlet.results import printable, to_json

PAGE_FORMAT = 1
FILES = "report.html", "report.json"


def write(report: Report, dataset: Dataset | None, folder: Path) -> None:
    (folder / FILES[0]).write_text(render(report, dataset), encoding="utf-8")
    (folder / FILES[1]).write_text(to_json(report))


def render(report: Report, dataset: Dataset | None) -> str:
    """`dataset` is the one evaluated on, with the model's order of classes."""
    environment = Environment(
        loader=PackageLoader("mantlet.report"),
        autoescape=True,
        finalize=_visible,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "percent": figures.percent,
        "kilobytes": figures.kilobytes,
        "distance": figures.distance,
        "t": figures.t_value,
        "n": "{:,}".format,
    }
    names = dict(enumerate((dataset and dataset.class_names) or ()))
    return environment.get_template("report.html").render(
        vars(report),
        page_format=PAGE_FORMAT,
        plots=plots,
        table_of_changes=figures.table_of_changes(report),
        is_image=dataset and dataset.domain.is_image,
        eps_is_relative=dataset and bool((dataset.domain.eps_unit != 1).any()),
        class_name=lambda label: names.get(label, label),
    )


def _visible(value: Any) -> Any:
    """A control character in a name could hide or reverse the figures beside it."""
    return printable(value) if type(value) is str and not value.isprintable() else value
