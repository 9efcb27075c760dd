"""Calibration on real hardware."""

import pytest
import torch

from rac_calibration.auto import AutoPolicy
from rac_calibration.auto.pool import KINDS, TRUNK, Pool
from rac_calibration.calibrate import calibrate
from rac_calibration.prepare.inputs import read_inputs
from rac_calibration.run import Run
from rac_runtime.costs import CostProfile
from tests.conftest import MODEL

# A simulated driver passes for a GPU, but not to PyTorch.
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="torch has no CUDA")]


def test_parts_train_on_the_gpu_as_well_as_on_the_cpu(data, weights, mac_costs, auto_folder):
    given = read_inputs(model=MODEL, weights=weights, data=data / "train", val=data / "test")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run = calibrate(
        given.model,
        given.training,
        given.validation,
        classes=given.classes,
        preprocessing=given.preprocessing,
        policy=AutoPolicy(costs=CostProfile.read(mac_costs)),
        device="cuda",
    )
    assert torch.cuda.max_memory_allocated() > before
    assert all(tensor.is_cpu for graph in run.graphs.values() for tensor in graph.buffers())

    gpu, cpu = (Pool.from_files(each.files) for each in (run, Run.load(auto_folder)))
    torch.testing.assert_close(gpu.logits[TRUNK], cpu.logits[TRUNK], atol=1e-4, rtol=1e-4)  # TF32 is coarser
    for kind in KINDS:
        assert best_accuracy(gpu, kind) > best_accuracy(cpu, kind) - 0.1, kind


def best_accuracy(pool, kind):
    guesses = (pool.logits[each.name].argmax(1) for each in pool.candidates if each.kind == kind)
    return max(float((guess == pool.labels).double().mean()) for guess in guesses)
