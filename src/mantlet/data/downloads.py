"""Public data sets by name."""

NAMED: dict = {}
