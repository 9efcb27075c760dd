"""Keeping validation images apart from training images.

Images are known by their bytes, so a slice survives renaming and copies land on one side.
"""

import hashlib
import os
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

from rac_runtime.labelled.sets import Sample, Source

WHY_HELD_OUT = "a model is too sure of the images it was trained on, so thresholds chosen on them are wrong"


def fingerprint(image: Source) -> str:
    try:
        content = image.read_bytes() if isinstance(image, Path) else image.tobytes()
    except OSError:  # decoding will say what is wrong
        content = os.fsencode(str(image))
    return hashlib.sha256(content).hexdigest()[:16]


def choose_slice(samples: Sequence[Sample], fingerprints: Sequence[str], fraction: float) -> list[str]:
    """About `fraction` of each class, leaving each at least one training image."""
    by_class: dict[int, set[str]] = defaultdict(set)
    for (_, label), mark in zip(samples, fingerprints, strict=True):
        by_class[label].add(mark)
    chosen: set[str] = set()
    for marks in by_class.values():
        count = min(max(1, round(len(marks) * fraction)), len(marks) - 1)
        chosen.update(sorted(marks)[:count])  # hashes sort in an order unrelated to the images
    return sorted(chosen)


def split(
    samples: Sequence[Sample], marked: Collection[str], fingerprints: Sequence[str] | None = None
) -> tuple[list[Sample], list[Sample]]:
    """The samples whose fingerprints are not in `marked`, and those that are."""
    marked = set(marked)
    sides: tuple[list[Sample], list[Sample]] = ([], [])
    for sample, mark in zip(samples, fingerprints or (fingerprint(p) for p, _ in samples), strict=True):
        sides[mark in marked].append(sample)
    return sides
