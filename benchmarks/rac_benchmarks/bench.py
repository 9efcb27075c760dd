"""Times a bundle and its whole model in turns, on the same real images."""

import math
from collections.abc import Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import Struct

from rac_benchmarks.contender import Contender
from rac_benchmarks.machine import describe_machine
from rac_runtime import RacError, Result
from rac_runtime.bundle import Bundle
from rac_runtime.classifier import batched
from rac_runtime.costs import CostProfile
from rac_runtime.folders import labelled_files
from rac_runtime.quality import Comparison, compare, format_table, quality_table
from rac_runtime.summary import compound_tables

# Turns are long enough for warm caches, and short enough that a drifting machine slows both alike.
_IMAGES_PER_TURN = 256
_BYTES_PER_TURN = 8 << 20


class Speed(Struct, frozen=True):
    """Latencies are per call, of a full batch."""

    mean_ms: float
    p50_ms: float
    p90_ms: float
    p99_ms: float
    images_per_second: float
    peak_memory_mb: float | None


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
    quality: Comparison
    cost_profile: CostProfile
    calibration: dict[str, Any]
    machine: dict[str, str]


def benchmark(
    bundle: Path,
    data: Path,
    *,
    device: str = "cpu",
    engine: str | None = None,
    threads: int | None = None,
    batch: int = 1,
    limit: int | None = None,
    point: str | None = None,
    thresholds: Mapping[str, float] | None = None,
) -> Report:
    """Decoding is not timed. Images go in a fixed shuffled order, so that batches mix the classes."""
    manifest = Bundle(bundle).manifest
    files = labelled_files(data, manifest.classes)
    samples = [files[i] for i in np.random.default_rng(0).permutation(len(files))[:limit]]
    if len(samples) < batch:
        raise RacError(f"a batch of {batch} needs that many images, and there are {len(samples)}")
    per_turn = min(_IMAGES_PER_TURN, _BYTES_PER_TURN / math.prod(manifest.preprocessing.shape))
    options = {"device": device, "engine": engine, "threads": threads, "max_batch": batch}
    results: tuple[list[Result], list[Result]] = ([], [])
    seconds: tuple[list[float], list[float]] = ([], [])
    stage_seconds: list[float] = []
    with ExitStack() as stack:
        contenders = [
            stack.enter_context(closing(Contender(bundle, **options, **own)))
            for own in ({"point": point, "thresholds": thresholds}, {"whole": True})
        ]
        for turn, group in enumerate(batched(samples, batch * math.ceil(per_turn / batch))):
            images = np.stack([manifest.preprocessing.prepare(path) for path, _ in group])
            for side in (turn % 2, 1 - turn % 2):
                if not turn:
                    contenders[side].time(images, batch)  # so that every stage has run before it is timed
                    stage_seconds += contenders[side].stage_seconds(images, batch)
                result, times = contenders[side].time(images, batch)
                results[side].append(result)
                seconds[side].extend(times[: len(images) // batch])
        ours, whole = (_speed(s, batch, c.peak_memory_mb()) for s, c in zip(seconds, contenders, strict=True))

    quality = compare(
        Result.join(results[0]),
        Result.join(results[1]),
        np.array([label for _, label in samples]),
        manifest.plan.exit_ops(manifest.whole),
        manifest.calibration["validation"]["added_parameters"],
    )
    settings, machine = contenders[0].settings, describe_machine(device)
    works = [stage.work for stage in (*manifest.plan.stages, *manifest.whole.stages)]
    target = f"{_hardware(machine, settings.threads)}, {settings.engine}, batch {batch}"
    return Report(
        device=device,
        engine=settings.engine,
        precision=manifest.precision,
        threads=settings.threads,
        batch=batch,
        point=point,
        thresholds=settings.thresholds,
        speed_up=whole.mean_ms / ours.mean_ms,
        ours=ours,
        whole=whole,
        quality=quality,
        cost_profile=CostProfile.fitted(target, works, stage_seconds),
        calibration=manifest.calibration,
        machine=machine,
    )


def _speed(seconds: list[float], batch: int, peak_memory_mb: float | None) -> Speed:
    mean = float(np.mean(seconds))
    p50, p90, p99 = (1e3 * np.percentile(seconds, [50, 90, 99])).tolist()
    return Speed(1e3 * mean, p50, p90, p99, batch / mean, peak_memory_mb)


def _hardware(machine: Mapping[str, str], threads: int) -> str:
    return machine.get("gpu") or f"{machine['cpu']}, threads {threads}"


def report_text(report: Report) -> str:
    rows = [["", "mean ms", "p50 ms", "p90 ms", "p99 ms", "images/s", "peak MB"]]
    for name, speed in (("rac-edge", report.ours), ("whole model", report.whole)):
        times = (f"{ms:.3f}" for ms in (speed.mean_ms, speed.p50_ms, speed.p90_ms, speed.p99_ms))
        memory = "-" if speed.peak_memory_mb is None else f"{speed.peak_memory_mb:.0f}"
        rows.append([name, *times, f"{speed.images_per_second:.1f}", memory])
    hardware = _hardware(report.machine, report.threads)
    quality = report.quality
    exits = ", ".join(f"stage {stage} {share:.1f}%" for stage, share in enumerate(quality.exit_shares))
    setting = f"{quality.images} images, batch {report.batch}, {report.precision}, {report.engine}"
    gain = f"Speed-up {report.speed_up:.2f}x (OPS predicts {1 / quality.ours.ops:.2f}x). Exits: {exits}"
    sections = [f"{setting} on {hardware}", format_table(rows), gain, quality_table(quality)]
    if report.calibration["policy"] == "compound":
        seconds = (
            quality.images / report.whole.images_per_second,
            quality.images / report.ours.images_per_second,
        )
        sections.append(compound_tables(report.calibration, quality, seconds))
    return "\n\n".join(sections)
