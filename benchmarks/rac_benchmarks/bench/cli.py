"""rac-bench"""

from pathlib import Path
from typing import Any

import click
from msgspec import Struct

from rac_benchmarks.bench.measure import benchmark
from rac_benchmarks.bench.page import report_page
from rac_benchmarks.bench.report import report_text
from rac_benchmarks.bench.samples import pixels_of
from rac_benchmarks.bench.trace import chrome_trace, trace
from rac_runtime import RacError
from rac_runtime.commands.base import PATH, command, runtime_options
from rac_runtime.commands.outputs import OutputFile, json_of, json_with
from rac_runtime.commands.table_options import table_options
from rac_runtime.costs import CostProfile
from rac_runtime.format.bundle import MAX_BATCH, Bundle
from rac_runtime.format.storage import to_json, write_file

_TRACED_IMAGES = 100


class _Image(Struct):
    image: int
    exit: int


class _Span(Struct):
    args: _Image


class _Trace(Struct):
    """Other profilers write the same format, with other arguments."""

    traceEvents: list[_Span]


_FIGURES = OutputFile(json_with("speed_up", "ours", "whole", "quality"))
_PAGE = OutputFile(lambda content: b"<title>rac-edge benchmark report</title>" in content)
_COSTS, _TRACE = OutputFile(json_of(CostProfile)), OutputFile(json_of(_Trace))


@command
@click.argument("bundle", type=PATH)
@click.option("--data", type=PATH, required=True, help="Test images: class folders, .csv or .npz.")
@click.option("--batch", type=click.IntRange(1, MAX_BATCH), default=1, help="Images per call.")
@click.option("--limit", type=click.IntRange(1), help="Use only this many images, drawn at random.")
@click.option("--json", "json_path", type=_FIGURES, help="Also write the figures here.")
@click.option("--report", "page", type=_PAGE, help="Write an HTML report, with some of the photos in it.")
@click.option("--cost-profile", type=_COSTS, help="Write what work costs on this device, for rac-calibrate.")
@click.option("--trace", "trace_path", type=_TRACE, help="Write when each part ran on the GPU, for Perfetto.")
@runtime_options
@table_options("data")
def main(
    bundle: Path,
    data: Path,
    json_path: Path | None,
    page: Path | None,
    cost_profile: Path | None,
    trace_path: Path | None,
    **options: Any,
) -> None:
    """Measure the speed and quality of BUNDLE beside its whole model.

    With --engine all, BUNDLE runs on each installed engine, and the fastest counts.
    """
    if trace_path and options["device"] == "cpu":
        raise RacError("a trace is of a GPU's streams: choose the device cuda or jetson")
    if cost_profile and len(Bundle(bundle).manifest.plan.stages) < 2:
        raise RacError(
            "a cost profile needs a bundle with early exits: one stage cannot tell the costs apart"
        )
    measured = benchmark(bundle, data, with_costs=bool(cost_profile), **options)
    report = measured.report
    click.echo(report_text(report))
    if json_path:
        write_file(json_path, to_json(report))
    if cost_profile:
        write_file(cost_profile, to_json(report.cost_profile))
    if page:
        write_file(page, report_page(Bundle(bundle), measured))
        click.echo(f"\nWrote {page}, which holds some of your photos")
    if trace_path:
        stored = Bundle(bundle)
        images = pixels_of(measured.samples[:_TRACED_IMAGES], stored.manifest)
        traces = trace(stored, images, report.engine, report.ours.schedule, report.thresholds)
        write_file(trace_path, to_json(chrome_trace(traces)))
