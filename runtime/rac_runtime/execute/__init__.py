"""Runs a plan on a CPU or a GPU, skipping the stages that an image does not need."""
