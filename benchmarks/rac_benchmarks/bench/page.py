"""rac-bench's report, with the bundle's other settings timed too."""

from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np

from rac_benchmarks.bench.contender import Contender
from rac_benchmarks.bench.measure import Measurement, race
from rac_benchmarks.bench.report import Report, hardware, report_text
from rac_runtime import Result
from rac_runtime.format.bundle import EVIDENCE, Bundle
from rac_runtime.format.manifest import Manifest
from rac_runtime.format.plan import Plan
from rac_runtime.pixels.images import Pixels
from rac_runtime.quality import measure
from rac_runtime.report.page import Findings, Latencies, TradeOff, render

_OTHER_DELTAS = (0.3, 0.99)


def report_page(bundle: Bundle, measured: Measurement) -> bytes:
    report, manifest = measured.report, bundle.manifest
    name = manifest.plan.point_at(report.thresholds, report.point)
    ours_ms, whole_ms = (1e3 * np.array(side) for side in measured.seconds)

    def picture(row: int) -> tuple[Pixels, str]:
        image, _ = measured.samples[row]
        return manifest.preprocessing.prepare(image), image.name if isinstance(image, Path) else ""

    return render(
        Findings(
            manifest=manifest,
            setting=f"Measured on {len(measured.labels):,} images, in {report.precision} at batch "
            f"{report.batch}, on {hardware(report.machine, report.threads)}. rac-edge ran on "
            f"{report.engine}, and the whole model on {report.whole.engine}."
            + " The whole model's decisions are those in fp32."
            * bool(manifest.original),
            timed=True,
            thresholds=report.thresholds,
            ours=measured.ours,
            whole=measured.trunk,
            labels=measured.labels,
            comparison=report.quality,
            shown=TradeOff(
                name or _spelt(manifest.plan, report.thresholds),
                report.speed_up,
                report.quality.ours,
                _certified(manifest, report, name),
            ),
            others=list(_other_settings(bundle, measured, name)),
            curve=[],
            latencies=Latencies(ours_ms, whole_ms, "ms a call"),
            evidence=bundle.arrays(EVIDENCE),
            picture=picture,
            notes=[report_text(report)],
        )
    )


def _spelt(plan: Plan, thresholds: dict[str, float]) -> str:
    return "default" if thresholds == plan.defaults else f"delta {thresholds['delta']:g}"


def _certified(manifest: Manifest, report: Report, name: str) -> bool | None:
    points = manifest.points_on(report.engine, on_gpu=report.device != "cpu")
    return (name in points and points[name].certified) if points else None


def _other_settings(bundle: Bundle, measured: Measurement, shown: str) -> Iterator[TradeOff]:
    """In a race of their own, so that the main figures are the same with or without a report."""
    manifest, report = bundle.manifest, measured.report
    plan = manifest.plan
    settings = {name: point.thresholds for name, point in plan.points.items() if name != shown}
    if not plan.points and "delta" in plan.thresholds:
        tries = (plan.defaults, *({"delta": delta} for delta in _OTHER_DELTAS))
        settings = {_spelt(plan, each): each for each in tries if each != report.thresholds}
    figures = {tuple(report.thresholds.items()): (report.speed_up, report.quality.ours)}
    untimed = {tuple(each.items()) for each in settings.values()} - figures.keys()
    with ExitStack() as stack:

        def enter(**own: Any) -> Contender:
            same = {"device": report.device, "threads": report.threads, "max_batch": report.batch}
            return stack.enter_context(closing(Contender(bundle.path, **same, **own)))

        schedule = None if report.device == "cpu" else report.ours.schedule
        ours = {key: enter(engine=report.engine, schedule=schedule, thresholds=dict(key)) for key in untimed}
        if ours:
            race(
                [*ours.values(), whole := enter(engine=report.whole.engine, whole=True)],
                measured.samples,
                manifest,
            )
        for key, contender in ours.items():
            exit_ops = plan.exit_ops(manifest.whole, dict(key))
            quality = measure(Result.join(contender.results), measured.labels, measured.trunk.label, exit_ops)
            figures[key] = sum(whole.seconds) / sum(contender.seconds), quality
    for name, thresholds in settings.items():
        yield TradeOff(name, *figures[tuple(thresholds.items())], _certified(manifest, report, name))
