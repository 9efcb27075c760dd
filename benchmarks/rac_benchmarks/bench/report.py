"""What rac-bench found, as data and as text."""

from collections.abc import Mapping

from msgspec import Struct

from rac_runtime.costs import CostProfile
from rac_runtime.format.figures import Comparison
from rac_runtime.format.record import CompoundRecord, Record
from rac_runtime.quality import format_table, quality_table
from rac_runtime.report.summary import compound_tables

_BOARD = ("board", "jetpack", "l4t", "power mode", "cpu clock", "gpu clock")


class Speed(Struct, frozen=True):
    """Latencies are per call, of a full batch."""

    engine: str
    schedule: str
    mean_ms: float
    p50_ms: float
    p90_ms: float
    p99_ms: float
    images_per_second: float
    peak_memory_mb: float | None


class Sustained(Struct, frozen=True):
    """With many batches in each call, so that survivors pool and copies overlap."""

    images_per_second: float
    millijoules_per_image: float | None


class Report(Struct, frozen=True):
    device: str
    engine: str
    precision: str
    threads: int
    batch: int
    point: str | None
    thresholds: dict[str, float]
    speed_up: float
    ours: Speed
    whole: Speed
    """On the fastest of the `peers`."""
    engines: list[Speed]
    peers: list[Speed]
    absent_peers: dict[str, str]
    sustained: dict[str, Sustained]
    """For `ours` and `whole`, on a GPU or where energy can be measured."""
    energy_source: str
    """The sensor, or why there is none."""
    quality: Comparison
    cost_profile: CostProfile | None
    calibration: Record
    machine: dict[str, str]


def hardware(machine: Mapping[str, str], threads: int) -> str:
    return machine.get("gpu") or f"{machine['cpu']}, threads {threads}"


def report_text(report: Report) -> str:
    quality, machine = report.quality, report.machine
    setting = f"{quality.images} images, batch {report.batch}, {report.precision}"
    heading = f"{setting} on {hardware(machine, report.threads)}"
    if board := [f"{key} {machine[key]}" for key in _BOARD if key in machine]:
        heading += "\n" + ", ".join(board)
    exits = ", ".join(f"stage {stage} {share:.1f}%" for stage, share in enumerate(quality.exit_shares))
    gain = (
        f"Speed-up {report.speed_up:.2f}x over the whole model on {report.whole.engine} "
        f"(OPS predicts {1 / quality.ours.ops:.2f}x). Exits: {exits}"
    )
    gain += "".join(f"\nNot measured on {name}: {cause}" for name, cause in report.absent_peers.items())
    sections = [heading, _speed_table(report), gain, _sustained_table(report), quality_table(quality)]
    if isinstance(report.calibration, CompoundRecord):
        whole, ours = (quality.images / speed.images_per_second for speed in (report.whole, report.ours))
        sections.append(compound_tables(report.calibration, quality, (whole, ours)))
    return "\n\n".join(sections)


def _speed_table(report: Report) -> str:
    rows = [["", "engine", "schedule", "mean ms", "p50 ms", "p90 ms", "p99 ms", "images/s", "peak MB"]]
    for name, speeds in (("rac-edge", report.engines), ("whole model", report.peers)):
        for speed in speeds:
            times = (f"{ms:.3f}" for ms in (speed.mean_ms, speed.p50_ms, speed.p90_ms, speed.p99_ms))
            memory = "-" if speed.peak_memory_mb is None else f"{speed.peak_memory_mb:.0f}"
            rows.append(
                [name, speed.engine, speed.schedule, *times, f"{speed.images_per_second:.1f}", memory]
            )
    return format_table([row[:2] + row[3:] for row in rows] if report.device == "cpu" else rows)


def _sustained_table(report: Report) -> str:
    rows = [["sustained", "images/s", "mJ/image"]]
    for name, figures in zip(("rac-edge", "whole model"), report.sustained.values(), strict=False):
        energy = figures.millijoules_per_image
        rows.append([name, f"{figures.images_per_second:.1f}", "-" if energy is None else f"{energy:.4g}"])
    return (f"{format_table(rows)}\n" if report.sustained else "") + f"Energy: {report.energy_source}"
