"""What a benchmark ran on."""

import os
import platform
import re
import subprocess
from contextlib import closing, suppress
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path

from rac_benchmarks.bench.energy import NoSensor, nvml_gpu, text_of
from rac_runtime.engines import CPU_ENGINES, KNOWN_ENGINES
from rac_runtime.execute.gpu.device import CudaDevice, is_jetson

_PACKAGES = re.compile(
    r"rac.edge|numpy|onnxruntime(.gpu)?|openvino|tensorrt(.rtx)?|cuda.(bindings|python)|pycuda|torch", re.I
)
_JETPACK_OF_L4T = {32: "4", 35: "5", 36: "6", 38: "7", 39: "7"}
_GPU_CLOCKS = ("gpu-gpc-0", "*.gpu", "*.ga10b", "*.gv11b")


def describe_machine(device: str) -> dict[str, str]:
    found = re.search(r"model name\s*: (.+)", text_of(Path("/proc/cpuinfo")))
    description = {
        "cpu": found[1] if found else platform.machine(),
        "cores": str(os.cpu_count()),
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
    }
    if device != "cpu":
        with closing(CudaDevice()) as gpu:
            major, minor = divmod(gpu.driver_version // 10, 100)
            description |= {"gpu": gpu.identity().name, "cuda driver": f"{major}.{minor}"}
    if is_jetson():
        description |= describe_jetson()
    elif device != "cpu":
        description |= _nvml_clocks()
    return description | installed_versions()


def installed_cpu_engines() -> list[str]:
    return [name for name in CPU_ENGINES if find_spec(KNOWN_ENGINES[name].package)]


def installed_versions() -> dict[str, str]:
    """Where a package is there twice, the copy that Python would import."""
    found = ((d.name or "", d.version) for d in reversed(list(distributions())))
    return dict(sorted({n.lower().replace("_", "-"): v for n, v in found if _PACKAGES.fullmatch(n)}.items()))


def describe_jetson(root: Path = Path("/")) -> dict[str, str]:
    release = re.match(r"# R(\d+) .*?REVISION: ([\d.]+)", text_of(root / "etc/nv_tegra_release"))
    # The exact version is known only where the whole of JetPack was installed.
    jetpack = _output("dpkg-query", "--show", "--showformat=${Version}", "nvidia-jetpack")
    mode = re.search(r"NV Power Mode: *(.+)", _output("nvpmodel", "-q"))
    gpus = [folder for name in _GPU_CLOCKS for folder in (root / "sys/class/devfreq").glob(name)]
    description = {
        "board": text_of(root / "sys/firmware/devicetree/base/model"),
        "jetpack": jetpack or (release and _JETPACK_OF_L4T.get(int(release[1]))),
        "l4t": release and f"{release[1]}.{release[2]}",
        "power mode": mode and mode[1].strip(),
        "cpu clock": _clock(root / "sys/devices/system/cpu/cpu0/cpufreq", "scaling_", 1e3),
        "gpu clock": _clock(gpus[0], "", 1e6) if gpus else None,
    }
    return {key: value or "unknown" for key, value in description.items()}


def _clock(folder: Path, prefix: str, per_mhz: float) -> str | None:
    texts = [text_of(folder / f"{prefix}{bound}_freq") for bound in ("min", "max")]
    if not all(text.isdigit() for text in texts):
        return None
    low, high = (round(int(text) / per_mhz) for text in texts)
    return f"fixed at {high} MHz" if low == high else f"{low} to {high} MHz"


def _nvml_clocks() -> dict[str, str]:
    with suppress(NoSensor):
        nvml, gpu = nvml_gpu()
        with suppress(nvml.NVMLError):
            now = nvml.nvmlDeviceGetClockInfo(gpu, nvml.NVML_CLOCK_SM)
            most = nvml.nvmlDeviceGetMaxClockInfo(gpu, nvml.NVML_CLOCK_SM)
            limit = nvml.nvmlDeviceGetEnforcedPowerLimit(gpu) / 1000
            return {"power mode": f"limit {limit:.0f} W", "gpu clock": f"{now} MHz of {most}"}
    return {"power mode": "unknown", "gpu clock": "unknown"}


def _output(*command: str) -> str:
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(command, capture_output=True, text=True, timeout=10, check=True).stdout
    return ""
