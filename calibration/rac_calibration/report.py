"""Calibration's report, on the validation images."""

from collections.abc import Sequence

import numpy as np

from rac_calibration.policy import Design
from rac_calibration.run import Run
from rac_runtime.format.record import AutoRecord
from rac_runtime.quality import percent_of
from rac_runtime.report.page import Findings, Latencies, TradeOff, render
from rac_runtime.report.summary import calibration_tables


def report_page(run: Run, design: Design, files: Sequence[str]) -> bytes:
    """`files` names the run's images, where that is known."""
    manifest, labels = run.manifest, design.labels.numpy()
    plan, record = manifest.plan, manifest.calibration
    costs = np.array(design.exit_costs or plan.exit_ops(manifest.whole))
    times = np.ones(len(labels)) if plan.takes_shortcut(plan.defaults) else costs[design.result.exit]
    points, basis = {}, "MACs alone"
    if isinstance(record, AutoRecord):
        basis = f"the cost profile of {record.cost_profile.target}"
        points = {
            name: TradeOff(name, record.expected_speed_up[name], record.points[name], point.certified)
            for name, point in plan.points.items()
        }
    shown = points.pop(
        plan.point_at(plan.defaults), TradeOff("default", 1 / times.mean(), run.comparison.ours)
    )
    return render(
        Findings(
            manifest=manifest,
            setting=f"On the {len(labels):,} validation images that it was chosen on. Times are forecast "
            f"from {basis}: rac-bench --report measures them.",
            timed=False,
            thresholds=plan.defaults,
            ours=design.result,
            whole=design.baseline,
            labels=labels,
            comparison=run.comparison,
            shown=shown,
            others=list(points.values()),
            curve=[(1 / costs[r.exit].mean(), percent_of(r.label == labels)) for r in design.sweep],
            latencies=Latencies(times, np.ones(1), "times the whole model's"),
            evidence=run.evidence,
            picture=lambda row: (run.images[row - run.skipped], files[row - run.skipped] if files else ""),
            first_picture=run.skipped,
            notes=[calibration_tables(manifest)],
        )
    )
