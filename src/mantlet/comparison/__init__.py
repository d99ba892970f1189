"""Several defences on one model at one budget, and which of their differences are noise."""

from mantlet.comparison.result import Comparison, Difference, Estimate, Row, Run
from mantlet.comparison.run import compare

__all__ = ["Comparison", "Difference", "Estimate", "Row", "Run", "compare"]
