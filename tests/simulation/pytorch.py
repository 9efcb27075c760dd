"""Lets the torch engine's GPU form of each part run on the simulated driver, with the CPU's arithmetic."""

from contextlib import contextmanager
from functools import cache

import pytest
import torch
import torch.nn.functional as F

from rac_export import torch_engine


@cache
def with_cudnn_s_operations():
    def add_relu(x, weight, shortcut, alpha, bias, *geometry):
        assert x.is_contiguous() and weight.is_contiguous(), "cuDNN would change the layout"
        maps = F.conv2d(x, weight, bias, *geometry)
        assert shortcut is None or shortcut.shape == maps.shape
        return (maps if shortcut is None else maps + alpha * shortcut).relu()

    library = torch.library.Library("aten", "IMPL")
    library.impl("cudnn_convolution_add_relu", add_relu, "CPU")
    library.impl("cudnn_convolution_relu", lambda x, w, *rest: add_relu(x, w, None, 0, *rest), "CPU")
    return library


@contextmanager
def torch_on(driver):
    class OnSimulatedGpu(torch_engine.OnCpu):
        def __init__(self, stream):
            self._stream = stream

        def run(self, work):
            driver.queue_as_one(self._stream, work)

    with_cudnn_s_operations()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch_engine, "OnGpu", OnSimulatedGpu)
        yield
