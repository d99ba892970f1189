"""Files, names and arrays become a `Dataset`."""

from mantlet.data.bounds import Bounds, parse_bounds, parse_eps
from mantlet.data.dataset import Dataset, Domain, Split
from mantlet.data.demo import demo_digits
from mantlet.data.load import load_data

__all__ = [
    "Bounds",
    "Dataset",
    "Domain",
    "Split",
    "demo_digits",
    "load_data",
    "parse_bounds",
    "parse_eps",
]
