"""A bundle's quality on labelled images, beside that of the user's model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rac_benchmarks.bench.samples import labels_of
from rac_runtime import Classifier, Result
from rac_runtime.format.bundle import Bundle
from rac_runtime.format.figures import Comparison
from rac_runtime.format.manifest import Manifest
from rac_runtime.labelled import Sample
from rac_runtime.quality import compare


@dataclass(frozen=True)
class Yardstick:
    manifest: Manifest
    samples: Sequence[Sample]
    model: Result
    """The whole model's answers, in FP32: accuracy is owed to the user's model, not to its rounded copy."""

    @classmethod
    def of(cls, bundle: Path, samples: Sequence[Sample], **options: Any) -> "Yardstick":
        """`options` are `Classifier`'s."""
        with Classifier(bundle, whole="fp32", **options) as model:
            return cls(Bundle(bundle).manifest, samples, model.classify(image for image, _ in samples))

    def compare(self, ours: Result, thresholds: Mapping[str, float]) -> Comparison:
        """`ours` are the bundle's answers at these thresholds."""
        manifest = self.manifest
        exit_ops = manifest.plan.exit_ops(manifest.whole, thresholds)
        added = manifest.calibration.validation.added_parameters
        return compare(ours, self.model, labels_of(self.samples), exit_ops, added)

    def measure(self, classifier: Classifier) -> tuple[Result, Comparison]:
        """At the thresholds that it has now."""
        ours = classifier.classify(image for image, _ in self.samples)
        return ours, self.compare(ours, classifier.thresholds)
