"""A folder to resume from serves one calibration at a time, and loses nothing that another wrote."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from rac_calibration.prepare.saved_steps import SavedSteps, fresh_files, locked, resumable
from rac_runtime import RacError
from tests.support import contents


def save_a_step(workspace, job):
    progress = SavedSteps(workspace, job)
    progress.tensors("step", lambda: {"value": torch.ones(1)})
    progress.path("maps").mkdir()
    return progress.path("step").parent


def test_another_job_s_steps_and_a_user_s_files_outlast_a_finished_job(tmp_path, caplog):
    other = save_a_step(tmp_path, b"other")
    notes = [tmp_path / name / "notes.txt" for name in ("", "rac-calibrate-pixels", "rac-calibrate-job-mine")]
    for path in (*notes, SavedSteps(tmp_path, b"ours").path().with_name("notes.txt")):
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    before = contents(tmp_path)
    with resumable(tmp_path), locked(tmp_path), fresh_files(tmp_path, ["training"]) as paths:
        paths["training"].write_text("pixels")
        save_a_step(tmp_path, b"ours")
    assert contents(tmp_path) == before
    assert f"{other} is from another model or other images" in caplog.text


def test_a_finished_job_leaves_nothing_even_after_a_kill(tmp_path):
    workspace = tmp_path / "run.resume"
    job = save_a_step(workspace, b"ours")
    (job / f".{next(job.glob('*.safetensors')).name}.partial-a_1").mkdir()
    (workspace / "rac-calibrate-pixels").mkdir()
    (workspace / "rac-calibrate-pixels/training").write_text("half")
    with resumable(workspace), fresh_files(workspace, ["training"]) as paths:
        assert not paths["training"].exists()
        assert SavedSteps(workspace, b"ours").tensors("step", None) == {"value": 1}
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("first", [locked, resumable])
@pytest.mark.parametrize("second", [locked, resumable])
def test_a_second_calibration_is_kept_out(tmp_path, first, second):
    def enter():
        with second(tmp_path / "steps"):
            pass

    with first(tmp_path / "steps"), ThreadPoolExecutor(1) as elsewhere:
        for _ in range(2):
            with pytest.raises(RacError, match="another calibration is using"):
                elsewhere.submit(enter).result()
    enter()
