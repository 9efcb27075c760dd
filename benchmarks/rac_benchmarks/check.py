"""rac-check: is this installation sound, and does it give the right answers on this hardware?"""

import tempfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import click

from rac_benchmarks.bench.machine import describe_machine, installed_cpu_engines, installed_versions
from rac_export.checks.verifier import verify
from rac_export.convert.tensorrt_build import installed_library, too_old
from rac_export.export import export
from rac_runtime import Classifier, RacError
from rac_runtime.commands.base import PATH, choice, command
from rac_runtime.engines import ENGINES, runs_on
from rac_runtime.engines.onnxruntime import CUDA
from rac_runtime.errors import printable, require, summary
from rac_runtime.execute.gpu.device import CudaDevice, is_jetson
from rac_runtime.execute.gpu.executor import SCHEDULES
from rac_runtime.format.bundle import Bundle

SELF_TEST = Path(__file__).parent / "data" / "self-test"


def conflicts(versions: dict[str, str], jetson: bool) -> Iterator[str]:
    if {"onnxruntime", "onnxruntime-gpu"} <= versions.keys():
        yield "onnxruntime and onnxruntime-gpu overwrite each other: uninstall both, then install one"
    if "tensorrt" in versions and too_old(versions["tensorrt"]):
        yield f"TensorRT {versions['tensorrt']} is too old: it takes 10.3, which came with JetPack 6.1"
    if jetson and "tensorrt" not in versions:
        yield "TensorRT is not visible: it takes python3-libnvinfer, and a venv with --system-site-packages"


class _Findings:
    def __init__(self) -> None:
        self.failures = 0

    def say(self, outcome: str, text: str) -> None:
        self.failures += outcome == "FAILED"
        click.echo(f"{outcome:8}{printable(text)}")

    def engine(self, bundle: Path, engine: str, schedule: str | None = None) -> None:
        subject = f"{engine} on the GPU, {schedule} schedule" if schedule else f"{engine} on the CPU"
        try:
            verify(Bundle(bundle), engine, bool(schedule), schedule)
        except (RacError, RuntimeError) as error:
            self.say("FAILED", f"{subject}: {summary(error)}")
        else:
            self.say("ok", f"{subject}: gives the reference results")

    def gpu_engine(self, bundle: Path, engine: str, scratch: Path) -> None:
        """Under the fastest schedule that it allows, and every slower one."""
        try:
            if engine == "trt" and not Bundle(bundle).manifest.tensorrt:
                export(bundle, scratch / "bundle", engine="trt", max_batch=4)
                bundle = scratch / "bundle"
            with Classifier(bundle, "cuda", engine=engine, max_batch=1) as classifier:
                fastest = SCHEDULES.index(classifier.schedule)
        except (RacError, RuntimeError) as error:
            self.say("FAILED", f"{engine} on the GPU: {summary(error)}")
            return
        for schedule in SCHEDULES[:fastest]:
            self.say("absent", f"{engine} on the GPU, {schedule} schedule")
        for schedule in SCHEDULES[fastest:]:
            self.engine(bundle, engine, schedule)


@command
@click.argument("bundle", type=PATH, default=SELF_TEST, metavar="[BUNDLE]")
@click.option(
    "--device", type=choice("cpu", "cuda", "jetson"), help="Fail without it.  [default: what is there]"
)
def main(bundle: Path, device: str | None) -> None:
    """Check the installation, and run BUNDLE, or a tiny built-in one, on every engine and schedule."""
    stored, findings, gpu, providers = Bundle(bundle), _Findings(), False, []
    if device == "jetson" and not is_jetson():
        findings.say("FAILED", "this machine is not a Jetson")
    if device != "cpu":
        try:
            with closing(CudaDevice()):
                gpu = True
        except RacError as error:
            findings.say("FAILED" if device or is_jetson() else "absent", str(error))
    for name, value in describe_machine("cuda" if gpu else "cpu").items():
        findings.say("", f"{name}: {value}")
    for conflict in conflicts(installed_versions(), is_jetson() and device != "cpu"):
        findings.say("FAILED", conflict)
    cpu_engines = installed_cpu_engines()
    if "onnx" in cpu_engines:
        try:
            providers = require("onnxruntime").get_available_providers()
            findings.say("", f"onnxruntime providers: {', '.join(providers)}")
        except RacError as error:  # as when it was built for another NumPy
            findings.say("FAILED", str(error))
    for engine in cpu_engines:
        findings.engine(bundle, engine)
    # A bundle has parts for any other engine only if it was exported for that one.
    usable = {stored.manifest.engine: True, "trt": bool(installed_library()), "onnx": CUDA in providers}
    gpu_engines = [name for name in ENGINES if gpu and runs_on(name, "gpu") and usable.get(name)]
    with tempfile.TemporaryDirectory(prefix="rac-check-") as scratch:
        for engine in gpu_engines:
            findings.gpu_engine(bundle, engine, Path(scratch))
    if gpu and not gpu_engines:
        findings.say(
            "FAILED" if device else "absent", "no engine for the GPU: install TensorRT or onnxruntime-gpu"
        )
    if not cpu_engines and not gpu_engines:
        findings.say("FAILED", "no engine: install rac-edge with the [onnxruntime] extra")
    if findings.failures:
        raise RacError(f"{findings.failures} of the checks failed")
