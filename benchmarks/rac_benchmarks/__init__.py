"""Measure a bundle beside the whole model, and the demo."""
