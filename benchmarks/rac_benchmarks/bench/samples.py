"""The labelled images that figures are measured on."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from rac_runtime.format.manifest import Manifest
from rac_runtime.labelled import LabelledSet, Sample, read_labelled, readable
from rac_runtime.pixels.images import Pixels
from rac_runtime.quality import Labels


def reporting_set(data: Path) -> LabelledSet:
    return read_labelled(data, ["test", "val"])


def shuffled_samples(data: Path, manifest: Manifest, limit: int | None) -> list[Sample]:
    """Those that can be read, in a fixed order that mixes the classes."""
    samples = reporting_set(data).samples(manifest.classes)
    chosen = (samples[i] for i in np.random.default_rng(0).permutation(len(samples))[:limit])
    # A pass of its own, since decoding ahead on other threads would disturb the timing.
    return [sample for _, sample in readable(((s[0], s) for s in chosen), manifest.preprocessing)]


def half_of(labelled: LabelledSet, parity: int) -> Iterator[Sample]:
    """The images at even (0) or odd (1) positions within their class."""
    seen = Counter[int]()
    for image, label in labelled.samples():
        if seen[label] % 2 == parity:
            yield image, label
        seen[label] += 1


def pixels_of(samples: Sequence[Sample], manifest: Manifest) -> Pixels:
    """On this thread alone, unlike `in_batches`, since it runs between timed turns."""
    return np.stack([manifest.preprocessing.prepare(path) for path, _ in samples])


def labels_of(samples: Sequence[Sample]) -> Labels:
    return np.array([label for _, label in samples])
