"""Runs the kit's steps, each in a process of its own. It needs only Python's own library."""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from contextlib import suppress
from importlib.metadata import distributions
from pathlib import Path

from gpu_kit.archive import (
    ARCHIVE,
    ENDING,
    LOG,
    OUTPUT,
    REHEARSAL,
    STEPS,
    Files,
    Finding,
    findings_in,
    read_archive,
    write_results,
)

ROOT = Path(__file__).resolve().parents[2]
_SOURCES = ("runtime", "training", "calibration", "export", "benchmarks", ".")


def environment(kit: Path, site: Path, rehearse: bool) -> dict[str, str]:
    """The checkout's own code, the machine's packages, and the kit's wheels where the machine lacks them."""
    site.mkdir()
    for wheel in (kit / "wheels").glob("*.whl"):
        if not any(distributions(name=wheel.name.partition("-")[0])):
            with zipfile.ZipFile(wheel) as content:
                content.extractall(site)
    if rehearse:  # every process needs the simulated driver, the benchmark's workers too
        (site / "sitecustomize.py").write_text("import tests.simulation.rehearsal\n")
    paths = [*(ROOT / name for name in _SOURCES), kit / "metadata", site, os.environ.get("PYTHONPATH")]
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, filter(None, paths))),
        "PYTHONUNBUFFERED": "1",
    }


def run_step(line: list[object], folder: Path, seconds: float, variables: dict[str, str]) -> Files:
    folder.mkdir()
    began = time.monotonic()
    with (folder / OUTPUT).open("wb") as output:
        process = subprocess.Popen(
            list(map(str, line)),
            cwd=ROOT,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            preexec_fn=os.setpgrp,
        )
        try:
            status = process.wait(max(0, seconds))
            ending = Finding(not status, f"ended with status {status} after {time.monotonic() - began:.0f} s")
        except subprocess.TimeoutExpired:
            ending = Finding(False, f"stopped at its time limit of {seconds:.0f} s")
        finally:  # with its children, which would keep the GPU busy
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    return {path.name: path.read_bytes() for path in folder.iterdir()} | {ENDING: json.dumps(ending).encode()}


def run_kit(kit: Path, output: Path, only: list[str], rehearse: bool) -> bool:
    """Whether all passed. The results are written after each step, so that a stop loses only one."""
    mark, passed, deadline = REHEARSAL * rehearse, True, time.monotonic()
    output.mkdir(parents=True, exist_ok=True)
    earlier = output / f"{mark}{ARCHIVE}"
    results = read_archive(earlier) if only and earlier.exists() else {}
    chosen = {name: seconds for name, seconds in STEPS.items() if name in ("setup", *(only or STEPS))}
    stretch = sum(STEPS.values()) / sum(chosen.values())
    with tempfile.TemporaryDirectory(prefix="gpu-kit-") as scratch:
        variables = environment(kit, Path(scratch, "site"), rehearse)
        for step, seconds in chosen.items():
            deadline += stretch * seconds
            folder = Path(scratch, f"{step}-results")
            line = [sys.executable, "-m", "gpu_kit.steps", step, kit, scratch, folder, mark]
            results[mark + step] = files = run_step(line, folder, deadline - time.monotonic(), variables)
            write_results(output, results, mark)
            findings = findings_in(files)
            print(f"== {mark}{step}", *(finding.line(rehearse) for finding in findings), sep="\n", flush=True)
            passed &= all(finding.passed is not False for finding in findings)
            if not findings[-1].passed:
                print(*files[OUTPUT].decode(errors="replace").splitlines()[-15:], sep="\n", flush=True)
    print(f"{'All passed' if passed else 'SOME FAILED'}. Wrote {output / (mark + LOG)} and {earlier}")
    return passed


def main() -> None:
    parser = argparse.ArgumentParser("gpu-kit/run", description="Run every check that needs a GPU.")
    parser.add_argument("output", type=Path, help="the folder for the log and the archive")
    parser.add_argument("--kit", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--only", choices=STEPS, action="append", default=[], help="repeat this step")
    parser.add_argument("--rehearse", action="store_true", help="on the CPU and a simulated driver")
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        sys.exit(not run_kit(**vars(parser.parse_args())))
    except (OSError, zipfile.BadZipFile) as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
