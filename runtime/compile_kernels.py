"""Compiles the CUDA kernels to the PTX files that ship beside them. `make kernels` runs this.

It uses NVRTC 12.0, because a driver reads no PTX newer than itself.
"""

import ctypes
from importlib.metadata import distribution
from pathlib import Path

KERNELS = Path(__file__).parent / "rac_runtime" / "execute" / "gpu" / "kernels"


def to_ptx(source: Path) -> bytes:
    folder = Path(str(distribution("nvidia-cuda-nvrtc-cu12").locate_file("nvidia/cuda_nvrtc/lib")))
    nvrtc = ctypes.CDLL(str(folder / "libnvrtc.so.12"))
    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.read_bytes(), source.name.encode(), 0, None, None)
    options = (ctypes.c_char_p * 1)(b"--gpu-architecture=compute_70")
    failed = nvrtc.nvrtcCompileProgram(program, len(options), options)
    product = "ProgramLog" if failed else "PTX"
    getattr(nvrtc, f"nvrtcGet{product}Size")(program, ctypes.byref(size))
    text = ctypes.create_string_buffer(size.value)
    getattr(nvrtc, f"nvrtcGet{product}")(program, text)
    if failed:
        raise SystemExit(text.value.decode())
    # NVRTC adds unused constants to every module.
    return b"".join(line for line in text.value.splitlines(keepends=True) if b"_INTERNAL_" not in line)


if __name__ == "__main__":
    for path in KERNELS.glob("*.cu"):
        path.with_suffix(".ptx").write_bytes(to_ptx(path))
