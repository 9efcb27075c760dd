"""The GPU kit: every check that needs a GPU, ready to run offline in minutes. docs/gpu.md describes it."""
