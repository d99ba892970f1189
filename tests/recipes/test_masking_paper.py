import pytest

from mantlet.data import demo_digits
from mantlet.network import read_network
from recipes import masking_paper as recipe


def test_the_papers_findings_hold_on_the_demo_digits(tmp_path, monkeypatch):
    monkeypatch.setattr(recipe, "EPOCHS", 20)
    data = demo_digits()
    plain = recipe.trained(data.train, tmp_path, hidden=1)[-1]
    exact = recipe.accuracy(plain, data.test)
    ways = recipe.adjusted(recipe.CHEBYSHEV_5)
    scores = {name: recipe.accuracy(plain, data.test, way) for name, way in ways.items()}
    assert exact > 85
    assert [scores["input clamp"], scores["output clamp"]] == pytest.approx([exact] * 2, abs=0.5)
    assert scores["no clamp"] < exact - 1
    row = recipe.table_5_row("short", read_network(plain, data), data, tmp_path / "firmware")
    in_float, fixed, masked = row[2:]
    assert in_float == pytest.approx(exact)
    assert masked == fixed == pytest.approx(exact, abs=0.5)
