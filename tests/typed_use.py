"""Checked by mypy, and never run: a user's type checker sees through the lazy imports."""

from typing import assert_type

import mantlet
from mantlet.comparison import Comparison
from mantlet.detection import Guard
from mantlet.evaluation import Evaluation
from mantlet.report import Report
from mantlet.training import Training

assert_type(mantlet.train("d", 0.1), Training)
assert_type(mantlet.evaluate("m", "d", 0.1), Evaluation)
assert_type(mantlet.compare(data="d", eps=0.1), Comparison)
assert_type(mantlet.guard("m", "d", 0.1), Guard)
assert_type(mantlet.harden(data="d", eps=0.1, out="o"), Report)
assert_type(mantlet.leakage("f").leaks, bool | None)
assert_type(mantlet.tvla("t").leaks, bool)
