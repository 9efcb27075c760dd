"""Our use of ONNX Runtime's CUDA provider, with its CPU provider standing in on the simulated driver."""

from types import SimpleNamespace

import numpy as np
import pytest

from rac_runtime import Classifier, RacError
from rac_runtime.engines.onnxruntime import CUDA


@pytest.fixture
def provider(simulation, monkeypatch):
    import onnxruntime

    real, noted = onnxruntime.InferenceSession, SimpleNamespace(sessions=[], rounding=np.float32(1))

    class Session(real):
        def __init__(self, model, options, providers, **settings):
            super().__init__(model, options, providers=["CPUExecutionProvider"], **settings)
            self.cuda = providers[0][1] if providers[0][0] == CUDA else None
            noted.sessions += [self] * bool(self.cuda)

        def get_providers(self):
            return [CUDA]

        def get_input_memory_infos(self):
            return []

        def run(self, *given):
            return [value * (noted.rounding if self.cuda else 1) for value in super().run(*given)]

        def io_binding(self):
            binding = super().io_binding()
            return SimpleNamespace(
                real=binding,
                bind_input=lambda name, _, *rest: binding.bind_input(name, "cpu", *rest),
                bind_output=lambda name, _, *rest: binding.bind_output(name, "cpu", *rest),
            )

        def run_with_iobinding(self, binding, options):
            stream = int(self.cuda["user_compute_stream"])
            driver.queue(stream, lambda: real.run_with_iobinding(self, binding.real, options))

    monkeypatch.setattr(onnxruntime, "InferenceSession", Session)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA])
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: None)
    with simulation.running() as driver:
        yield noted


def test_each_session_has_one_batch_size_and_others_are_padded(provider, bundle, images, expected, caplog):
    with Classifier(bundle, "cuda", max_batch=20) as classifier:
        assert classifier.schedule == "streams" and "cannot be recorded" in caplog.text
        for count in (1, 3, 9, 47):
            assert classifier.classify(images[:count]).label.tolist() == expected.label[:count].tolist()
    assert {session.get_inputs()[0].shape[0] for session in provider.sessions} == {1, 8, 20}
    assert {session.cuda["use_tf32"] for session in provider.sessions} == {"0"}


def test_results_as_coarse_as_tf32_s_are_refused(provider, bundle):
    provider.rounding = np.float32(1 + 2**-13)
    with pytest.raises(RacError, match=r"part segment0 in less than FP32.*NVIDIA_TF32_OVERRIDE"):
        Classifier(bundle, "cuda")
