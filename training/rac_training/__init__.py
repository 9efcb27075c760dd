"""Data sets, users' models, reference architectures and the training loop."""
