"""On sysfs trees laid out as each board's are, with made-up readings."""

import sys
import time
from types import SimpleNamespace

import pytest

from rac_benchmarks.bench import machine
from rac_benchmarks.bench.energy import NoSensor, Sensor, find_sensor

I2C = "sys/bus/i2c/drivers"
RAPL = "sys/class/powercap/intel-rapl"


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{content}\n")


def hwmon(address, **watts):
    folder, files = f"{I2C}/ina3221/{address}/hwmon/hwmon{address[-1]}", {}
    for n, (label, value) in enumerate(watts.items(), start=1):
        files |= {f"in{n}_label": label, f"in{n}_input": 5000, f"curr{n}_input": int(200 * value)}
    files |= {"in7_label": "sum of shunt voltages", "in7_input": 999}
    return {f"{folder}/{name}": content for name, content in files.items()}


def iio(address, **watts):
    folder, files = f"{I2C}/ina3221x/{address}/iio:device0", {}
    for n, (label, value) in enumerate(watts.items()):
        files |= {f"{folder}/rail_name_{n}": label, f"{folder}/in_power{n}_input": int(1000 * value)}
    return files


THOR_RAILS = hwmon("2-0040", VDD_GPU=37, VDD_CPU_SOC_MSS=19, VIN_SYS_5V0=18)
BOARDS = {
    "Nano": (iio("6-0040", POM_5V_IN=4, POM_5V_GPU=1, POM_5V_CPU=2), 4),
    "Orin Nano": (hwmon("1-0040", VDD_IN=12, VDD_CPU_GPU_CV=5, VDD_SOC=3), 12),
    "AGX Xavier": (hwmon("1-0040", GPU=1, CPU=2, SOC=3) | hwmon("1-0041", CV=0, VDDRQ=1, SYS5V=4), 11),
    "AGX Orin": (
        hwmon("1-0040", VDD_GPU_SOC=5, VDD_CPU_CV=1, VIN_SYS_5V0=4)
        | hwmon("1-0041", NC=0, VDDQ_VDD2_1V8AO=2),
        10,
    ),
    "Thor": (THOR_RAILS | {f"{I2C}/ina238/2-0044/hwmon/hwmon5/power1_input": 87_000_000}, 87),
}


@pytest.mark.parametrize("board", BOARDS)
def test_each_board_s_total_counts_every_watt_once(board, tmp_path):
    files, watts = BOARDS[board]
    write(tmp_path, files)
    sensor = find_sensor(True, True, tmp_path)
    assert sensor.joules_between(sensor.read(), sensor.read(), 2.0) == pytest.approx(2 * watts)


def test_no_total_is_made_up(tmp_path):
    with pytest.raises(NoSensor, match="no power rail"):
        find_sensor(True, True, tmp_path)
    with pytest.raises(NoSensor, match="no RAPL"):
        find_sensor(False, False, tmp_path)
    write(tmp_path, THOR_RAILS | {f"{RAPL}/intel-rapl:0/name": "package-0"})
    with pytest.raises(NoSensor, match="VDD_GPU, VIN_SYS_5V0 add up to no known total"):
        find_sensor(True, True, tmp_path)
    with pytest.raises(NoSensor, match="root"):
        find_sensor(False, False, tmp_path)


def test_rapl_adds_the_packages_and_survives_a_wrap(tmp_path):
    def counters(*values):
        for number, (name, value) in enumerate(zip(("package-0", "package-1", "psys"), values, strict=True)):
            files = {"name": name, "energy_uj": value, "max_energy_range_uj": 10_000_000}
            write(tmp_path / RAPL / f"intel-rapl:{number}", files)

    counters(9_000_000, 0, 0)
    _, joules = find_sensor(False, False, tmp_path).measure(lambda: counters(1_000_000, 3_000_000, 7_000_000))
    assert joules == pytest.approx(5)


def test_a_failed_reading_is_passed_over_and_a_dead_sensor_gives_no_figure():
    readings = []

    def read():
        readings.append(len(readings))
        if len(readings) == 2:
            raise OSError("the bus is busy")
        return [float(len(readings))]

    def work():
        while len(readings) < 4:
            time.sleep(0.01)

    _, joules = Sensor("it", read, lambda a, b, _: b[0] - a[0]).measure(work)
    assert joules == len(readings) - 1
    with pytest.raises(NoSensor, match="reads zero"):
        Sensor("it", lambda: [0.0], lambda *_: 0).measure(lambda: time.sleep(0.2))


def test_nvml_is_asked_about_the_gpu_that_cuda_uses(simulation, monkeypatch):
    real = pytest.importorskip("pynvml")
    with simulation.running():
        with pytest.raises(NoSensor, match="NVML does not start"):
            find_sensor(True, False)
        millijoules = iter([0, 1000, 3500])
        functions = {
            "nvmlInit": lambda: None,
            "nvmlDeviceGetHandleByPciBusId": {"0000:01:00.0": "gpu"}.get,
            "nvmlDeviceGetTotalEnergyConsumption": lambda gpu: {"gpu": next(millijoules)}[gpu],
            "nvmlDeviceGetClockInfo": lambda gpu, clock: 900,
            "nvmlDeviceGetMaxClockInfo": lambda gpu, clock: 1980,
            "nvmlDeviceGetEnforcedPowerLimit": lambda gpu: 700_000,
        }
        assert all(hasattr(real, name) for name in functions)
        fake = SimpleNamespace(**functions, NVMLError=real.NVMLError, NVML_CLOCK_SM=real.NVML_CLOCK_SM)
        monkeypatch.setitem(sys.modules, "pynvml", fake)
        sensor, described = find_sensor(True, False), machine.describe_machine("cuda")
    assert sensor.joules_between(sensor.read(), sensor.read(), 1) == 2.5
    assert (described["gpu"], described["gpu clock"]) == ("Simulated GPU", "900 MHz of 1980")


def test_a_jetson_is_described_with_its_mode_and_clocks(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert set(machine.describe_jetson(tmp_path).values()) == {"unknown"}
    cpu, gpu = "sys/devices/system/cpu/cpu0/cpufreq", "sys/class/devfreq/17000000.gpu"
    files = {
        "sys/firmware/devicetree/base/model": "NVIDIA Jetson Orin Nano Developer Kit\0",
        "etc/nv_tegra_release": "# R36 (release), REVISION: 4.3, GCID: 1, BOARD: generic, EABI: aarch64",
        f"{cpu}/scaling_min_freq": 729600,
        f"{cpu}/scaling_max_freq": 1510400,
        f"{gpu}/min_freq": 624750000,
        f"{gpu}/max_freq": 624750000,
        "nvpmodel": "#!/bin/sh\necho 'NV Power Mode: 15W'; echo 0",
    }
    write(tmp_path, files)
    (tmp_path / "nvpmodel").chmod(0o755)
    assert machine.describe_jetson(tmp_path) == {
        "board": "NVIDIA Jetson Orin Nano Developer Kit",
        "jetpack": "6",
        "l4t": "36.4.3",
        "power mode": "15W",
        "cpu clock": "730 to 1510 MHz",
        "gpu clock": "fixed at 625 MHz",
    }


@pytest.mark.parametrize(
    ("files", "jetson"),
    [
        ({"proc/device-tree/compatible": "nvidia,p3768\0nvidia,tegra234"}, True),
        ({"etc/nv_tegra_release": "# R36 (release), REVISION: 4.3"}, True),
        ({"proc/device-tree/compatible": "raspberrypi,5-model-b"}, False),
        ({}, False),
    ],
)
def test_a_jetson_is_known_by_its_device_tree_or_its_release_file(tmp_path, files, jetson):
    write(tmp_path, files)
    assert machine.is_jetson(tmp_path) == jetson
