"""Energy, from whichever sensor the machine has. Nothing is ever estimated."""

import math
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from rac_runtime import RacError
from rac_runtime.errors import require, summary
from rac_runtime.execute.gpu.device import CudaDevice

Value = TypeVar("Value")
_SECONDS_BETWEEN_READINGS = 0.05
# The rails that add up to a board's whole draw, of which the first set present counts. Any other rail
# lies inside these.
_TOTALS = (
    ("VIN",),  # Thor
    ("VDD_IN",),  # Orin Nano, Orin NX, Xavier NX
    ("POM_5V_IN",),  # Nano
    ("VDD_GPU_SOC", "VDD_CPU_CV", "VIN_SYS_5V0"),  # AGX Orin
    ("GPU", "CPU", "SOC", "CV", "VDDRQ", "SYS5V"),  # AGX Xavier
)


class NoSensor(RacError):
    """Says why there is no figure."""


class Sensor(NamedTuple):
    name: str
    read: Callable[[], list[float]]
    """Raises OSError when a reading fails."""
    joules_between: Callable[[list[float], list[float], float], float]
    """From two readings and the seconds between them."""

    def measure(self, work: Callable[[], Value]) -> tuple[Value, float]:
        """What `work` returns, and the joules used while it ran."""
        readings: list[tuple[float, list[float]]] = []
        finished = threading.Event()

        def take() -> None:
            with suppress(OSError):  # a single reading on the I2C bus may fail
                readings.append((time.perf_counter(), self.read()))

        def keep_taking() -> None:
            while not finished.wait(_SECONDS_BETWEEN_READINGS):
                take()

        reader, began = threading.Thread(target=keep_taking), time.perf_counter()
        take()
        reader.start()
        try:
            value = work()
        finally:
            finished.set()
            reader.join()
        take()
        if len(readings) < 2 or readings[-1][0] - readings[0][0] < 0.9 * (time.perf_counter() - began):
            raise NoSensor(f"{self.name} could not be read throughout")
        joules = sum(self.joules_between(a, b, then - first) for (first, a), (then, b) in pairwise(readings))
        if joules <= 0:
            raise NoSensor(f"{self.name} reads zero")
        return value, joules


def find_sensor(on_gpu: bool, on_jetson: bool, root: Path = Path("/")) -> Sensor:
    return _jetson_rails(root) if on_jetson else _nvml() if on_gpu else _rapl(root)


def _jetson_rails(root: Path) -> Sensor:
    drivers = root / "sys/bus/i2c/drivers"
    rails: dict[str, tuple[float, list[Path]]] = {}  # watts are the factor times the files' numbers
    for label in drivers.glob("ina3221/*/hwmon/hwmon*/in[1-3]_label"):
        files = [label.with_name(f"{kind}{label.name[2]}_input") for kind in ("in", "curr")]
        rails[text_of(label)] = 1e-6, files
    for label in drivers.glob("ina3221x/*/iio:device*/rail_name_[0-2]"):
        rails[text_of(label)] = 1e-3, [label.with_name(f"in_power{label.name[-1]}_input")]
    for power in drivers.glob("ina238/*/hwmon/hwmon*/power1_input"):
        rails["VIN"] = 1e-6, [power]
    total = next((names for names in _TOTALS if rails.keys() >= set(names)), None)
    if total is None:
        found = ", ".join(sorted(rails.keys() - {"NC", ""}))
        raise NoSensor(
            f"the rails {found} add up to no known total" if found else "no power rail can be read"
        )

    def read() -> list[float]:
        return [factor * math.prod(map(_number, files)) for factor, files in (rails[name] for name in total)]

    return Sensor(f"the board's {' + '.join(total)}", read, lambda a, b, seconds: seconds * sum(a + b) / 2)


def _rapl(root: Path) -> Sensor:
    zones = sorted((root / "sys/class/powercap/intel-rapl").glob("intel-rapl:*"))
    packages = [zone for zone in zones if text_of(zone / "name").startswith("package")]  # psys contains these
    if not packages:
        raise NoSensor("this CPU shows no RAPL counter")
    try:
        ranges = [_number(zone / "max_energy_range_uj") for zone in packages]
        _read_all(zone / "energy_uj" for zone in packages)
    except OSError as error:
        raise NoSensor("the RAPL counters cannot be read, which usually takes root") from error

    def joules(before: list[float], after: list[float], _seconds: float) -> float:
        return sum((b - a) % wrap for a, b, wrap in zip(before, after, ranges, strict=True)) / 1e6

    return Sensor(
        "the CPU packages' RAPL counters", lambda: _read_all(z / "energy_uj" for z in packages), joules
    )


def nvml_gpu() -> tuple[Any, Any]:
    """The library, and its handle for the GPU that CUDA numbers first."""
    try:
        nvml = require("pynvml")
    except RacError as error:
        raise NoSensor(str(error)) from error
    with closing(CudaDevice()) as device:
        bus_id = device.bus_id()
    try:
        nvml.nvmlInit()
        return nvml, nvml.nvmlDeviceGetHandleByPciBusId(bus_id)
    except nvml.NVMLError as error:
        raise NoSensor(f"NVML does not start: {summary(error)}") from error


def _nvml() -> Sensor:
    nvml, gpu = nvml_gpu()

    def read() -> list[float]:
        try:
            return [nvml.nvmlDeviceGetTotalEnergyConsumption(gpu)]
        except nvml.NVMLError as error:
            raise OSError(summary(error)) from error

    try:
        read()
    except OSError as error:
        raise NoSensor(f"NVML has no energy counter for this GPU: {error}") from error
    return Sensor("the GPU's NVML counter", read, lambda a, b, _: (b[0] - a[0]) / 1e3)


def _read_all(paths: Iterable[Path]) -> list[float]:
    return list(map(_number, paths))


def _number(path: Path) -> float:
    try:
        return float(path.read_text())
    except ValueError as error:
        raise OSError(f"{path} holds no number") from error


def text_of(path: Path) -> str:
    """Empty where a system file is absent or closed to this user."""
    with suppress(OSError):
        return path.read_text().strip("\0\n ")
    return ""
