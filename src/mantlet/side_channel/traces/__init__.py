"""Measured traces: their file formats, their groups, and their sums."""
