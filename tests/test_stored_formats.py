import pytest

from rac_calibration.auto import AutoPolicy
from rac_calibration.calibrate import retarget
from rac_calibration.run import Run
from rac_calibration.targets import Guarantees
from rac_export.checks.verifier import verify
from rac_export.export import export
from rac_runtime import Classifier
from rac_runtime.format.bundle import Bundle
from rac_runtime.format.storage import FORMAT_VERSION
from tests.support import STORED


@pytest.mark.parametrize("name", [*(f"version{n + 1}" for n in range(FORMAT_VERSION)), "version2-compound"])
def test_stored_runs_and_bundles_still_give_their_decisions(name, tmp_path):
    stored = STORED / name
    images, expected = Bundle(stored / "bundle").reference()
    export(stored / "run", tmp_path / "exported")
    for bundle in (stored / "bundle", tmp_path / "exported"):
        with Classifier(bundle) as classifier:
            result = classifier.classify(images, prepared=True)
        if classifier.precision == "fp32":
            assert result.same_decision(expected).all()
            assert result.confidence == pytest.approx(expected.confidence, abs=1e-4)
        verify(Bundle(bundle), "onnx", on_gpu=False)


def test_a_stored_pool_can_still_be_searched():
    run = retarget(Run.load(STORED / "version2" / "run"), AutoPolicy(Guarantees(max_accuracy_drop=20)))
    assert run.comparison.ours.ops < 1
    assert 100 * (run.decide(run.images).label == run.labels).mean() == pytest.approx(
        run.comparison.ours.accuracy
    )
