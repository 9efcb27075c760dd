"""ONNX Runtime, on the CPU or a CUDA stream."""

import os
import sys
from collections.abc import Mapping
from contextlib import redirect_stdout
from functools import partial
from typing import Any

import numpy as np

from rac_runtime.engines.base import Buffer, Launch, Placement, check_ends
from rac_runtime.errors import RacError, require, summary
from rac_runtime.format.bundle import Bundle, part_file
from rac_runtime.format.plan import Part

# From 1.29 it reports each process and model to Microsoft, unless told not to before it starts.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

CUDA = "CUDAExecutionProvider"
_CPU = "CPUExecutionProvider"
_FATAL_ONLY = 4  # it raises its errors too, and a host program's streams are not ours to write to
_BYTES = {"tensor(float)": 4, "tensor(float16)": 2}
# Each fixed batch size holds the weights again, so there are few: a batch is padded to the next.
_FIXED_BATCHES = (1, 8)
# As a share of the outputs' size. FP32 kernels differ by about 1e-6, and one layer in TF32 by 1e-5 to 4e-4.
_FP32_TOLERANCE = 2e-5


def onnx_engine(bundle: Bundle, part: Part, placement: Placement) -> "OnnxRuntimeEngine | OnnxCudaEngine":
    return (OnnxRuntimeEngine if placement.stream is None else OnnxCudaEngine)(bundle, part, placement)


class OnnxRuntimeEngine:
    capturable = False
    scratch_bytes = 0

    def __init__(self, bundle: Bundle, part: Part, placement: Placement) -> None:
        options = _options(placement.threads)
        if not placement.alone:
            # Each part has a pool of its own; one left spinning takes cores from the next part.
            options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self._part, self._session = part, _load(bundle, part, bundle.read_for_cpu(part), options, _CPU)

    def bind(self, buffers: Mapping[str, Buffer], scratch: int) -> Launch:
        return _bound(self._session, self._part, buffers, "cpu", require("onnxruntime").RunOptions())


class OnnxCudaEngine:
    """A session for each of a few batch sizes, since cuDNN's plans are rebuilt whenever a shape changes."""

    capturable = False  # it copies shapes up from host memory that a replay would find freed
    scratch_bytes = 0

    def __init__(self, bundle: Bundle, part: Part, placement: Placement) -> None:
        ort, manifest = require("onnxruntime"), bundle.manifest
        if CUDA not in ort.get_available_providers():
            raise RacError(
                "this onnxruntime has no CUDA provider: replace it with onnxruntime-gpu, "
                "which the [gpu] extra installs on Python 3.11 or later"
            )
        with redirect_stdout(sys.stderr):  # pip puts CUDA and cuDNN where the loader does not look
            ort.preload_dlls()
        self._run_options = ort.RunOptions()
        self._run_options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        self._part, self._thresholds = part, manifest.plan.thresholds.keys()
        narrow = manifest.precision != "fp32" and not (manifest.original and part in manifest.original.parts)
        # Without TF32 it shuns tensor cores altogether, and FP16 is for those.
        tensor_cores = narrow and manifest.precision == "fp16"
        provider = CUDA, {"user_compute_stream": str(placement.stream), "use_tf32": str(int(tensor_cores))}
        model, most = bundle.read(part_file(part, "onnx")), placement.max_batch
        self._sessions = {}
        for batch in sorted({min(size, most) for size in (*_FIXED_BATCHES, most)}):
            options = _options(threads=1)
            options.add_free_dimension_override_by_name("batch", batch)
            self._sessions[batch] = session = _load(bundle, part, model, options, provider)
            _check_on_gpu(session, part)
        if part.macs and not narrow:
            self._check_true_fp32(_load(bundle, part, model, _options(threads=1), _CPU))

    def bind(self, buffers: Mapping[str, Buffer], scratch: int) -> Launch:
        batch = min(size for size in self._sessions if size >= buffers[self._part.outputs[0]].shape[0])
        padded = {
            name: buffer if name in self._thresholds else buffer._replace(shape=(batch, *buffer.shape[1:]))
            for name, buffer in buffers.items()
        }
        return _bound(self._sessions[batch], self._part, padded, "cuda", self._run_options)

    def _check_true_fp32(self, on_cpu: Any) -> None:
        """Where cuDNN has no FP32 plan for a convolution, the provider retries in TF32 and says nothing."""
        random = np.random.default_rng(0)
        image = {
            end.name: random.integers(0, 256, (1, *end.shape[1:]), np.uint8)
            if "uint8" in end.type
            else random.random((1, *end.shape[1:]), np.float32)
            for end in on_cpu.get_inputs()
        }
        expected = on_cpu.run(None, image)
        for batch, session in self._sessions.items():
            images = {n: x if n in self._thresholds else x.repeat(batch, 0) for n, x in image.items()}
            for got, wanted in zip(session.run(None, images), expected, strict=True):
                if np.linalg.norm(got[:1] - wanted) > _FP32_TOLERANCE * np.linalg.norm(wanted).clip(1):
                    raise RacError(
                        f"ONNX Runtime computes part {self._part.name} in less than FP32 on this GPU: "
                        "set NVIDIA_TF32_OVERRIDE=0 before the program starts, or use the trt engine"
                    )


def _options(threads: int) -> Any:
    options = require("onnxruntime").SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = _FATAL_ONLY, threads
    return options


def _load(bundle: Bundle, part: Part, model: bytes, options: Any, provider: object) -> Any:
    ort = require("onnxruntime")
    try:
        session = ort.InferenceSession(model, options, providers=[provider], enable_fallback=0)
    except Exception as error:  # its error types share no base of their own
        raise RacError(f"ONNX Runtime cannot load part {part.name}: {summary(error)}") from error
    ends = session.get_inputs() + session.get_outputs()
    check_ends(bundle, part, {end.name: (end.shape, _BYTES.get(end.type, 1)) for end in ends})
    session._model_bytes = None  # a second copy of the weights, kept only to change providers
    return session


def _check_on_gpu(session: Any, part: Part) -> None:
    # It falls back to the CPU without a word when CUDA does not start.
    if CUDA not in session.get_providers():
        raise RacError("ONNX Runtime could not start its CUDA provider: check CUDA and cuDNN")
    # It would copy such an input once, when it is bound, and answer for those values ever after.
    if any(memory.name == "Cpu" for memory in session.get_input_memory_infos()):
        raise RacError(
            f"ONNX Runtime has no CUDA kernel for the start of part {part.name}: use the trt engine"
        )


def _bound(session: Any, part: Part, buffers: Mapping[str, Buffer], device: str, run_options: Any) -> Launch:
    binding = session.io_binding()
    # A part's CPU form keeps its 8-bit maps unsigned.
    unsigned = {end.name for end in session.get_inputs() + session.get_outputs() if "uint8" in end.type}
    for names, bind in ((part.inputs, binding.bind_input), (part.outputs, binding.bind_output)):
        for name in names:
            buffer = buffers[name]
            dtype = np.uint8 if name in unsigned else buffer.dtype.type
            bind(name, device, 0, dtype, buffer.shape, buffer.address)
    return partial(session.run_with_iobinding, binding, run_options)
