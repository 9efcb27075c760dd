"""rac-bench"""

from pathlib import Path
from typing import Any

import click

from rac_benchmarks.bench import benchmark, report_text
from rac_runtime import RacError
from rac_runtime.bundle import MAX_BATCH, Bundle
from rac_runtime.commands import PATH, command, runtime_options
from rac_runtime.storage import to_json, write_file

_FILE = click.Path(dir_okay=False, path_type=Path)


@command
@click.argument("bundle", type=PATH)
@click.option("--data", type=PATH, required=True, help="Test images, in one folder per class.")
@click.option("--batch", type=click.IntRange(1, MAX_BATCH), default=1, help="Images per call.")
@click.option("--limit", type=click.IntRange(1), help="Use only this many images, drawn at random.")
@click.option("--json", "json_path", type=_FILE, help="Also write the figures here.")
@click.option("--cost-profile", type=_FILE, help="Write what work costs on this device, for rac-calibrate.")
@runtime_options
def main(bundle: Path, data: Path, json_path: Path | None, cost_profile: Path | None, **options: Any) -> None:
    """Measure the speed and quality of BUNDLE beside its whole model."""
    if cost_profile and len(Bundle(bundle).manifest.plan.stages) < 2:
        raise RacError(
            "a cost profile needs a bundle with early exits: one stage cannot tell the costs apart"
        )
    report = benchmark(bundle, data, **options)
    click.echo(report_text(report))
    if json_path:
        write_file(json_path, to_json(report))
    if cost_profile:
        write_file(cost_profile, to_json(report.cost_profile))
