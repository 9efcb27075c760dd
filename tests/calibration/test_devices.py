"""What runs on the job's device and what stays on the CPU. The device is simulated, so CUDA is not tested."""

from contextlib import nullcontext, suppress
from dataclasses import replace
from itertools import cycle

import pytest
import torch

from rac_calibration.auto import candidates
from rac_calibration.calibrate import calibrate
from rac_calibration.cli import main
from rac_calibration.compound import CompoundPolicy
from rac_calibration.graph.operations import Graph
from rac_calibration.parts import banks, teaching
from rac_calibration.prepare import saved_steps
from rac_calibration.prepare.inputs import read_inputs
from rac_calibration.prepare.job import prepared_job
from rac_calibration.prepare.saved_steps import SavedSteps
from rac_calibration.rac import FittedBanks
from rac_runtime import RacError
from rac_training import loop
from tests.conftest import MODEL
from tests.simulation.other_device import OTHER, other_device
from tests.support import error_of

ROUNDING = {"atol": 0.01, "rtol": 0}  # PyTorch splits some operations differently on each device


@pytest.fixture(scope="module")
def job(data, weights, tmp_path_factory):
    given = read_inputs(model=MODEL, weights=weights, data=data / "train")
    sets = given.training[::10], given.validation[::3], ()
    folder = tmp_path_factory.mktemp("job")
    with prepared_job(given.model, *sets, given.classes, given.preprocessing, 0, folder) as job:
        yield job


@pytest.fixture(autouse=True)
def brief_training(monkeypatch):
    for module, name, value in (
        (banks, "_MIN_STEPS", 1),
        (banks, "_EPOCHS", 2),
        (banks, "_MIN_BATCHES", 2),
        (teaching, "_MAX_EPOCHS", 2),
        (teaching, "_MAX_TUNING_EPOCHS", 2),
        (teaching, "_MIN_BATCHES", 2),
        (candidates, "_BANK_DEPTHS", (0.7,)),
        (candidates, "_SPECIALISTS", 1),
    ):
        monkeypatch.setattr(module, name, value)


def pool_logits(job):
    pool = candidates.train_pool(job, None)
    assert {candidate.kind for candidate in pool.candidates} == {"front", "specialist", "bank"}
    assert any("fine-tuned" in candidate.description for candidate in pool.candidates)
    return pool.logits


def bank_logits(job):
    fitted = FittedBanks(job, [job.trunk.layers[4], job.trunk.layers[6]], [4, 8])
    return [bank.logits for k in (4, 8) for bank in fitted.group([4, 6], k)]


def compound_confidences(job):
    return torch.as_tensor(CompoundPolicy(1, unguarded=True).design(job).result.confidence)


def outcome(policy, job, device, folder):
    torch.manual_seed(0)
    with other_device() if device == OTHER else nullcontext():
        return policy(replace(job, device=device, steps=SavedSteps(folder, b"job")))


@pytest.mark.parametrize("policy", [pool_logits, bank_logits, compound_confidences])
def test_training_moves_to_the_device_and_unseen_images_never_do(job, policy, tmp_path, monkeypatch):
    expected = outcome(policy, job, "cpu", tmp_path / "cpu")
    save, forward, trained_on, moved = loop.Checkpoint.save, Graph.forward, set(), []

    def noting_save(checkpoint, model, *rest):
        trained_on.update(tensor.device.type for tensor in model.state_dict().values())
        save(checkpoint, model, *rest)

    def noting_forward(graph, *inputs):
        if not inputs[0].is_cpu and not any(tensor.requires_grad for tensor in graph.buffers()):
            moved.extend(inputs[0].cpu().tolist())
        return forward(graph, *inputs)

    monkeypatch.setattr(loop.Checkpoint, "save", noting_save)
    monkeypatch.setattr(Graph, "forward", noting_forward)
    torch.testing.assert_close(outcome(policy, job, OTHER, tmp_path / "other"), expected, **ROUNDING)
    assert trained_on == {OTHER}
    assert moved == ([] if policy is compound_confidences else job.training.pixels().tolist())


def test_a_stopped_job_goes_on_on_the_other_device(job, tmp_path, monkeypatch):
    expected = outcome(pool_logits, job, "cpu", tmp_path / "unbroken")
    save, stops = loop.Checkpoint.save, []

    def save_and_stop(checkpoint, model, optimiser, epochs_done):
        save(checkpoint, model, optimiser, epochs_done)
        if epochs_done == 1:
            stops.append(checkpoint)
            raise KeyboardInterrupt

    monkeypatch.setattr(saved_steps, "_SECONDS_BETWEEN_CHECKPOINTS", 0)
    monkeypatch.setattr(loop.Checkpoint, "save", save_and_stop)
    for device in cycle([OTHER, "cpu"]):
        with suppress(KeyboardInterrupt):
            logits = outcome(pool_logits, job, device, tmp_path / "stopped")
            break
        assert len(set(stops)) == len(stops), "a net started again"
    assert len(stops) >= 5
    torch.testing.assert_close(logits, expected, **ROUNDING)


def test_a_missing_gpu_is_refused_before_any_input_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    line = ["--data", tmp_path / "absent", "--device", "cuda", "-o", tmp_path / "run"]
    assert error_of(main, *line) == "Error: no CUDA GPU is available to PyTorch"
    for device, cause in (("cuda", "no CUDA GPU"), ("gpu", "must be cpu or cuda")):
        with pytest.raises(RacError, match=cause):
            calibrate(None, [], [], device=device)
    assert not list(tmp_path.iterdir())


def test_a_new_search_takes_no_device(tmp_path):
    assert "drop --device" in error_of(main, "--from", tmp_path, "--device", "cpu", "-o", tmp_path / "run")
