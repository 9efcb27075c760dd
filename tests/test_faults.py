"""Unreadable photos, kills, full disks and values that are not numbers, through the commands."""

import errno
import os
import shutil
import signal
import subprocess
import sys
from itertools import product

import numpy as np
import pytest
import torch

from rac_benchmarks.bench.cli import main as bench
from rac_benchmarks.bench.machine import installed_cpu_engines
from rac_benchmarks.demo import write_images
from rac_calibration.calibrate import calibrate
from rac_calibration.cli import main as calibrate_command
from rac_calibration.prepare.saved_steps import resumable
from rac_calibration.rac import RacPolicy
from rac_calibration.run import Run
from rac_export.cli import main as export_command
from rac_export.export import export
from rac_runtime import Classifier, Result
from rac_runtime.engines import engine_named
from rac_runtime.engines.base import Buffer, Placement
from rac_runtime.format.bundle import Bundle
from rac_training import loop
from rac_training.cli import main as train
from rac_training.models.weights import load_weights, read_record
from tests.conftest import MODEL
from tests.models import SmallNet
from tests.support import contents, error_of, invoke, labelled_files, succeeds

NO_EARLY_EXIT = {"delta": 1, "overrule": 1, "abstain": 0}
QUICK = ["--policy", "rac", "--layers", "3,5", "-k", 8, "--delta", 0.6]


@pytest.fixture
def photos(tmp_path):
    write_images(tmp_path / "photos", per_class=12)
    return tmp_path / "photos"


def test_one_unreadable_photo_is_reported_and_the_rest_are_used(photos, weights, bundle, tmp_path):
    for split in ("train", "test"):
        (photos / split / "bag" / "cut short.jpg").write_bytes(b"\xff\xd8\xff\xe0")
    model = ["--model", MODEL, "--data", photos]
    for command, arguments, reports in (
        (train, [*model, "--size", 16, "--epochs", 1, "-o", tmp_path / "w.safetensors"], 1),
        (
            calibrate_command,
            [*model, "--weights", weights, "--val", photos, *QUICK, "-o", tmp_path / "run"],
            2,
        ),
        (export_command, [bundle, "--val", photos / "test", "-o", tmp_path / "bundle"], 1),
        (bench, [bundle, "--data", photos, "--json", tmp_path / "bench.json"], 1),
    ):
        result = invoke(command, *arguments)
        errors = [line for line in result.stderr.splitlines() if line.startswith("Error")]
        assert (result.exit_code, len(errors)) == (3, reports), result.output
        assert all("cut short.jpg" in line for line in errors)
        assert arguments[-1].exists()
    assert Run.load(tmp_path / "run").comparison.images == 120
    assert '"images": 120' in (tmp_path / "bench.json").read_text()


@pytest.mark.parametrize("writes", [0, 2])
def test_a_full_disk_leaves_each_command_s_earlier_output_whole(
    photos, weights, run_folder, bundle, tmp_path, monkeypatch, writes
):
    out = tmp_path / "out"
    shutil.copytree(run_folder, out / "run")
    shutil.copytree(bundle, out / "bundle")
    shutil.copy(weights, out / "w.safetensors")
    before, model = contents(out), ["--model", MODEL, "--data", photos]
    for command, arguments in (
        (train, [*model, "--size", 16, "--epochs", 2, "-o", out / "w.safetensors"]),
        (calibrate_command, [*model, "--weights", weights, "--val", photos, *QUICK, "-o", out / "run"]),
        (export_command, [bundle, "--val", photos / "test", "-o", out / "bundle"]),
    ):
        room = iter(range(writes))

        def fsync(_, room=room):
            if next(room, None) is None:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        monkeypatch.setattr(os, "fsync", fsync)
        assert "No space left" in error_of(command, *arguments)
    assert {name: content for name, content in contents(out).items() if ".resume" not in str(name)} == before


KILLED_AT_A_CHECKPOINT = """
import os, signal
from rac_calibration.cli import main
from rac_training.loop import Checkpoint
save = Checkpoint.save
Checkpoint.save = lambda *arguments: save(*arguments) or os.kill(os.getpid(), signal.SIGKILL)
main()
"""


def test_a_killed_calibration_keeps_the_earlier_run_and_resumes(
    photos, weights, run_folder, tmp_path, monkeypatch
):
    arguments = ["--model", MODEL, "--weights", weights, "--data", photos, "--val", photos, *QUICK, "-o"]
    run = shutil.copytree(run_folder, tmp_path / "run")
    killed = subprocess.run([sys.executable, "-c", KILLED_AT_A_CHECKPOINT, *map(str, arguments), run])
    assert killed.returncode == -signal.SIGKILL
    assert contents(run) == contents(run_folder)

    succeeds(calibrate_command, *arguments, tmp_path / "unbroken")
    saved, save = [], loop.Checkpoint.save
    monkeypatch.setattr(loop.Checkpoint, "save", lambda *given: saved.append(given[0]) or save(*given))
    monkeypatch.setattr("rac_calibration.parts.relevance.propagate", None)
    assert "Resuming" in succeeds(calibrate_command, *arguments, run).stderr
    assert len(set(saved)) == 1, "only the second layer's bank is left to train"
    assert Run.load(run).manifest == Run.load(tmp_path / "unbroken").manifest
    assert sorted(path.name for path in tmp_path.iterdir()) == ["photos", "run", "unbroken"]


def test_front_nets_stopped_after_any_epoch_end_as_unbroken_ones(
    photos, weights, mac_costs, tmp_path, monkeypatch
):
    arguments = ["--model", MODEL, "--weights", weights, "--data", photos, "--val", photos]
    arguments += ["--cost-profile", mac_costs, "-o"]
    monkeypatch.setattr("rac_calibration.parts.teaching._MAX_EPOCHS", 2)
    monkeypatch.setattr("rac_calibration.parts.teaching._MAX_TUNING_EPOCHS", 2)
    monkeypatch.setattr("rac_calibration.auto.candidates._BANK_DEPTHS", ())
    monkeypatch.setattr("rac_calibration.auto.candidates._SPECIALISTS", 0)
    monkeypatch.setattr("rac_calibration.auto.candidates.tolerated", lambda *_: [])
    succeeds(calibrate_command, *arguments, tmp_path / "unbroken")
    save, stops = loop.Checkpoint.save, []

    def save_and_stop(checkpoint, model, optimiser, epochs_done):
        save(checkpoint, model, optimiser, epochs_done)
        kind = type(optimiser)
        if epochs_done == 1 and kind not in stops:
            stops.append(kind)
            raise KeyboardInterrupt

    monkeypatch.setattr("rac_calibration.prepare.saved_steps._SECONDS_BETWEEN_CHECKPOINTS", 0)
    monkeypatch.setattr(loop.Checkpoint, "save", save_and_stop)
    for _ in range(2):
        assert (
            "repeat the command to resume" in invoke(calibrate_command, *arguments, tmp_path / "run").stderr
        )
    succeeds(calibrate_command, *arguments, tmp_path / "run")
    assert len(stops) == 2
    assert Run.load(tmp_path / "run").files == Run.load(tmp_path / "unbroken").files


def test_two_calibrations_never_share_a_workspace(source, tmp_path):
    with resumable(tmp_path / "run.resume"):
        assert "another calibration" in error_of(calibrate_command, *source, "-o", tmp_path / "run")


class Fragile(SmallNet):
    """Divides by an image's contrast, which is 0 for a blank one. Engines' ReLUs and pools can hide that."""

    def forward(self, x):
        contrast = x.amax((2, 3), keepdim=True) - x.amin((2, 3), keepdim=True)
        return super().forward(x * (contrast / contrast))


@pytest.fixture(scope="module")
def fragile_run(weights, data):
    record, model = read_record(weights), Fragile()
    load_weights(model, weights)
    sets = (labelled_files(data / split, record.classes)[::4] for split in ("train", "test"))
    return calibrate(
        model,
        *sets,
        classes=record.classes,
        preprocessing=record.preprocessing,
        policy=RacPolicy((3, 5), 8, 0.0),
    )


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_nan_inside_a_model_gives_no_decision(fragile_run, images, tmp_path, precision):
    export(fragile_run, tmp_path / "bundle", precision=precision)
    batch = np.concatenate([np.full_like(images[:1], 99), images[:20]])
    assert Fragile().eval()(torch.zeros(1, 3, 16, 16)).isnan().all()
    for engine in installed_cpu_engines():
        for whole in (False, True):
            with Classifier(tmp_path / "bundle", engine=engine, whole=whole) as classifier:
                result = classifier.classify(batch)
            assert (result.decided[0], result.confidence[0]) == (False, 0), (engine, whole)
            assert 0 <= result.label[0] < 10
            assert result.decided[1:].mean() > 0.5


@pytest.mark.parametrize("engine", installed_cpu_engines())
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_the_auto_policy_s_gates_never_answer_on_such_scores(auto_bundle, engine, poison):
    stored = Bundle(auto_bundle)
    plan = stored.manifest.plan
    for gate, point in product((stage.parts[-1] for stage in plan.stages), [plan.defaults, NO_EARLY_EXIT]):
        arrays = {name: np.zeros(*plan.layout(name, 10)) for name in gate.inputs + gate.outputs}
        scores = [arrays[name] for name in gate.inputs if name in plan.tensors]
        for name in arrays.keys() & point:
            arrays[name][0] = point[name]
        for logits in scores:
            logits[:, 3] = 30
        scores[-1][range(9), range(9)] = poison
        buffers = {name: Buffer(a.ctypes.data, a.shape, a.dtype) for name, a in arrays.items()}
        engine_named(engine)(stored, gate, Placement(max_batch=10)).bind(buffers, 0)()
        result = Result.from_verdicts(arrays[gate.outputs[0]], np.zeros(10, np.int64))
        assert not result.decided[:9].any()
        assert result.confidence[:9].max() == 0 < result.confidence[9]
        assert np.isin(result.label, range(10)).all()
