"""Records queued work as a CUDA graph, with branches that the GPU takes by itself."""

from functools import partial

from rac_runtime.engines.base import Launch
from rac_runtime.errors import RacError, summary
from rac_runtime.execute.gpu.device import CudaDevice
from rac_runtime.execute.gpu.kernels import Kernels

_CONDITIONAL_NODES_SINCE = 12040


class Recorder:
    """`conditional` says whether recorded work may call `branch`."""

    def __init__(self, device: CudaDevice, conditional: bool) -> None:
        if conditional and device.driver_version < _CONDITIONAL_NODES_SINCE:
            raise RacError("conditional nodes need a driver for CUDA 12.4 or later")
        self.conditional = conditional
        self._device, self._driver = device, device.driver
        self._kernels = Kernels(device, "branches") if conditional else None
        self._condition_set, self._follows_a_condition = device.event(), False
        self._bodies: list[tuple[int, int, Launch]] = []
        # The host program's other threads, and finalisers on this one, stay free to call CUDA.
        self._mode = self._driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED

    def record(self, stream: int, work: Launch) -> Launch:
        """A call that launches on `stream` all that `work` queues there, and on streams that join it."""
        device, self._bodies = self._device, []
        device.call("cuStreamBeginCapture", stream, self._mode)
        graph = self._capture(stream, work)
        while self._bodies:
            body, lane, inner = self._bodies.pop()
            device.call("cuStreamBeginCaptureToGraph", lane, body, None, None, 0, self._mode)
            self._capture(lane, inner)
        # Only now ours to destroy: the driver disposes of a graph whose capture has failed.
        device.own(graph, "cuGraphDestroy")
        executable = device.acquire("cuGraphInstantiate", "cuGraphExecDestroy", graph, 0)
        device.call("cuGraphUpload", executable, stream)
        handles = self._driver.CUgraphExec(executable), self._driver.CUstream(stream)
        return partial(device.call, "cuGraphLaunch", *handles)

    def branch(self, stream: int, body: Launch, condition: str, *arguments: int) -> None:
        """What `body` queues on `stream` will run only if the kernel `condition` says so."""
        assert self._kernels is not None
        device, driver = self._device, self._driver
        graph = device.call("cuStreamGetCaptureInfo", stream)[2]
        handle = device.call("cuGraphConditionalHandleCreate", graph, device.context, 0, 0)
        if self._follows_a_condition:  # CUDA forbids setting conditions concurrently
            device.wait(stream, self._condition_set)
        self._kernels.once(condition, stream, int(handle), *arguments)
        device.record(self._condition_set, stream)
        self._follows_a_condition = True

        parameters = driver.CUgraphNodeParams()
        parameters.type = driver.CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL
        parameters.conditional.handle = handle
        parameters.conditional.type = driver.CUgraphConditionalNodeType.CU_GRAPH_COND_TYPE_IF
        parameters.conditional.size = 1
        parameters.conditional.ctx = device.context
        before = device.call("cuStreamGetCaptureInfo", stream)[3]
        edges = (None,) if driver.CUDA_VERSION >= 13000 else ()  # an argument that CUDA 13 added
        node = device.call("cuGraphAddNode", graph, before, *edges, len(before), parameters)
        replace = int(driver.CUstreamUpdateCaptureDependencies_flags.CU_STREAM_SET_CAPTURE_DEPENDENCIES)
        device.call("cuStreamUpdateCaptureDependencies", stream, [node], *edges, 1, replace)
        # Filled once this capture has ended, when the same streams are free to record it.
        self._bodies.append((int(parameters.conditional.phGraph_out[0]), stream, body))

    def _capture(self, stream: int, work: Launch) -> int:
        self._follows_a_condition = False
        try:
            work()
        except BaseException as error:
            self._driver.cuStreamEndCapture(stream)
            if isinstance(error, RuntimeError):  # as other libraries report a call that a capture forbids
                raise RacError(summary(error)) from error
            raise
        return int(self._device.call("cuStreamEndCapture", stream))
