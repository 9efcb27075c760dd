"""What a benchmark ran on."""

import os
import platform
import re
from contextlib import closing
from importlib.metadata import distributions
from pathlib import Path

from rac_runtime.gpu.device import CudaDevice

_CPU_INFO = Path("/proc/cpuinfo")
_PACKAGES = re.compile(r"rac.edge|numpy|onnxruntime(.gpu)?|tensorrt(.rtx)?|cuda.bindings|torch")


def describe_machine(device: str) -> dict[str, str]:
    found = re.search(r"model name\s*: (.+)", _CPU_INFO.read_text()) if _CPU_INFO.exists() else None
    description = {
        "cpu": found[1] if found else platform.machine(),
        "cores": str(os.cpu_count()),
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
    }
    if device != "cpu":
        with closing(CudaDevice()) as gpu:
            description["gpu"] = gpu.name()
    versions = {d.name: d.version for d in distributions() if _PACKAGES.fullmatch(d.name or "")}
    return description | dict(sorted(versions.items()))
