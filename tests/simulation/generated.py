"""Generated kernels on the host. NVRTC still compiles each one, and the host then runs the same source."""

import ctypes
import re
import subprocess
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

_MARK = b"host kernel "
_sources = []


class HostKernel(NamedTuple):
    parameters: int
    run: Callable
    """Takes the grid's columns and rows, the threads of a block, and the arguments."""


@cache
def on_host(source, warp=1):
    """With a warp above 1, its threads are real ones, which shuffle through memory."""
    count = re.search(r"void fused\((.*?)\)", source)[1].count("*")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.cu").write_text(source)
        arguments = ",".join(f"Pointer{{a[{i}]}}" for i in range(count))
        flags = ["-shared", "-fPIC", "-pthread", f"-I{folder}", f"-DWARP={warp}", f"-DARGUMENTS={arguments}"]
        library = Path(folder, "kernel.so")
        subprocess.run(["g++", *flags, Path(__file__).with_suffix(".cpp"), "-o", library], check=True)
        return HostKernel(count, ctypes.CDLL(library).run_grid)


def noted(machine_code):
    def stand_in(source, target):
        assert machine_code(source, target).startswith(b"\x7fELF")
        _sources.append(source)
        return b"%s%d\0" % (_MARK, len(_sources) - 1)

    return stand_in


def loaded_at(address):
    code = ctypes.string_at(address)
    return on_host(_sources[int(code.removeprefix(_MARK))]) if code.startswith(_MARK) else None
