"""Turns the archives of a run on a GPU into benchmarks/results/gpu.json and the table in docs/gpu.md."""

import json
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from gpu_kit.archive import REHEARSAL, STEPS, Files, findings_in, read_archive
from rac_runtime import RacError
from rac_runtime.commands.base import PATH, command
from rac_runtime.format.storage import to_json, write_file
from tables import write_tables
from workloads import RESULTS


def figures_of(archives: Sequence[Path]) -> dict[str, Any]:
    """A later archive's steps replace an earlier one's."""
    steps: dict[str, Files] = {}
    abouts = []
    for path in archives:
        try:
            found = read_archive(path)
        except zipfile.BadZipFile as error:
            raise RacError(f"{path} is not an archive from gpu-kit/run") from error
        if any(step.startswith(REHEARSAL) for step in found):
            raise RacError(f"{path} is from a rehearsal, whose figures say nothing about a GPU")
        if "about.json" not in found.get("setup", {}):
            raise RacError(f"{path} records no GPU: it is not from gpu-kit/run, or the setup step failed")
        abouts.append(json.loads(found["setup"]["about.json"]))
        steps |= found
    if len({(about["machine"]["gpu"], about["workload"], about["parts chosen for"]) for about in abouts}) > 1:
        raise RacError("these archives are from different GPUs or kits")
    speeds = {
        name.removesuffix(".json"): json.loads(content)
        for name, content in steps.get("speed", {}).items()
        if "-batch" in name
    }
    for report in speeds.values():
        del report["calibration"], report["quality"]["classes"]
    findings = {step: findings_in(steps[step]) if step in steps else [] for step in STEPS}
    profile = json.loads(steps.get("costs", {}).get("cost-profile.json", "null"))
    return abouts[-1] | {"findings": findings, "speed": speeds, "cost_profile": profile}


@command
@click.argument("archives", type=PATH, nargs=-1, required=True)
def main(archives: tuple[Path, ...]) -> None:
    """Publish what gpu-kit/run found, failures too. Give the archives of repeated steps last."""
    figures = figures_of(archives)
    write_file(RESULTS / "gpu.json", to_json(figures))
    if figures["cost_profile"]:
        write_file(RESULTS / "gpu-costs.json", to_json(figures["cost_profile"]))
    write_tables()
    click.echo("Wrote benchmarks/results/gpu.json and the table. Now correct what the docs say has not run.")


if __name__ == "__main__":
    main()
