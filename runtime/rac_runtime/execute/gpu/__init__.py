"""A plan on an NVIDIA GPU: see `rac_runtime.execute.gpu.executor`."""
