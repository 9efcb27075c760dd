"""Fewer launches on a GPU, where at batch 1 a launch costs more than its arithmetic."""
