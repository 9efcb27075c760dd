"""The CUDA driver's functions as C sees them: every argument is an integer or an address."""

import ctypes
import itertools
import random
import re
import threading
from collections import Counter
from functools import partial

import numpy as np
from cuda.bindings import driver as bindings

from tests.simulation import generated
from tests.simulation.timeline import Graph, Position, Refused, Task, Timeline, ancestors

PRIMARY = 0xC0
LEGACY_STREAM = 1


def put(address, value, kind=ctypes.c_uint64):
    kind.from_address(address).value = value


def put_text(address, text):
    ctypes.memmove(address, text + b"\0", len(text) + 1)


def low(word):
    """A 32-bit argument leaves the rest of its register undefined."""
    return word & 0xFFFFFFFF


class SimulatedDriver:
    def __init__(self, library, seed=0, version=bindings.CUDA_VERSION):
        self.library, self.version, self.name = library, version, b"Simulated GPU"
        self.attributes = {
            "COMPUTE_CAPABILITY_MAJOR": 8,
            "COMPUTE_CAPABILITY_MINOR": 7,
            "MULTIPROCESSOR_COUNT": 8,
        }
        self.timeline = Timeline(random.Random(seed))
        self.calls, self.faults, self.refusals = Counter(), [], {}
        self.objects, self._handles = {LEGACY_STREAM: Position()}, itertools.count(0x1000, 0x10)
        self.blocks, self.pinned, self.foreign = {}, set(), set()
        self.conditions, self.bytes_to_host = {}, 0
        self._within_work = False
        self._contexts, self._kept, self._setters = threading.local(), [], []

    def call(self, name, arguments, version):
        self.calls[name] += 1
        self._abi = version
        try:
            if name in self.refusals:
                raise Refused(self.refusals[name])
            if not self.stack and not re.match("cuInit|cuDriver|cuDevice|cuCtxPush", name):
                raise AssertionError(f"{name} was called with no current context")
            getattr(self, name)(*arguments)
        except Refused as refusal:
            return getattr(bindings.CUresult, f"CUDA_ERROR_{refusal}").value
        except Exception as error:
            self.faults.append(error)
            return bindings.CUresult.CUDA_ERROR_UNKNOWN.value
        return 0

    @property
    def stack(self):
        return vars(self._contexts).setdefault("stack", [])

    def queue(self, stream, run):
        if self._within_work:
            run()
        else:
            self.timeline.add(self.objects[stream or LEGACY_STREAM], run)

    def queue_as_one(self, stream, work):
        """For host code that computes as it goes: the kernels that it launches run there and then."""

        def run():
            self._within_work = True
            self.stack.append(PRIMARY)
            try:
                work()
            finally:
                self._within_work = False
                self.stack.pop()

        self.queue(stream, run)

    def new(self, thing):
        handle = next(self._handles)
        self.objects[handle] = thing
        return handle

    def handle_of(self, thing):
        return next((handle for handle, known in self.objects.items() if known is thing), None) or self.new(
            thing
        )

    def allocate(self, size):
        block = np.full(size + 512, 0xFF, np.uint8)  # reads as NaN until written
        start = -block.ctypes.data % 256
        self.blocks[block.ctypes.data + start] = block[start : start + size]
        return block.ctypes.data + start

    def block_of(self, address, size=1):
        found = [at for at, block in self.blocks.items() if at <= address <= at + len(block) - size]
        assert found, f"{size} bytes at {address:#x} lie in no allocation"
        return found[0]

    def _destroy(self, handle, *_):
        del self.objects[handle]

    def _free(self, address, *_):
        assert not self.timeline.pending, "memory was freed under queued work"
        block = self.blocks[address]
        beyond = block.base[address - block.base.ctypes.data + len(block) :]
        assert (beyond == 0xFF).all(), "something wrote past the end of an allocation"
        del self.blocks[address]

    cuStreamDestroy = cuEventDestroy = cuModuleUnload = cuGraphDestroy = cuGraphExecDestroy = _destroy
    cuMemFree = cuMemFreeHost = _free

    def cuInit(self, *_):
        pass

    def cuDriverGetVersion(self, out, *_):
        put(out, self.version, ctypes.c_int)

    def cuDeviceGet(self, out, ordinal, *_):
        put(out, low(ordinal), ctypes.c_int)

    def cuDeviceGetName(self, out, *_):
        put_text(out, self.name)

    def cuDeviceGetPCIBusId(self, out, *_):
        put_text(out, b"0000:01:00.0")

    def cuDeviceGetAttribute(self, out, attribute, *_):
        name = bindings.CUdevice_attribute(low(attribute)).name.removeprefix("CU_DEVICE_ATTRIBUTE_")
        put(out, self.attributes[name], ctypes.c_int)

    def cuDevicePrimaryCtxRetain(self, out, *_):
        put(out, PRIMARY)

    def cuCtxPushCurrent(self, context, *_):
        assert context == PRIMARY
        self.stack.append(context)

    def cuCtxPopCurrent(self, out, *_):
        put(out, self.stack.pop())

    def cuPointerGetAttribute(self, out, attribute, address, *_):
        assert low(attribute) == bindings.CUpointer_attribute.CU_POINTER_ATTRIBUTE_CONTEXT
        if not any(at <= address < at + len(block) for at, block in self.blocks.items()):
            raise Refused("INVALID_VALUE")
        put(out, PRIMARY + 16 * (self.block_of(address) in self.foreign))

    def cuMemAlloc(self, out, size, *_):
        assert size
        put(out, self.allocate(size))

    def cuMemHostAlloc(self, out, size, *_):
        address = self.allocate(size)
        self.pinned.add(address)
        put(out, address)

    def cuMemcpyAsync(self, target, source, size, stream, *_):
        self.block_of(source, size)
        self.bytes_to_host += size * (self.block_of(target, size) in self.pinned)
        self.queue(stream, lambda: ctypes.memmove(target, source, size))

    def cuMemsetD8Async(self, target, value, count, stream, *_):
        self.block_of(target, count)
        self.queue(stream, lambda: ctypes.memset(target, value & 0xFF, count))

    def cuMemsetD32Async(self, target, value, count, stream, *_):
        assert count == 1
        self.block_of(target, 4)
        self.queue(stream, lambda: put(target, low(value), ctypes.c_uint32))

    def cuStreamCreate(self, out, *_):
        put(out, self.new(Position()))

    cuEventCreate = cuStreamCreate

    def cuEventRecord(self, event, stream, *_):
        vars(self.objects[event]).update(vars(self.objects[stream or LEGACY_STREAM]))

    def cuStreamWaitEvent(self, stream, event, *_):
        self.timeline.wait(self.objects[stream], self.objects[event])

    def cuStreamSynchronize(self, handle, *_):
        self.timeline.finish(self.objects[handle])

    cuEventSynchronize = cuStreamSynchronize

    def cuModuleLoadData(self, out, code, *_):
        put(out, self.new(generated.loaded_at(code) or ctypes.string_at(code).decode()))

    def cuModuleGetFunction(self, out, module, name, *_):
        name, module = ctypes.string_at(name).decode(), self.objects[module]
        if isinstance(module, generated.HostKernel):
            self._kept.append((name, module.parameters, module.run))
        else:
            parameters = re.search(rf"\.entry {name}\((.*?)\)", module, re.DOTALL)[1]
            assert parameters.count(".param .u64") == parameters.count(".param ")
            run = partial(self.library.run_grid, getattr(self.library, name))
            self._kept.append((name, parameters.count(".param "), run))
        put(out, len(self._kept))

    def cuLaunchKernel(self, function, columns, rows, _z, threads, _y, _tz, _shared, stream, parameters, *_):
        name, count, run = self._kept[function - 1]
        places = (ctypes.c_uint64 * count).from_address(parameters)
        values = (ctypes.c_uint64 * max(5, count))(*(ctypes.c_uint64.from_address(p).value for p in places))
        shape = low(columns), low(rows), low(threads)
        assert min(shape) > 0
        self.queue(stream, lambda: run(*shape, values))
        if name.startswith("if_"):
            position = self.objects[stream]
            others = {node for node in self._setters if node in position.capture.nodes}
            assert others <= ancestors(position.last), "two conditions may be set at once"
            self._setters += position.last

    def cuStreamBeginCapture(self, stream, *_):
        self.timeline.begin_capture(self.objects[stream], Graph())

    def cuStreamBeginCaptureToGraph(self, stream, graph, before, _edges, count, *_):
        assert not before and not count
        self.timeline.begin_capture(self.objects[stream], self.objects[graph])

    def cuStreamEndCapture(self, stream, out, *_):
        put(out, self.handle_of(self.timeline.end_capture(self.objects[stream])))

    def cuStreamGetCaptureInfo(self, stream, status, _id, graph, nodes, *rest):
        position, count = self.objects[stream], rest[self._abi >= 12030]
        put(status, 1, ctypes.c_int)
        put(graph, self.handle_of(position.capture))
        self._nodes = (ctypes.c_uint64 * len(position.last))(*map(self.handle_of, position.last))
        put(nodes, ctypes.addressof(self._nodes))
        if self._abi >= 12030:
            self._edges = (ctypes.c_uint64 * len(position.last))()
            put(rest[0], ctypes.addressof(self._edges))
        put(count, len(position.last))

    def cuGraphConditionalHandleCreate(self, out, graph, context, *_):
        assert context == PRIMARY
        handle = next(self._handles)
        self.objects[graph].conditions.add(handle)
        put(out, handle)

    def cuGraphAddNode(self, out, graph, before, *rest):
        count, address = rest[self._abi >= 12030 :][:2]
        parameters = bindings.CUgraphNodeParams(address)
        assert parameters.type == bindings.CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL
        # As cuda.h lays it out, after the node's type: handle, type and size, bodies, context.
        fields = (ctypes.c_uint64 * 4).from_address(address + 16)
        handle, body = fields[0], Graph()
        assert (fields[1], fields[3]) == (1 << 32, PRIMARY), "an IF with one body, in the primary context"
        self.objects[graph].conditions.remove(handle)
        self._kept.append(ctypes.c_uint64(self.new(body)))
        fields[2] = ctypes.addressof(self._kept[-1])
        node = Task(
            lambda: self.conditions.pop(handle) and body.run(self.timeline.random), self._tasks(before, count)
        )
        self.objects[graph].nodes.append(node)
        put(out, self.new(node))

    def cuStreamUpdateCaptureDependencies(self, stream, nodes, *rest):
        count, flags = rest[self._abi >= 12030 :][:2]
        assert low(flags) == 1
        self.objects[stream].last = self._tasks(nodes, count)

    def cuGraphInstantiateWithFlags(self, out, graph, *_):
        assert not self.objects[graph].conditions, "a condition belongs to no node"
        put(out, self.new((self.objects[graph],)))

    def cuGraphUpload(self, executable, stream, *_):
        assert self.objects[executable] and not self.objects[stream].capture

    def cuGraphLaunch(self, executable, stream, *_):
        (graph,) = self.objects[executable]
        self.queue(stream, lambda: graph.run(self.timeline.random))

    def _tasks(self, address, count):
        return frozenset(self.objects[handle] for handle in (ctypes.c_uint64 * count).from_address(address))
