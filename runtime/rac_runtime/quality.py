"""How well a plan decides, beside the whole model abstaining on low max-softmax."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from rac_runtime.format.figures import ClassCounts, Comparison, Quality
from rac_runtime.format.verdicts import Result

Labels = NDArray[np.int64]


def measure(result: Result, labels: Labels, trunk_labels: Labels, exit_ops: Sequence[float]) -> Quality:
    """`exit_ops` is the cost of leaving at each stage, as a share of the trunk's."""
    right, trunk_right = result.label == labels, trunk_labels == labels
    declined = ~result.decided
    return Quality(
        accuracy=percent_of(right),
        correct=percent_of(right & result.decided),
        no_decision=percent_of(declined),
        wrong=percent_of(~right & result.decided),
        fnr=percent_of(declined[trunk_right]) if trunk_right.any() else None,
        tnr=None if trunk_right.all() else percent_of(declined[~trunk_right]),
        early=percent_of(result.exit < len(exit_ops) - 1),
        ops=float(np.asarray(exit_ops)[result.exit].mean()),
    )


def exit_shares(result: Result, stages: int) -> list[float]:
    return [percent_of(result.exit == stage) for stage in range(stages)]


def softmax_threshold(ours: Result, whole: Result, labels: Labels) -> float:
    """The highest at which max-softmax's FNR does not pass ours."""
    trunk_right = whole.label == labels
    declined_right = np.count_nonzero(~ours.decided & trunk_right)
    return float(np.append(np.sort(whole.confidence[trunk_right]), np.float32(np.inf))[declined_right])


def declining_under(threshold: float, whole: Result) -> Result:
    return whole._replace(decided=whole.confidence >= threshold)


def compare(
    ours: Result, whole: Result, labels: Labels, exit_ops: Sequence[float], added_parameters: int
) -> Comparison:
    trunk_right = whole.label == labels
    abstaining = declining_under(softmax_threshold(ours, whole, labels), whole)
    counts = [np.bincount(labels, flags).astype(int) for flags in (None, ours.label == labels, trunk_right)]
    return Comparison(
        images=len(labels),
        ours=measure(ours, labels, whole.label, exit_ops),
        max_softmax=measure(abstaining, labels, whole.label, [1.0]),
        whole=measure(whole, labels, whole.label, [1.0]),
        exit_shares=exit_shares(ours, len(exit_ops)),
        added_parameters=added_parameters,
        classes=[
            ClassCounts(label, *row) for label, row in enumerate(np.stack(counts, 1).tolist()) if row[0]
        ],
    )


def quality_table(comparison: Comparison) -> str:
    rows = [
        ["", "accuracy", "correct", "no decision", "wrong", "FNR", "TNR", "early", "OPS", "added parameters"]
    ]
    for name, q, added in (
        ("rac-edge", comparison.ours, comparison.added_parameters),
        ("max-softmax", comparison.max_softmax, 0),
        ("whole model", comparison.whole, 0),
    ):
        shares = (q.accuracy, q.correct, q.no_decision, q.wrong, q.fnr, q.tnr, q.early)
        cells = ["-" if share is None else f"{share:.2f}%" for share in shares]
        rows.append([name, *cells, f"{q.ops:.3f}", f"{added:,}"])
    return format_table(rows)


def format_table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows
    )


def percent_of(flags: NDArray[np.bool_]) -> float:
    return 100 * int(np.count_nonzero(flags)) / len(flags)
