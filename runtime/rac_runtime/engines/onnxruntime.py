"""ONNX Runtime, on the CPU or a CUDA stream."""

import os
import sys
from collections.abc import Mapping
from contextlib import redirect_stdout
from functools import partial
from typing import Any

import numpy as np

from rac_runtime.bundle import Bundle, part_file
from rac_runtime.engines.base import Buffer, Launch, Placement, check_ends
from rac_runtime.errors import RacError, require, summary
from rac_runtime.plan import Part

# From 1.29 it reports each process and model to Microsoft, unless told not to before it starts.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

_CUDA = "CUDAExecutionProvider"
_FATAL_ONLY = 4  # it raises its errors too, and a host program's streams are not ours to write to
_BYTES = {"tensor(float)": 4, "tensor(float16)": 2}


class OnnxRuntimeEngine:
    capturable = False  # it copies shapes up from host memory that a replay would find freed
    scratch_bytes = 0

    def __init__(self, bundle: Bundle, part: Part, placement: Placement) -> None:
        ort = require("onnxruntime")
        options = ort.SessionOptions()
        options.log_severity_level = _FATAL_ONLY
        options.intra_op_num_threads = placement.threads
        if not placement.alone:
            # Each part has a pool of its own; one left spinning takes cores from the next part.
            options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self._part = part
        self._device = "cpu" if placement.stream is None else "cuda"
        self._run_options = ort.RunOptions()
        provider: Any = "CPUExecutionProvider"
        if placement.stream is not None:
            if _CUDA not in ort.get_available_providers():
                raise RacError(
                    "this onnxruntime has no CUDA provider: replace it with onnxruntime-gpu (the [gpu] extra)"
                )
            with redirect_stdout(sys.stderr):  # pip puts CUDA and cuDNN where the loader does not look
                ort.preload_dlls()
            provider = (_CUDA, {"user_compute_stream": str(placement.stream), "use_tf32": "0"})
            self._run_options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        model = (
            bundle.read_for_cpu(part) if placement.stream is None else bundle.read(part_file(part, "onnx"))
        )
        try:
            self._session = ort.InferenceSession(model, options, providers=[provider], enable_fallback=0)
        except Exception as error:  # its error types share no base of their own
            raise RacError(f"ONNX Runtime cannot load part {part.name}: {summary(error)}") from error
        ends = self._session.get_inputs() + self._session.get_outputs()
        check_ends(bundle, part, {end.name: (end.shape, _BYTES.get(end.type, 1)) for end in ends})
        self._session._model_bytes = None  # a second copy of the weights, kept only to change providers
        # It falls back to the CPU without a word when CUDA does not start.
        if placement.stream is not None and _CUDA not in self._session.get_providers():
            raise RacError("ONNX Runtime could not start its CUDA provider: check CUDA and cuDNN")
        # It would copy such an input once, when it is bound, and answer for those values ever after.
        if placement.stream is not None and any(
            m.name == "Cpu" for m in self._session.get_input_memory_infos()
        ):
            raise RacError(
                f"ONNX Runtime has no CUDA kernel for the start of part {part.name}: use the trt engine"
            )

    def bind(self, buffers: Mapping[str, Buffer], scratch: int) -> Launch:
        session, binding = self._session, self._session.io_binding()
        # A part's CPU form keeps its 8-bit maps unsigned.
        unsigned = {end.name for end in session.get_inputs() + session.get_outputs() if "uint8" in end.type}
        for names, bind in (
            (self._part.inputs, binding.bind_input),
            (self._part.outputs, binding.bind_output),
        ):
            for name in names:
                buffer = buffers[name]
                dtype = np.uint8 if name in unsigned else buffer.dtype.type
                bind(name, self._device, 0, dtype, buffer.shape, buffer.address)
        return partial(self._session.run_with_iobinding, binding, self._run_options)
