"""A plan's buffers and engines on the GPU, and the queueing of one stage on its streams."""

from collections.abc import Sequence

from rac_runtime.engines.base import Engine, EngineFactory, Launch, buffers_of
from rac_runtime.execute.gpu.compiler import placement_on
from rac_runtime.execute.gpu.device import CudaDevice
from rac_runtime.execute.gpu.graphs import Recorder
from rac_runtime.execute.gpu.lanes import assign_lanes
from rac_runtime.format.bundle import Bundle
from rac_runtime.format.plan import Plan

_LEAST_SCRATCH = 256


class Stages:
    """Every stage starts and ends on the `main` stream, so work queued there before and after is in order."""

    def __init__(self, plan: Plan, device: CudaDevice, batches: Sequence[int]) -> None:
        self.plan, self.device, self.batches = plan, device, batches
        self._slots = [assign_lanes(stage) for stage in plan.stages]
        self._streams = [device.stream() for _ in {slot.lane for slots in self._slots for slot in slots}]
        self.main = self._streams[0]
        self._began = device.event()
        self._done = [{i: device.event() for slot in slots for i in slot.after} for slots in self._slots]
        self.addresses = {
            name: device.allocate(plan.size(name, max(batches)), self.main)
            for name in (*plan.tensors, *plan.thresholds)
        }
        self._engines: dict[str, Engine] = {}
        self._launches: dict[tuple[str, int], Launch] = {}

    def load(self, bundle: Bundle, engine: EngineFactory) -> None:
        """Binds each part at each batch size and runs it once, as engines need before a capture."""
        plan, device = self.plan, self.device
        placements = [placement_on(device, stream, max(self.batches)) for stream in self._streams]
        lanes = {
            part.name: slot.lane
            for stage, slots in zip(plan.stages, self._slots, strict=True)
            for part, slot in zip(stage.parts, slots, strict=True)
        }
        for part in plan.parts:
            self._engines[part.name] = engine(bundle, part, placements[lanes[part.name]])
        # Parts on one stream never overlap, so they share their activation memory.
        sizes = [_LEAST_SCRATCH] * len(self._streams)
        for name, lane in lanes.items():
            sizes[lane] = max(sizes[lane], self._engines[name].scratch_bytes)
        scratch = [device.allocate(size, self.main) for size in sizes]
        for batch in self.batches:
            for part in plan.parts:
                buffers = buffers_of(plan, part, self.addresses, batch)
                self._launches[part.name, batch] = self._engines[part.name].bind(
                    buffers, scratch[lanes[part.name]]
                )
            for stage in range(len(plan.stages)):
                self.queue(stage, batch)
            device.synchronize(self.main)

    @property
    def capturable(self) -> bool:
        return all(engine.capturable for engine in self._engines.values())

    def verdicts(self, stage: int) -> int:
        return self.addresses[self.plan.stages[stage].verdict]

    def queue(self, stage: int, batch: int, recorder: Recorder | None = None) -> None:
        """With no conditional nodes a part runs, enabled or not: asking the host would take longer."""
        device, done = self.device, self._done[stage]
        if done:
            device.record(self._began, self.main)
        for position, part in enumerate(self.plan.stages[stage].parts):
            slot, launch = self._slots[stage][position], self._launches[part.name, batch]
            stream = self._streams[slot.lane]
            if slot.lane and not slot.after:
                device.wait(stream, self._began)
            for earlier in slot.after:
                device.wait(stream, done[earlier])
            if part.enabled_by and recorder and recorder.conditional:
                recorder.branch(stream, launch, "if_any_enabled", self.addresses[part.enabled_by], batch)
            else:
                launch()
            if position in done:
                device.record(done[position], stream)

    def unload(self) -> None:
        self._launches.clear()
        self._engines.clear()
