"""A plan on an NVIDIA GPU: see `rac_runtime.gpu.executor`."""
