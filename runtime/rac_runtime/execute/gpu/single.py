"""One image at a time, with the least work for the host."""

from functools import partial

import numpy as np
from numpy.typing import NDArray

from rac_runtime.engines.base import Launch
from rac_runtime.execute.gpu.arrays import DeviceImages
from rac_runtime.execute.gpu.graphs import Recorder
from rac_runtime.execute.gpu.kernels import Kernels
from rac_runtime.execute.gpu.stages import Stages
from rac_runtime.format.plan import IMAGES
from rac_runtime.format.verdicts import ACTION
from rac_runtime.pixels.images import Pixels

_STAGE = 3


class SinglePath:
    """One graph for the whole plan if the recorder can branch; otherwise a launch and a wait per stage."""

    def __init__(self, stages: Stages, kernels: Kernels) -> None:
        self._stages, self._kernels, self._device = stages, kernels, stages.device
        self._image = self._device.pinned(*stages.plan.layout(IMAGES, 1))
        self._image_address = self._image.ctypes.data
        self._report: NDArray[np.float32] = self._device.pinned((_STAGE + 1,), np.float32)
        self._launches: list[Launch] = []

    def prepare(self, recorder: Recorder | None) -> None:
        starts = 1 if recorder and recorder.conditional else len(self._stages.plan.stages)
        works = [partial(self._queue_from, stage, recorder) for stage in range(starts)]
        self._launches = [recorder.record(self._stages.main, work) if recorder else work for work in works]

    def run(self, image: Pixels | DeviceImages) -> tuple[list[float], int]:
        device, main, source = self._device, self._stages.main, self._image_address
        if isinstance(image, DeviceImages):
            source = image.address
        else:
            self._image[:] = image
        device.copy(self._stages.addresses[IMAGES], source, self._image.nbytes, main)
        for launch in self._launches:
            launch()
            device.synchronize(main)
            report = self._report.tolist()
            if report[ACTION]:
                break
        return report[:_STAGE], int(report[_STAGE])

    def _queue_from(self, stage: int, recorder: Recorder | None) -> None:
        stages, verdict = self._stages, self._stages.verdicts(stage)
        stages.queue(stage, 1, recorder)
        self._kernels.once("report", stages.main, self._report.ctypes.data, verdict, stage)
        if recorder and recorder.conditional and stage + 1 < len(stages.plan.stages):
            rest = partial(self._queue_from, stage + 1, recorder)
            recorder.branch(stages.main, rest, "if_going_on", verdict)
