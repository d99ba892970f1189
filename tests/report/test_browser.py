"""The page in headless Chromium, from a run whose file and class names are hostile."""

import contextlib
import io
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import sync_playwright
from sklearn.datasets import load_digits

import mantlet
from mantlet.cli import run
from mantlet.pipeline import job
from mantlet.report import judged, render

HOSTILE = "<img src=x onerror=alert(1)>{{7*7}}[bold]\x1b[31m\u202e\n#error " + "W" * 60
SHOWN = "<img src=x onerror=alert(1)>{{7*7}}[bold]\\x1b[31m\\u202e\\n#error WWW"
SPILLING = """() => [...document.querySelectorAll('body *')].filter(element =>
    !element.parentElement.closest('.scroll') && element.getBoundingClientRect().right > innerWidth
).map(element => element.outerHTML.slice(0, 80))"""


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A page with every section, the folder, and what the terminal was sent."""
    home, reports = tmp_path_factory.mktemp("hostile"), []
    x, y = load_digits(n_class=3, return_X_y=True)
    for number, (row, label) in enumerate(zip(x, y, strict=True)):
        (folder := home / "data" / f"{label}{HOSTILE}").mkdir(parents=True, exist_ok=True)
        Image.fromarray((15 * row).astype("u1").reshape(8, 8)).save(folder / f"{number}.png")
    model = home / f"{HOSTILE}.onnx"
    mantlet.train(home / "data", out=model, defence="none", widths=[8], epochs=10)
    arguments = f"--data {home}/data --eps 0.25 --epochs 5 --traces 200 --device stm32f407"
    with contextlib.ExitStack() as stack:
        terminal = stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        stack.enter_context(contextlib.redirect_stderr(terminal))
        patch, write = stack.enter_context(pytest.MonkeyPatch.context()), job.write
        patch.setattr(job, "write", lambda *given: reports.append(given) or write(*given))
        out = home / f"out{HOSTILE}"
        assert run(["harden", str(model), *arguments.split(), "--out", str(out)]) == 0
    report, dataset, _ = reports[0]
    noise, groups = np.random.default_rng(0).normal(size=(400, 30)), np.arange(400) % 2
    tests = [mantlet.tvla(noise + leak * groups[:, None], groups=groups) for leak in (0, 1)]
    whole = judged(replace(report, tvla=tests[0], tvla_control=tests[1], notices=(HOSTILE,)))
    (home / "page.html").write_text(render(whole, dataset), encoding="utf-8")
    return home / "page.html", out, terminal.getvalue()


@pytest.fixture(scope="module")
def page(made, tool):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which(tool("chromium")))
        page = browser.new_page(offline=True)
        page.events = []
        page.on("request", lambda request: page.events.append(request.url))
        page.on("dialog", lambda dialog: page.events.append("a script ran") or dialog.dismiss())
        page.on("console", lambda message: page.events.append(message.text))
        page.goto(made[0].as_uri())
        yield page


def test_it_loads_nothing_else_and_every_picture_shows(page, made):
    assert [event for event in page.events if not event.startswith("data:")] == [made[0].as_uri()]
    widths = page.eval_on_selector_all("img", "all => all.map(img => img.naturalWidth)")
    assert len(widths) >= 8 and all(widths)
    assert page.locator("h2").all_inner_texts() == [
        "What hardening cost",
        "Crafted inputs",
        "Detection",
        "Power analysis",
        "Measured traces",
        "Device",
        "What was not tested",
        "How this was made",
    ]
    links = page.eval_on_selector_all("a", "all => all.map(link => link.hash)")
    assert len(links) == 5 and all(page.locator(link).count() == 1 for link in links)


@pytest.mark.parametrize(
    ("media", "width", "columns"), [("screen", 1280, 2), ("screen", 360, 1), ("print", 700, 2)]
)
def test_nothing_spills_over_the_edge(page, media, width, columns):
    page.emulate_media(media=media)
    page.set_viewport_size({"width": width, "height": 800})
    assert page.evaluate(SPILLING) == []
    assert page.evaluate("document.documentElement.scrollWidth") == width
    assert len({card.bounding_box()["x"] for card in page.locator(".verdict").all()}) == columns
    page.evaluate("document.body.insertAdjacentHTML('beforeend', '<hr width=2000>')")
    assert page.evaluate(SPILLING) == ['<hr width="2000">']  # the control
    page.evaluate("document.querySelector('hr').remove()")


def test_it_prints_on_a_few_pages(page):
    page.emulate_media(media="print")
    assert 3 <= len(re.findall(rb"/Type\s*/Page\b", page.pdf(format="A4"))) <= 10


def test_names_stay_text_on_the_page(page):
    text = page.locator("body").text_content()
    assert text.count(SHOWN) >= 8 and SHOWN in page.title()
    assert not re.search("[\x1b\u202e]", text)
    assert page.locator("script, img[onerror]").count() == 0


def test_names_stay_text_in_the_terminal_and_in_c(made):
    _, out, terminal = made
    assert SHOWN in terminal and not re.search("[\x1b\u202e]|^#error", terminal, re.MULTILINE)
    sources = [path for path in out.rglob("*.*") if path.suffix in (".c", ".h", ".S")]
    assert len(sources) > 8
    assert not any(re.search("[\x1b\u202e]|#error WWW", path.read_text()) for path in sources)
