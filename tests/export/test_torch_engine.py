from contextlib import contextmanager

import pytest
import torch

from gpu_kit.operations import operations
from rac_export.torch_engine import OnGpu, _true_float32
from rac_runtime import Classifier
from rac_runtime.format.bundle import Bundle
from tests.simulation.pytorch import torch_on

POLICIES = ["auto", "rac", "compound"]


def test_tf32_is_off_during_a_launch_and_the_host_s_setting_returns():
    before = torch.backends.cudnn.conv.fp32_precision
    with _true_float32():
        assert torch.backends.cudnn.conv.fp32_precision == "ieee"
    assert torch.backends.cudnn.conv.fp32_precision == before != "ieee"


def test_the_memory_pool_is_entered_while_the_recorded_stream_is_not_current(monkeypatch):
    entered = []

    def noted(name):
        @contextmanager
        def context(*_):
            entered.append(name)
            yield

        return context

    for name in ("use_mem_pool", "stream"):
        monkeypatch.setattr(torch.cuda, name, noted(name))
    for name in ("is_available", "init", "ExternalStream", "MemPool"):
        monkeypatch.setattr(torch.cuda, name, lambda *_, **__: True)
    OnGpu(1).run(lambda: entered.append("work"))
    assert entered == ["use_mem_pool", "stream", "work"]


@pytest.mark.parametrize("policy", POLICIES)
def test_every_policy_decides_on_torch_as_on_onnx_runtime(policy, exported, images):
    path = exported(policy, "torch")
    with Classifier(path, engine="torch") as ours, Classifier(path) as theirs:
        assert ours.classify(images[:200]).same_decision(theirs.classify(images[:200])).all()


@pytest.mark.parametrize("policy", POLICIES)
def test_the_gpu_s_form_of_each_part_decides_as_the_cpu_s(simulation, policy, exported, images):
    path = exported(policy, "torch")
    with simulation.running() as driver, torch_on(driver):
        for whole in (False, True):
            with (
                Classifier(path, "cuda", max_batch=4, whole=whole) as gpu,
                Classifier(path, whole=whole) as cpu,
            ):
                got, expected = gpu.classify(images[:101]), cpu.classify(images[:101])
            assert got.same_decision(expected).all()
            assert got.confidence == pytest.approx(expected.confidence, abs=1e-4)
        stored = Bundle(path)
        counts = operations(stored, stored.manifest.plan) | operations(stored, stored.manifest.whole)
    assert {count for name, count in counts.items() if name.startswith("gate")} == {1}
    assert counts["whole"] <= 16
