"""Fills gpu-kit/ on a machine with no GPU. `make gpu-kit` runs this."""

import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Mapping
from functools import partial
from importlib.metadata import distribution
from pathlib import Path

import click

from gpu_kit.packing import halved, key_of, pack
from gpu_kit.runner import ROOT
from gpu_kit.steps import ABOUT, BUNDLES, DECISIONS, FIXTURES, IMAGES, POLICIES
from rac_benchmarks.bench.samples import pixels_of, shuffled_samples
from rac_calibration.run import Run
from rac_export.export import export
from rac_runtime import Classifier, RacError
from rac_runtime.commands.base import PATH, choice, command
from rac_runtime.format.bundle import Bundle, pack_arrays
from rac_runtime.format.storage import scratch_beside, to_json
from workloads import TITLES, Folders, Workload, folder_options, make, run_command

KIT = ROOT / "gpu-kit"
LIMIT = 64 << 20
# For the packed bundles' other files, the decisions, and changes to the checkout while it is being mended.
_SPARE = 2 << 20
_IMAGE_COUNTS = range(200, 4097)
_POLICY_OPTIONS = {
    "auto": [],
    "rac": ["--policy", "rac"],
    "compound": ["--policy", "compound", "--unguarded"],
}
_PLATFORMS = ("manylinux_2_28_x86_64", "manylinux2014_x86_64")


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def checkout_size() -> int:
    files = (
        ROOT / name
        for name in _git("ls-files", "-z", "--cached", "--others", "--exclude-standard").split("\0")
    )
    return sum(path.stat().st_size for path in files if path.is_file())


def write_bundles(kit: Path, runs: Mapping[str, Run], test: Path, room: int) -> dict[str, object]:
    """The bundles, test images and the CPU's decisions, within `room` bytes. Returns what they are."""
    manifest = runs["auto"].manifest
    samples = shuffled_samples(test, manifest, _IMAGE_COUNTS[-1])
    tensors = (tensor for run in runs.values() for graph in run.graphs.values() for tensor in graph.buffers())
    weights = sum({key_of(tensor): tensor.nbytes for tensor in tensors}.values())
    halve = weights + sum(path.stat().st_size for path, _ in samples) > room
    with tempfile.TemporaryDirectory() as scratch:
        bundles = {policy: Path(scratch, policy) for policy in runs}
        for policy, run in runs.items():
            export(halved(run) if halve else run, bundles[policy], engine="torch")
        pack(bundles, kit / BUNDLES)
        room -= (kit / BUNDLES).stat().st_size
        with zipfile.ZipFile(kit / IMAGES, "w") as archive:
            for number, (path, label) in enumerate(samples):
                name = f"{manifest.classes[label]}/{number}{path.suffix}"
                if (room := room - path.stat().st_size - 2 * len(name) - 100) < 0:
                    if number < _IMAGE_COUNTS[0]:
                        raise RacError(
                            f"the weights leave room for only {number} images: choose another workload"
                        )
                    break
                archive.write(path, name)
        # In the order in which the steps will find them.
        shutil.unpack_archive(kit / IMAGES, unpacked := Path(scratch, "images"))
        images, decisions = pixels_of(shuffled_samples(unpacked, manifest, None), manifest), {}
        for policy, bundle in bundles.items():
            with Classifier(bundle) as cpu:
                decisions |= {
                    f"{policy}_{field}": v
                    for field, v in cpu.classify(images, prepared=True)._asdict().items()
                }
        (kit / DECISIONS).write_bytes(pack_arrays(**decisions))
        chosen_for = Bundle(bundles["auto"]).manifest.calibration.cost_profile.target
    return {"images": len(images), "weights rounded to FP16": halve, "parts chosen for": chosen_for}


def write_launcher(kit: Path) -> None:
    """With the project's metadata, for the torch engine's entry point, so that nothing need be installed."""
    shutil.copy(Path(__file__).with_name("run"), kit)
    project = distribution("rac-edge")
    (folder := kit / "metadata" / f"rac_edge-{project.version}.dist-info").mkdir(parents=True)
    (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: rac-edge\nVersion: {project.version}\n")
    (folder / "entry_points.txt").write_text(project.read_text("entry_points.txt") or "")


def _write_wheels(kit: Path, python: str, packages: str) -> None:
    options = ["--no-deps", "--only-binary", ":all:", "--python-version", python, "--dest", kit / "wheels"]
    _python(
        "pip", "download", "--quiet", *options, *(f"--platform={p}" for p in _PLATFORMS), *packages.split()
    )


def _write_fixtures(kit: Path) -> None:
    """The GPU tests' small trained models, so that none of the GPU's minutes go on training."""
    with tempfile.TemporaryDirectory() as work:
        _python(
            "pytest", "--quiet", "--work", work, "tests/export/test_torch_engine.py", "-k", "every_policy"
        )
        shutil.make_archive(str((kit / FIXTURES).with_suffix("")), "zip", work)


def _demo(work: Path) -> Workload:
    if not (work / "bundle").exists():
        run_command("rac-demo", "-o", work)
    return Workload(["--weights", work / "trunk.safetensors", "--data", work / "train"], work / "test", work)


def _runs(workload: Workload, cost_profile: Path | None) -> dict[str, Run]:
    folders = {policy: workload.work / ("run" if policy == "auto" else policy) for policy in POLICIES}
    for policy, folder in folders.items():
        if not folder.exists():
            make("rac-calibrate", folder, *workload.options, *_POLICY_OPTIONS[policy])
    if cost_profile:
        source, folders["auto"] = folders["auto"], workload.work / "run-for-gpu"
        run_command("rac-calibrate", "--from", source, "--cost-profile", cost_profile, "-o", folders["auto"])
    return {policy: Run.load(folder) for policy, folder in folders.items()}


def _python(module: str, *arguments: object) -> None:
    if subprocess.run([sys.executable, "-m", module, *map(str, arguments)], cwd=ROOT).returncode:
        raise RacError(f"{module} failed")


def _git(*arguments: str) -> str:
    return subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, text=True, check=True).stdout


@command
@partial(folder_options, required=False)
@click.option("--workload", type=choice(*TITLES), default="vgg16-cifar10", help="With --data and --models.")
@click.option("--cost-profile", type=PATH, help="A GPU's costs, for which to choose the auto bundle's parts.")
@click.option("--python", default="3.12", help="The GPU machine's version.")
@click.option("--lacks", default="beautifulsoup4 soupsieve msgspec", help="The packages that it lacks.")
def main(
    data: Path | None,
    models: Path | None,
    work: Path | None,
    workload: str,
    cost_profile: Path | None,
    python: str,
    lacks: str,
) -> None:
    """Fill gpu-kit/ from a reference workload, if its folders are given, or else from the demo."""
    if bool(data) != bool(models):
        raise RacError("give both --data and --models, or neither")
    if KIT.exists() and not (KIT / ABOUT).exists():
        raise RacError(f"{KIT} exists and is not a kit: move it")
    work = work or ROOT / "build" / "gpu-kit"
    chosen = Folders(data, models, work).workload(workload) if data and models else _demo(work / "demo")
    runs, checkout = _runs(chosen, cost_profile), checkout_size()
    with scratch_beside(KIT) as scratch:
        (kit := scratch / KIT.name).mkdir()
        write_launcher(kit)
        if lacks.split():
            _write_wheels(kit, python, lacks)
        _write_fixtures(kit)
        about = {
            "workload": TITLES[workload] if data else "the demo",
            "commit": _git("describe", "--always", "--dirty").strip(),
        }
        about |= write_bundles(kit, runs, chosen.test, LIMIT - _SPARE - checkout - size_of(kit))
        (kit / ABOUT).write_bytes(to_json(about))
        shutil.rmtree(KIT, ignore_errors=True)
        kit.rename(KIT)
    size = size_of(KIT)
    click.echo(
        f"Wrote {KIT}: {size / 2**20:.1f} MiB, and {(size + checkout) / 2**20:.1f} MiB with the checkout"
    )


if __name__ == "__main__":
    main()
