"""The checks that need a GPU: the same decisions, the speed targets, and what a trace shows.

Usage: python benchmarks/gpu_checks.py -o FOLDER --data FOLDER --models FOLDER --work FOLDER
"""

import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

import click

from rac_benchmarks.bench import pixels_of, shuffled_samples
from rac_benchmarks.trace import chrome_trace, trace
from rac_export.tensorrt_build import installed_library
from rac_runtime import Classifier, RacError
from rac_runtime.bundle import Bundle
from rac_runtime.commands import PATH, choice, command
from rac_runtime.gpu.device import CudaDevice
from rac_runtime.gpu.executor import SCHEDULES
from rac_runtime.gpu.lanes import assign_lanes
from rac_runtime.storage import to_json, write_file
from workloads import Folders, folder_options, make, run_command

# Each is how many times better than the whole model, as one CUDA graph on the same engine.
_TARGETS = {
    "vgg16-cifar10": {"latency": 2, "throughput": 3, "energy": 2},
    "resnet56-cifar10": {"latency": 2, "energy": 2},
    "resnet18-imagenette": {"throughput": 2, "energy": 2},
}
_IMAGES = 4096
_TRACED_IMAGES = 200


class Finding(NamedTuple):
    passed: bool | None
    """None where there is no target."""
    text: str


def decisions(bundle: Path, test: Path) -> Iterator[Finding]:
    manifest = Bundle(bundle).manifest
    samples = shuffled_samples(test, manifest, _IMAGES)
    images = pixels_of(samples, manifest)
    with Classifier(bundle) as cpu:
        expected = cpu.classify(images)
    for schedule in SCHEDULES:
        try:
            for batch in (1, 64):
                with Classifier(bundle, "cuda", max_batch=batch, schedule=schedule) as gpu:
                    share = float(gpu.classify(images).same_decision(expected).mean())
                yield Finding(
                    share >= 0.999, f"{schedule}, batch {batch}: {share:.2%} of decisions are the CPU's"
                )
        except RacError as error:
            yield Finding(False, str(error))
            continue
        if not shutil.which("compute-sanitizer"):
            yield Finding(False, f"{schedule}: compute-sanitizer is not installed")
            continue
        # One image takes the single path, and the rest the pooled one.
        script = (
            "import sys; from rac_runtime import Classifier; _, bundle, schedule, *files = sys.argv\n"
            "with Classifier(bundle, 'cuda', max_batch=4, schedule=schedule) as c: "
            "c.classify(files); list(map(c.classify, files))"
        )
        files = [str(path) for path, _ in samples[:30]]
        line = [
            "compute-sanitizer",
            "--error-exitcode",
            "1",
            sys.executable,
            "-c",
            script,
            str(bundle),
            schedule,
        ]
        outcome = subprocess.run([*line, *files], capture_output=True, text=True)
        last = (outcome.stdout.strip().splitlines() or ["no output"])[-1].strip("= ")
        yield Finding(not outcome.returncode, f"{schedule}: compute-sanitizer says {last}")


def speed(bundle: Path, test: Path, targets: dict[str, int], stem: Path) -> Iterator[Finding]:
    reports = []
    for batch in (1, 64):
        path = Path(f"{stem}-batch{batch}.json")
        options = ["--device", "cuda", "--batch", batch, "--limit", _IMAGES, "--json", path]
        run_command("rac-bench", bundle, "--data", test, *options)
        reports.append(json.loads(path.read_text()))
    single, full = reports
    ours, whole = full["sustained"]["ours"], full["sustained"]["whole"]
    gains = {
        "latency": single["speed_up"],
        "throughput": ours["images_per_second"] / whole["images_per_second"],
        "energy": ours["millijoules_per_image"]
        and whole["millijoules_per_image"] / ours["millijoules_per_image"],
    }
    for name, gain in gains.items():
        figure = f"{gain:.2f}x better" if gain else full["energy_source"]
        passed = (gain or 0) >= targets[name] if name in targets else None
        yield Finding(passed, f"{name}: {figure}" + (f", target {targets[name]}x" if name in targets else ""))


def timeline(bundle: Path, test: Path, stem: Path) -> Iterator[Finding]:
    stored = Bundle(bundle)
    manifest, stages = stored.manifest, stored.manifest.plan.stages
    images = pixels_of(shuffled_samples(test, manifest, _TRACED_IMAGES), manifest)
    traces = trace(stored, images, manifest.engine, None, manifest.plan.defaults)
    write_file(Path(f"{stem}-trace.json"), to_json(chrome_trace(traces)))
    early = [image for image in traces if image.exit < len(stages) - 1]
    strays = sum(
        p.name in image.spans for image in early for stage in stages[image.exit + 1 :] for p in stage.parts
    )
    yield Finding(
        not strays if early else None, f"{strays} parts ran after the exits of {len(early)} early images"
    )
    if any(slot.lane for stage in stages for slot in assign_lanes(stage)):
        overlapping = sum(
            any(
                a.start_ns < b.end_ns and b.start_ns < a.end_ns
                for a, b in combinations(image.spans.values(), 2)
            )
            for image in traces
        )
        yield Finding(overlapping > 0, f"parts overlap on {overlapping} of {len(traces)} images")


@command
@partial(folder_options, required=False)
@click.option(
    "--also", type=(PATH, PATH), multiple=True, help="A run and its test images, with no speed target."
)
@click.option("--engine", type=choice("trt", "torch"), help="[default: trt where it is installed]")
@click.option("-o", "--output", type=PATH, required=True, help="For the findings, reports and traces.")
def main(also: tuple[tuple[Path, Path], ...], engine: str | None, output: Path, **folders: Path) -> None:
    """Check the reference workloads, if their folders are given, and any other runs."""
    CudaDevice().close()
    engine = engine or ("trt" if installed_library() else "torch")
    cases = {f"other{number}": pair for number, pair in enumerate(also)}
    if all(folders.values()):
        for name in _TARGETS:
            options, test, work = Folders(**folders).workload(name)
            make("rac-calibrate", work / "run", *options)
            cases[name] = work / "run", test
        options, test, work = Folders(**folders).workload("vgg16-cifar10")
        make("rac-calibrate", work / "rac", *options, "--policy", "rac")  # whose parts overlap
        cases["vgg16-cifar10-rac"] = work / "rac", test
    elif any(folders.values()) or not cases:
        raise RacError("give all of --data, --models and --work, or else --also")
    lines = (
        [] if all(folders.values()) else ["not run  the speed targets, which need the reference workloads"]
    )
    for name, (run, test) in cases.items():
        with tempfile.TemporaryDirectory() as scratch:
            bundle, stem = Path(scratch) / "bundle", output / name
            run_command("rac-export", run, "--engine", engine, "-o", bundle)
            for checks in (
                decisions(bundle, test),
                speed(bundle, test, _TARGETS.get(name, {}), stem),
                timeline(bundle, test, stem),
            ):
                for passed, text in checks:
                    lines.append(
                        f"{'' if passed is None else 'ok' if passed else 'FAILED':9}{name}, {engine}: {text}"
                    )
                    write_file(output / "gpu-checks.txt", "\n".join([*lines, ""]).encode())
    click.echo("\n".join(lines))
    if failed := sum(line.startswith("FAILED") for line in lines):
        raise RacError(f"{failed} of the checks failed")


if __name__ == "__main__":
    main()
