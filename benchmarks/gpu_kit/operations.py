"""Counts what the torch engine asks of a GPU for one image, as it runs."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from rac_runtime.engines import engine_named
from rac_runtime.engines.base import Kernel, buffers_of
from rac_runtime.execute.gpu.compiler import placement_on
from rac_runtime.execute.gpu.device import CudaDevice
from rac_runtime.format.bundle import Bundle
from rac_runtime.format.plan import Plan


class Counter(TorchDispatchMode):
    """Of PyTorch's operations, but for those that only allocate memory or look at it another way."""

    count = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operation would import the compiler, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func.is_view:  # a reshape is one only where the layout allows
            first = result[0] if isinstance(result, list) else result
            self.count += first.untyped_storage().data_ptr() != args[0].untyped_storage().data_ptr()
        else:
            self.count += func is not torch.ops.aten.empty.memory_format
        return result


def operations(bundle: Bundle, plan: Plan) -> dict[str, int]:
    """By part. A generated kernel counts as one."""
    counter, counts = Counter(), {}
    with closing(CudaDevice()) as device, device:
        stream = device.stream()
        placement = placement_on(device, stream, 1)

        def counted(source: str) -> Kernel:
            assert placement.compile
            kernel = placement.compile(source)

            def launch(shape: tuple[int, ...], addresses: Sequence[int]) -> None:
                counter.count += 1
                kernel(shape, addresses)

            return launch

        addresses = {n: device.allocate(plan.size(n, 1), stream) for n in (*plan.tensors, *plan.thresholds)}
        for part in plan.parts:
            own = replace(placement, compile=counted if placement.compile else None)
            launch = engine_named("torch")(bundle, part, own).bind(buffers_of(plan, part, addresses, 1), 0)
            counter.count = 0
            with counter:
                launch()
                device.synchronize(stream)
            counts[part.name] = counter.count
    return counts
