"""Model files and modules -> the normalised graph."""
