"""The report's three charts."""

from collections.abc import Sequence

import numpy as np

from rac_runtime.report.page.charts import Chart, Line, Mark
from rac_runtime.report.page.findings import Findings, Latencies
from rac_runtime.report.ranking import Ranking

_STYLES = ("ours", "whole")
# A curve's far end would flatten the part that a user chooses from.
_POINTS_UNDER_THE_MARKS = 3
_LEAST_COVERAGE = 5
_PERCENTILES = (50, 90, 99)


def trade_off(findings: Findings) -> Chart:
    names: dict[tuple[float, float], list[str]] = {}
    for point in (findings.shown, *findings.others):
        names.setdefault((point.speed_up, point.quality.accuracy), []).append(point.name)
    marks = [Mark("ours", *place, ", ".join(own)) for place, own in names.items()]
    accuracy = findings.comparison.whole.accuracy
    marks.append(Mark("whole", 1.0, accuracy, "whole model"))
    lowest = min(mark.y for mark in marks) - _POINTS_UNDER_THE_MARKS
    curve = sorted(place for place in findings.curve if place[1] >= lowest)
    lines = [Line("level", [0, max(x for x, _ in (*names, *curve, (1, 0)))], [accuracy, accuracy])]
    lines += [Line("ours", *np.transpose(curve))] if curve else []
    return Chart("speed-up" if findings.timed else "expected speed-up", "accuracy, %", lines, marks)


def risk(findings: Findings, rankings: Sequence[Ranking]) -> Chart:
    lines, marks = [Line("level", [0, 100], [0, 0])], []
    qualities = findings.comparison.ours, findings.comparison.max_softmax
    for style, ranking, quality in zip(_STYLES, rankings, qualities, strict=True):
        steady = ranking.coverage >= _LEAST_COVERAGE
        lines.append(Line(style, ranking.coverage[steady], ranking.risk[steady]))
        if coverage := 100 - quality.no_decision:
            marks.append(Mark(style, coverage, 100 * quality.wrong / coverage, ""))
    return Chart("coverage: images answered, %", "risk: answers that are wrong, %", lines, marks)


def latency(latencies: Latencies) -> Chart:
    """Up to the 99.5th percentile, since one stall would flatten the rest."""
    shares = np.linspace(0, 99.5, 200)
    lines = [
        Line(style, np.quantile(np.asarray(times), shares / 100), shares)
        for style, times in zip(_STYLES, latencies, strict=False)
    ]
    return Chart(f"latency, {latencies.unit}", "calls done by then, %", lines)


def percentiles(latencies: Latencies) -> list[list[float]]:
    """For each side: the mean, p50, p90 and p99."""
    sides = latencies.ours, latencies.whole
    return [[float(times.mean()), *np.percentile(times, _PERCENTILES).tolist()] for times in sides]
