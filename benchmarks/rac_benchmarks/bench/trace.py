"""When each part runs on the GPU, by the GPU's own clock."""

from collections.abc import Mapping
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from rac_runtime.engines import engine_named
from rac_runtime.engines.base import Buffer, Engine, Launch, Placement
from rac_runtime.execute.gpu.device import CudaDevice
from rac_runtime.execute.gpu.executor import GpuExecutor
from rac_runtime.execute.gpu.kernels import Kernels
from rac_runtime.format.bundle import Bundle
from rac_runtime.format.plan import Part
from rac_runtime.pixels.images import Pixels


class Span(NamedTuple):
    stream: int
    start_ns: int
    end_ns: int


class ImageTrace(NamedTuple):
    exit: int
    spans: dict[str, Span]
    """By part, for those that ran."""


class _Stamped:
    """An engine between two kernels that note the time, which a graph skips or runs along with it."""

    def __init__(self, engine: Engine, kernels: Kernels, stream: int, clock: int) -> None:
        self._engine, self._kernels, self._stream, self._clock = engine, kernels, stream, clock
        self.capturable, self.scratch_bytes = engine.capturable, engine.scratch_bytes

    def bind(self, buffers: Mapping[str, Buffer], scratch: int) -> Launch:
        run = self._engine.bind(buffers, scratch)
        self.capturable = self._engine.capturable

        def launch() -> None:
            self._kernels.once("stamp", self._stream, self._clock)
            run()
            self._kernels.once("stamp", self._stream, self._clock + 8)

        return launch


def trace(
    bundle: Bundle, images: Pixels, engine: str, schedule: str | None, thresholds: Mapping[str, float]
) -> list[ImageTrace]:
    """Each image on its own."""
    plan, streams = bundle.manifest.plan, dict[str, int]()
    with closing(CudaDevice()) as device:
        with device:
            kernels = Kernels(device, "rows")
            clocks = dict(zip(plan.parts, device.pinned((len(plan.parts), 2), np.uint64), strict=True))

        def stamped(stored: Bundle, part: Part, placement: Placement) -> Engine:
            stream = streams[part.name] = placement.stream or 0
            return _Stamped(
                engine_named(engine)(stored, part, placement), kernels, stream, clocks[part].ctypes.data
            )

        traces = []
        with closing(GpuExecutor(bundle, plan, stamped, 1, schedule)) as executor:
            for name, value in thresholds.items():
                executor.set_threshold(name, value)
            for image in images:
                for clock in clocks.values():
                    clock[:] = 0
                _, stage = executor.run_one(image[None])
                ran = {part.name: clock.tolist() for part, clock in clocks.items() if clock[0]}
                traces.append(ImageTrace(stage, {name: Span(streams[name], *ran[name]) for name in ran}))
    return traces


def chrome_trace(traces: list[ImageTrace]) -> dict[str, Any]:
    """As Perfetto and chrome://tracing read it, with a row for each stream."""
    spans = [
        (number, name, span) for number, image in enumerate(traces) for name, span in image.spans.items()
    ]
    origin, streams = min(span.start_ns for *_, span in spans), sorted({span.stream for *_, span in spans})
    events = [
        {
            "name": name,
            "ph": "X",
            "pid": 0,
            "tid": streams.index(span.stream),
            "ts": (span.start_ns - origin) / 1e3,
            "dur": (span.end_ns - span.start_ns) / 1e3,
            "args": {"image": number, "exit": traces[number].exit},
        }
        for number, name, span in spans
    ]
    return {"traceEvents": events}
