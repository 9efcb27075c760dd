"""Images from each way that a decision can end."""

from typing import NamedTuple

import numpy as np

from rac_runtime.quality import Labels
from rac_runtime.report.page.findings import Findings
from rac_runtime.report.page.pictures import thumbnail

_PER_GALLERY = 10


class Sample(NamedTuple):
    picture: str
    file: str
    label: int
    guess: int
    confidence: float


class Gallery(NamedTuple):
    title: str
    images: int
    samples: list[Sample]


def galleries(findings: Findings) -> list[Gallery]:
    """Images come shuffled, so the first of a kind are a fair sample."""
    ours, labels = findings.ours, findings.labels

    def sample(row: int) -> Sample:
        pixels, file = findings.picture(row)
        return Sample(thumbnail(pixels), file, labels[row], ours.label[row], 100 * ours.confidence[row])

    def gallery(title: str, rows: Labels) -> Gallery:
        at_hand = rows[rows >= findings.first_picture][:_PER_GALLERY]
        return Gallery(title, len(rows), list(map(sample, at_hand.tolist())))

    errors = np.flatnonzero(ours.decided & (ours.label != labels))
    return [
        *(
            gallery(f"Answered at stage {stage}", np.flatnonzero(ours.decided & (ours.exit == stage)))
            for stage in np.unique(ours.exit[ours.decided])
        ),
        gallery("No decision", np.flatnonzero(~ours.decided)),
        gallery("Wrong answers, the most confident first", errors[np.argsort(-ours.confidence[errors])]),
    ]
