import pytest

from rac_calibration.auto import AutoPolicy
from rac_calibration.calibrate import retarget
from rac_calibration.run import Run
from rac_calibration.targets import Guarantees
from rac_export.checks.reference import Reference
from rac_export.checks.verifier import verify
from rac_export.export import export
from rac_runtime import Classifier
from rac_runtime.format.bundle import Bundle
from rac_runtime.format.storage import FORMAT_VERSION
from tests.support import STORED


@pytest.mark.parametrize("name", [*(f"version{n + 1}" for n in range(FORMAT_VERSION)), "version2-compound"])
def test_stored_runs_and_bundles_still_give_their_decisions(name, tmp_path):
    stored = STORED / name
    bundle, run = Bundle(stored / "bundle"), Run.load(stored / "run")
    images, expected = bundle.reference()
    if Reference.read(bundle).made_up and bundle.manifest.precision != "fp32":
        expected = run.decide(images)  # such a reference is a narrow engine's, and `verify` checks it
    right = run.decide(run.images).label == run.labels
    assert 100 * right.mean() == pytest.approx(run.comparison.ours.accuracy)
    export(run, tmp_path / "exported")
    for path in (bundle.path, tmp_path / "exported"):
        with Classifier(path) as classifier:
            result = classifier.classify(images, prepared=True)
        if classifier.precision == "fp32":
            assert result.same_decision(expected).all()
            assert result.confidence == pytest.approx(expected.confidence, abs=1e-4)
        verify(Bundle(path), "onnx", on_gpu=False)


@pytest.mark.parametrize("name", ["version3", "version5"])
def test_a_stored_narrow_bundle_is_certified_on_its_own_engine_only(name):
    manifest = Bundle(STORED / name / "bundle").manifest
    places = {"onnx": False, "openvino": False, "trt": True}
    assert [manifest.points_on(*place)["balanced"].certified for place in places.items()] == [
        True,
        False,
        False,
    ]


def test_a_stored_pool_can_still_be_searched():
    run = retarget(Run.load(STORED / "version2" / "run"), AutoPolicy(Guarantees(max_accuracy_drop=20)))
    assert run.comparison.ours.ops < 1
    assert 100 * (run.decide(run.images).label == run.labels).mean() == pytest.approx(
        run.comparison.ours.accuracy
    )
