"""Compiles the kernels that export generates, with NVRTC."""

import math
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

from rac_runtime.engines.base import Kernel, Placement
from rac_runtime.engines.fused import KERNEL
from rac_runtime.errors import RacError, log, require, summary
from rac_runtime.execute.gpu.device import CudaDevice
from rac_runtime.execute.gpu.kernels import Kernels


def placement_on(device: CudaDevice, stream: int, max_batch: int) -> Placement:
    gpu = device.identity()
    target = f"sm_{gpu.compute_capability.replace('.', '')}"
    compile = partial(_load, device, stream, target) if _can_compile(target) else None
    return Placement(stream, gpu, max_batch=max_batch, compile=compile)


@cache
def _can_compile(target: str) -> bool:
    try:
        machine_code("", target)
    except RacError as error:
        log.warning("Gates take many launches in place of one, since %s", error)
        return False
    return True


def _load(device: CudaDevice, stream: int, target: str, source: str) -> Kernel:
    kernels = Kernels(device, machine_code(source, target))

    def launch(shape: tuple[int, ...], addresses: Sequence[int]) -> None:
        kernels.per_pixel(KERNEL, stream, shape[0], math.prod(shape[1:]), *addresses)

    return launch


@cache
def machine_code(source: str, target: str) -> bytes:
    """Not PTX, which a driver older than this NVRTC would refuse."""
    nvrtc = require("cuda.bindings.nvrtc")
    try:
        _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"fused.cu", 0, [], [])
    except RuntimeError as error:
        raise RacError(f"NVRTC did not load: {summary(error)}") from error
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, 1, [f"--gpu-architecture={target}".encode()])
        if status:
            lines = _fetch(nvrtc, program, "ProgramLog").decode().strip("\0").splitlines()
            cause = next((line for line in lines if "error" in line), status.name)
            raise RacError(f"NVRTC cannot compile for {target}: {cause}")
        return _fetch(nvrtc, program, "CUBIN")
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _fetch(nvrtc: Any, program: Any, product: str) -> bytes:
    _, size = getattr(nvrtc, f"nvrtcGet{product}Size")(program)
    content = bytearray(size)
    getattr(nvrtc, f"nvrtcGet{product}")(program, content)
    return bytes(content)
