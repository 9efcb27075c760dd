"""The guarantee: statistical tests, and the operating points that pass them. Needs no torch."""
