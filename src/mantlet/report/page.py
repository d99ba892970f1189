"""Fills the page's template. Everything that it shows is escaped, so users' text stays text."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from mantlet.data import Dataset
from mantlet.report import plots
from mantlet.report.record import Hardening
from mantlet.report.verdicts import kilobytes, percent, t_value

PAGE_FORMAT = 1


def render(result: Hardening, dataset: Dataset) -> str:
    environment = Environment(
        loader=PackageLoader("mantlet.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "percent": percent,
        "kilobytes": kilobytes,
        "t": t_value,
        "n": "{:,}".format,
    }
    names = dict(enumerate(dataset.class_names or ()))
    return environment.get_template("report.html").render(
        vars(result),
        page_format=PAGE_FORMAT,
        plots=plots,
        is_image=dataset.domain.is_image,
        eps_is_relative=bool((dataset.domain.eps_unit != 1).any()),
        class_name=lambda label: names.get(label, label),
    )
