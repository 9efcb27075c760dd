"""rac-bench: speed and quality beside the whole model."""
