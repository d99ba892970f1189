"""The documentation's links lead somewhere, and its reference and --help follow the code."""

import inspect
import re
from pathlib import Path

import pytest

import mantlet
from mantlet import cli
from mantlet.detection.team import METHODS
from mantlet.training import recipe
from tests import reference

ROOT = Path(__file__).resolve().parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def links(page):
    targets = re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose(page))
    return [((page.parent / name).resolve() if name else page, anchor) for name, anchor in targets]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for target, anchor in links(page):
        assert target.exists()
        assert not anchor or anchor in anchors(target), target.name


def test_every_page_can_be_reached_from_the_readme():
    reached = {ROOT / "README.md"}
    for _ in PAGES:
        reached |= {target for page in reached & set(PAGES) for target, _ in links(page)}
    assert set(PAGES) <= reached


def test_the_reference_is_fresh():
    assert reference.PAGE.read_text() == reference.page(), "run: python -m tests.reference"


def command(name):
    return cli._app()[name].default_command


@pytest.mark.parametrize("name", cli.COMMANDS)
def test_a_command_has_the_defaults_of_its_function(name):
    """--help shows the command's, and the function's apply to what the user leaves out."""
    ours, theirs = (
        inspect.signature(f).parameters for f in (command(name), getattr(mantlet, name))
    )
    for option in ours.keys() & theirs.keys():
        shown, used = ours[option].default, theirs[option].default
        if {shown, used}.isdisjoint({None, inspect.Parameter.empty}):
            assert shown in (used, (used,)) or shown == ",".join(used), option


def test_help_names_every_choice():
    choices = [("train", names) for names in recipe._NAMES.values()] + [("guard", METHODS)]
    for name, names in choices:
        assert set(names) <= set(re.findall(r"[\w-]+", command(name).__doc__))
