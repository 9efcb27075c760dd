"""Reproduces the tables of RAC and of Compound CNNs."""
