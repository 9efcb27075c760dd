"""Times a bundle and its whole model in turns, on the same real images."""

import math
from collections.abc import Mapping
from contextlib import ExitStack, closing
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rac_benchmarks.bench.contender import Contender
from rac_benchmarks.bench.energy import NoSensor, Sensor, find_sensor
from rac_benchmarks.bench.machine import describe_machine, installed_cpu_engines
from rac_benchmarks.bench.report import Report, Speed, Sustained, hardware
from rac_benchmarks.bench.samples import labels_of, pixels_of, shuffled_samples
from rac_benchmarks.bench.yardstick import Yardstick
from rac_runtime import RacError, Result
from rac_runtime.costs import CostProfile
from rac_runtime.execute.gpu.device import is_jetson
from rac_runtime.format.bundle import Bundle, part_file
from rac_runtime.format.manifest import Manifest
from rac_runtime.labelled import Sample
from rac_runtime.pixels.images import Pixels
from rac_runtime.pixels.intake import batched
from rac_runtime.quality import Labels

ALL = "all"
# Turns are long enough for warm caches, and short enough that a drifting machine slows all alike.
_IMAGES_PER_TURN = 128
_BYTES_PER_TURN = 4 << 20
_SUSTAINED_SECONDS = 2.0
_SUSTAINED_BYTES = 256 << 20


class Measurement(NamedTuple):
    """The figures, and what they were worked out from."""

    report: Report
    samples: list[Sample]
    labels: Labels
    ours: Result
    trunk: Result
    seconds: tuple[list[float], list[float]]
    """Of each call: ours, then the whole model's."""


def benchmark(
    bundle: Path,
    data: Path,
    *,
    device: str = "cpu",
    engine: str | None = None,
    schedule: str | None = None,
    threads: int | None = None,
    batch: int = 1,
    limit: int | None = None,
    point: str | None = None,
    thresholds: Mapping[str, float] | None = None,
    with_costs: bool = False,
    sustain: bool = True,
) -> Measurement:
    """Decoding is not timed. The engine "all" is each that is installed, and the fastest counts."""
    stored = Bundle(bundle)
    manifest = stored.manifest
    samples = shuffled_samples(data, manifest, limit)
    if len(samples) < batch:
        raise RacError(f"a batch of {batch} needs that many images, and there are {len(samples)}")
    installed, absent = _engines(stored, device)
    with ExitStack() as stack:

        def enter(**own: object) -> Contender:
            return stack.enter_context(
                closing(Contender(bundle, device=device, threads=threads, max_batch=batch, **own))
            )

        chosen = [name for name in installed if name != "torch"] if engine == ALL else [engine]
        engines = [
            enter(engine=e, schedule=schedule, point=point, thresholds=thresholds) for e in chosen or [None]
        ]
        peers = []
        for name in dict.fromkeys([engines[0].settings.engine, *installed]):
            try:
                peers.append(enter(engine=name, whole=True))
            except RacError as error:
                if not peers:
                    raise
                absent[name] = str(error)
        first_turn = race([*engines, *peers], samples, manifest)
        speeds = {contender: _speed(contender) for contender in (*engines, *peers)}
        ours, whole = (
            min(side, key=lambda contender: speeds[contender].mean_ms) for side in (engines, peers)
        )
        machine, settings = describe_machine(device), ours.settings
        sides = {"ours": ours, "whole": whole}
        sustained, energy_source = (
            _sustain(sides, samples, manifest, device) if sustain else ({}, "not measured")
        )
        costs = None
        if with_costs:
            works = [stage.work for stage in (*manifest.plan.stages, *manifest.whole.stages)]
            setting = (hardware(machine, settings.threads), settings.engine, manifest.precision)
            target = f"{', '.join(setting)}, batch {batch}"
            same = next((peer for peer in peers if peer.settings.engine == settings.engine), whole)
            costs = CostProfile.fitted(
                target, works, ours.stage_seconds(first_turn) + same.stage_seconds(first_turn)
            )

    if manifest.original:  # the model that was timed is a rounded copy
        yardstick = Yardstick.of(bundle, samples, device=device, threads=threads, engine=settings.engine)
    else:
        yardstick = Yardstick(manifest, samples, Result.join(whole.results))
    result = Result.join(ours.results)
    report = Report(
        device=device,
        engine=settings.engine,
        precision=manifest.precision,
        threads=settings.threads,
        batch=batch,
        point=point,
        thresholds=settings.thresholds,
        speed_up=speeds[whole].mean_ms / speeds[ours].mean_ms,
        ours=speeds[ours],
        whole=speeds[whole],
        engines=[speeds[contender] for contender in engines],
        peers=[speeds[contender] for contender in peers],
        absent_peers=absent,
        sustained=sustained,
        energy_source=energy_source,
        quality=yardstick.compare(result, settings.thresholds),
        cost_profile=costs,
        calibration=manifest.calibration,
        machine=machine,
    )
    seconds = ours.seconds, whole.seconds
    return Measurement(report, samples, labels_of(samples), result, yardstick.model, seconds)


def _engines(bundle: Bundle, device: str) -> tuple[list[str], dict[str, str]]:
    """Those that might run the whole model fastest here, and why an installed one cannot."""
    if device != "cpu":
        return ["trt"] * bool(bundle.manifest.tensorrt), {}
    installed = installed_cpu_engines() + ["torch"] * bool(find_spec("torch"))
    if "torch" in installed and part_file(bundle.manifest.whole.parts[0], "json") not in bundle.checksums:
        return installed[:-1], {"torch": "only a bundle exported with --engine torch has parts for it"}
    return installed, {}


def race(contenders: list[Contender], samples: list[Sample], manifest: Manifest) -> Pixels:
    """Returns the first turn's images."""
    batch = contenders[0].batch
    per_turn = min(_IMAGES_PER_TURN, _BYTES_PER_TURN / math.prod(manifest.preprocessing.shape))
    turns = list(batched(samples, batch * math.ceil(per_turn / batch)))
    for number, group in enumerate(turns):
        images = pixels_of(group, manifest)
        for contender in contenders[:: -1 if number % 2 else 1]:
            contender.take_turn(images)
    return pixels_of(turns[0], manifest)


def _speed(contender: Contender) -> Speed:
    mean, settings = float(np.mean(contender.seconds)), contender.settings
    p50, p90, p99 = (1e3 * np.percentile(contender.seconds, [50, 90, 99])).tolist()
    rate, memory = contender.batch / mean, contender.peak_memory_mb()
    return Speed(settings.engine, settings.schedule, 1e3 * mean, p50, p90, p99, rate, memory)


def _sustain(
    sides: dict[str, Contender], samples: list[Sample], manifest: Manifest, device: str
) -> tuple[dict[str, Sustained], str]:
    """Each side flat out for some seconds, twice, since energy counters move in coarse steps."""
    sensor: Sensor | None = None
    try:
        sensor = find_sensor(device != "cpu", is_jetson())
        source = sensor.name
    except NoSensor as cause:
        source = f"not measured, since {cause}"
    if sensor is None and device == "cpu":
        return {}, source
    slowest = max(float(np.mean(side.seconds)) / side.batch for side in sides.values())
    count = min(_SUSTAINED_BYTES / math.prod(manifest.preprocessing.shape), _SUSTAINED_SECONDS / slowest)
    images = pixels_of(samples[: max(round(count), sides["ours"].batch)], manifest)
    totals = {name: np.zeros(3) for name in sides}
    for side in sides.values():
        side.hold(images)
    for name in (*sides, *reversed(sides)):
        work = partial(sides[name].sustain, _SUSTAINED_SECONDS)
        try:
            counts, joules = sensor.measure(work) if sensor else (work(), 0.0)
        except NoSensor as cause:
            sensor, source, counts, joules = None, f"not measured, since {cause}", work(), 0.0
        totals[name] += (*counts, joules)
    figures = {name: total.tolist() for name, total in totals.items()}
    return {
        name: Sustained(done / seconds, 1e3 * joules / done if sensor else None)
        for name, (done, seconds, joules) in figures.items()
    }, source
