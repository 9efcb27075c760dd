"""The report's views by class."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rac_runtime.confusion import Anchor, confusion_matrix, find_anchors, weakest_first
from rac_runtime.format.bundle import relevance_in
from rac_runtime.format.record import CompoundRecord
from rac_runtime.quality import declining_under, softmax_threshold
from rac_runtime.report.page.findings import Findings
from rac_runtime.report.page.pictures import heat_map

_MOST_TABULATED = 24
_MOST_NAMED = 256
_MOST_DRAWN = 1000


class ClassRow(NamedTuple):
    label: int
    images: int
    accuracy_before: float
    accuracy: float
    declined_before: float
    declined: float


class Confusion(NamedTuple):
    labels: list[int]
    counts: list[list[int]]
    """A row for each of `labels`. Where those are not all classes, a last column holds the rest."""
    anchors: dict[int, Anchor]
    picture: str | None
    """Of all classes' errors."""


class Relevance(NamedTuple):
    layer: int
    maps: int
    labels: Sequence[int]
    picture: str


def class_rows(findings: Findings) -> list[ClassRow]:
    """The largest loss of accuracy first."""
    ours, labels = findings.ours, findings.labels
    before = declining_under(softmax_threshold(ours, findings.whole, labels), findings.whole)
    images = np.bincount(labels)
    flags = before.label == labels, ours.label == labels, ~before.decided, ~ours.decided
    shares = np.stack([100 * np.bincount(labels, own) / images.clip(1) for own in flags], 1).tolist()
    rows = (ClassRow(label, count, *shares[label]) for label, count in enumerate(images.tolist()) if count)
    return sorted(rows, key=lambda row: (round(row.accuracy - row.accuracy_before, 6), row.accuracy))


def confusion(findings: Findings) -> Confusion:
    """The whole model's. Among many classes, anchors and their supporters come first, then the weakest."""
    labels, guesses, count = findings.labels, findings.whole.label, len(findings.manifest.classes)
    record = findings.manifest.calibration
    if isinstance(record, CompoundRecord):
        anchors = [Anchor(label, ()) for label in record.anchors]
        anchors += [Anchor(label, tuple(supporting)) for label, *supporting in record.pairs]
    else:
        anchors = find_anchors(labels, guesses, count)
    wanted = [anchor.label for anchor in anchors] + [label for a in anchors for label in a.supporting]
    shown = sorted(
        [*dict.fromkeys([*wanted, *weakest_first(labels, guesses), *range(count)])][:_MOST_TABULATED]
    )
    places = np.full(count, len(shown))
    places[shown] = range(len(shown))
    counts = confusion_matrix(places[labels], places[guesses], len(shown) + 1)[:-1, :count]
    picture = None
    if len(shown) < count <= _MOST_DRAWN:
        picture = heat_map(confusion_matrix(labels[labels != guesses], guesses[labels != guesses], count))
    return Confusion(shown, counts.tolist(), {anchor.label: anchor for anchor in anchors}, picture)


def relevance(findings: Findings, few_classes: Sequence[int]) -> list[Relevance]:
    """Maps are grouped by the class that each serves most."""
    count = len(findings.manifest.classes)
    labels = range(count) if count <= _MOST_NAMED else few_classes
    views = []
    for layer, matrix in relevance_in(findings.evidence, findings.manifest).items():
        rows = np.nan_to_num(matrix[list(labels)])
        order = np.lexsort([-rows.max(0), rows.argmax(0)])
        views.append(Relevance(layer, rows.shape[1], labels, heat_map(rows[:, order])))
    return views
