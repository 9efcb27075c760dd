import json
import os
import shutil
import subprocess
import sys
import zipfile

import pytest

import tables
from gpu_kit import build, publish, runner
from gpu_kit.archive import REHEARSAL, STEPS, findings_in, read_archive, write_results
from gpu_kit.packing import unpack
from gpu_kit.steps import ABOUT, BUNDLES
from rac_calibration.run import Run
from rac_runtime.format.bundle import Bundle
from tests.support import error_of, succeeds

REHEARSED = ("decisions", "trace", "sanitizer")


@pytest.fixture(scope="module")
def rehearsal(simulation, auto_folder, run_folder, compound_folder, data, tmp_path_factory):
    """A kit with too little room for whole weights, and what its quicker steps leave."""
    output = tmp_path_factory.mktemp("output")
    runs = {"auto": auto_folder, "rac": run_folder, "compound": compound_folder}
    checkout = tmp_path_factory.mktemp("checkout")
    (checkout / "benchmarks").symlink_to(runner.ROOT / "benchmarks")
    (kit := checkout / "gpu-kit").mkdir()
    build.write_launcher(kit)
    about = build.write_bundles(kit, {n: Run.load(path) for n, path in runs.items()}, data / "test", 800_000)
    (kit / ABOUT).write_text(json.dumps(about | {"workload": "a test"}))
    line = [kit / "run", output, "--rehearse", *(f"--only={step}" for step in REHEARSED)]
    ended = subprocess.run(line, env=os.environ | {"PYTHON": sys.executable}, capture_output=True, text=True)
    assert not ended.returncode, ended.stdout + ended.stderr
    return kit, output


def test_a_rehearsal_passes_is_marked_and_is_never_published(rehearsal, tmp_path, monkeypatch):
    kit, output = rehearsal
    assert json.loads((kit / ABOUT).read_text())["weights rounded to FP16"]
    assert build.size_of(kit) < 850_000
    archive, log = (output / f"{REHEARSAL}gpu-kit.{suffix}" for suffix in ("zip", "log"))
    assert sorted(output.iterdir()) == [log, archive]
    summary = log.read_text("utf-8").partition("\n\n== what")[0].splitlines()[2:]
    assert all(line.startswith(("rehearsal", "== rehearsal")) for line in summary)
    assert sum("40 of 40 decisions" in line for line in summary) == 3 * 3 * 2
    assert "from a rehearsal" in error_of(publish.main, archive)

    # With the marks taken off, and a speed step that ran out of time, it stands for a real archive.
    steps = {name.removeprefix(REHEARSAL): files for name, files in read_archive(archive).items()}
    steps["speed"] = {"output.txt": b"", "ending.json": b'[false, "stopped at its time limit of 9 s"]'}
    write_results(tmp_path, steps, "")
    for name in ("README.md", "docs", "benchmarks/results"):
        (shutil.copytree if "." not in name else shutil.copy)(runner.ROOT / name, tmp_path / name)
    for module in (publish, tables):
        monkeypatch.setattr(module, "RESULTS", tmp_path / "benchmarks/results")
    monkeypatch.setattr(tables, "HERE", tmp_path / "benchmarks")
    succeeds(publish.main, tmp_path / "gpu-kit.zip")
    table = (tmp_path / "docs/gpu.md").read_text("utf-8").partition("<!-- table: gpu -->")[2]
    for row in (
        "| decisions | passed | auto, conditional: 40 of 40",
        "| speed | FAILED | stopped",
        "| costs | not run",
    ):
        assert row in table

    unpack(kit / BUNDLES, tmp_path / "bundles")
    weights = sum(
        part.weights for name in build.POLICIES for part in Bundle(tmp_path / "bundles" / name).manifest.parts
    )
    assert zipfile.ZipFile(kit / BUNDLES).getinfo("weights.safetensors").file_size < 2 * weights


def test_a_step_that_fails_or_hangs_stops_no_other_and_can_be_repeated(tmp_path, monkeypatch, capsys):
    programs = {"speed": "import time; time.sleep(60)", "trace": "raise SystemExit('broken')"}
    run_step = runner.run_step

    def stand_in(line, folder, seconds, variables):
        step = line[3]
        line = [sys.executable, "-c", programs.get(step, "")]
        return run_step(line, folder, 0.2 if step == "speed" else seconds, variables)

    def failed():
        steps = read_archive(tmp_path / "out/gpu-kit.zip")
        assert list(steps) == list(STEPS)
        return [step for step, files in steps.items() if not findings_in(files)[-1].passed]

    monkeypatch.setattr(runner, "run_step", stand_in)
    assert not runner.run_kit(tmp_path, tmp_path / "out", [], rehearse=False)
    assert failed() == ["speed", "trace"] and "broken" in capsys.readouterr().out
    del programs["trace"]
    assert runner.run_kit(tmp_path, tmp_path / "out", ["trace"], rehearse=False)
    assert failed() == ["speed"]
    assert "records no GPU" in error_of(publish.main, tmp_path / "out/gpu-kit.zip")
    assert sum(STEPS.values()) < 9 * 60
