from pathlib import Path

import pytest

from rac_export.export import export
from rac_runtime import Classifier
from rac_runtime.bundle import Bundle
from rac_runtime.storage import FORMAT_VERSION


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_stored_runs_and_bundles_still_give_their_decisions(version, tmp_path):
    stored = Path(__file__).parent / "stored" / f"version{version}"
    images, expected = Bundle(stored / "bundle").reference()
    export(stored / "run", tmp_path / "exported")
    for bundle in (stored / "bundle", tmp_path / "exported"):
        with Classifier(bundle) as classifier:
            result = classifier.classify(images)
        assert result.same_decision(expected).all()
        assert result.confidence == pytest.approx(expected.confidence, abs=1e-4)
