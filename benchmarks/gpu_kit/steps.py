"""The kit's steps. The runner starts this once for each, and keeps the files that it writes."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import combinations, product
from pathlib import Path

import numpy as np

from gpu_kit.archive import FINDINGS, Finding
from rac_benchmarks.bench.machine import describe_machine
from rac_benchmarks.bench.measure import benchmark
from rac_benchmarks.bench.report import Report, report_text
from rac_benchmarks.bench.samples import pixels_of, shuffled_samples
from rac_benchmarks.bench.trace import chrome_trace, trace
from rac_runtime import Classifier, RacError, Result
from rac_runtime.errors import summary
from rac_runtime.execute.gpu.executor import SCHEDULES
from rac_runtime.execute.gpu.lanes import assign_lanes
from rac_runtime.format.bundle import Bundle
from rac_runtime.format.storage import to_json
from rac_runtime.pixels.images import Pixels

POLICIES = ("auto", "rac", "compound")
ABOUT, BUNDLES, IMAGES, DECISIONS, FIXTURES = "kit.json", "bundles.zip", "images.zip", "cpu.npz", "tests.zip"
# How many times better than the whole model the default policy must be.
TARGETS = {"latency": 2, "throughput": 3, "energy": 2}
_SAME_DECISIONS = 0.999
_MOST_IN_A_GATE = 10
_TRACED_IMAGES = 200
_SANITIZED_IMAGES = 12
_GPU_TESTS = ("tests/runtime/test_gpu.py", "tests/calibration/test_gpu.py")
Findings = Iterator[Finding]


@dataclass(frozen=True)
class Bench:
    kit: Path
    scratch: Path
    results: Path
    rehearsal: bool

    @property
    def batch(self) -> int:
        return 4 if self.rehearsal else 64

    @property
    def limit(self) -> int | None:
        return 40 if self.rehearsal else None

    def unpacked(self) -> Path:
        """By whichever step comes to it first, so that a `setup` that ran out of time costs no other."""
        if not (done := self.scratch / "unpacked").exists():
            from gpu_kit.packing import unpack

            draft = Path(tempfile.mkdtemp(dir=self.scratch))
            unpack(self.kit / BUNDLES, draft / "bundles")
            shutil.unpack_archive(self.kit / IMAGES, draft / "images")
            draft.rename(done)
        return done

    def bundle(self, policy: str) -> Path:
        return self.unpacked() / "bundles" / policy

    def images(self, most: int | None = None) -> Pixels:
        manifest = Bundle(self.bundle("auto")).manifest
        samples = shuffled_samples(self.unpacked() / "images", manifest, self.limit or most)
        return pixels_of(samples[:most], manifest)

    def measured(self, policy: str, batch: int, limit: int | None, with_costs: bool = False) -> Report:
        options = {"device": "cuda", "batch": batch, "limit": limit, "with_costs": with_costs}
        return benchmark(self.bundle(policy), self.unpacked() / "images", sustain=batch > 1, **options).report

    def save(self, name: str, figures: object) -> None:
        (self.results / f"{name}.json").write_bytes(to_json(figures))


def each(subject: str, findings: Findings) -> Findings:
    """One failure must not cost the findings that would follow it."""
    try:
        yield from (finding._replace(text=f"{subject}: {finding.text}") for finding in findings)
    except Exception as error:
        traceback.print_exc()
        yield Finding(False, f"{subject}: {summary(error)}")


def setup(bench: Bench) -> Findings:
    bench.unpacked()
    about, machine = json.loads((bench.kit / ABOUT).read_text()), describe_machine("cuda")
    bench.save("about", about | {"machine": machine})
    for facts in (about, machine):
        yield Finding(None, ", ".join(f"{key} {value}" for key, value in facts.items()))


def decisions(bench: Bench) -> Findings:
    images, cpu = bench.images(), np.load(bench.kit / DECISIONS)

    def compare(policy: str, schedule: str) -> Findings:
        expected = Result(*(cpu[f"{policy}_{field}"][: len(images)] for field in Result._fields))
        with Classifier(bench.bundle(policy), "cuda", max_batch=bench.batch, schedule=schedule) as gpu:
            pooled = gpu.classify(images, prepared=True)
            single = Result.join([gpu.classify(image, prepared=True) for image in images[:1000]])
        for way, result in (("in batches", pooled), ("one by one", single)):
            same = result.same_decision(Result(*(column[: len(result.label)] for column in expected)))
            text = f"{same.sum()} of {len(same)} decisions {way} are the CPU's"
            yield Finding(bool(same.mean() >= _SAME_DECISIONS), text)

    # From the plainest schedule, since a fault on a GPU can spoil all that follows it in the process.
    for schedule, policy in product(reversed(SCHEDULES), POLICIES):
        yield from each(f"{policy}, {schedule}", compare(policy, schedule))


def speed(bench: Bench) -> Findings:
    def gain(policy: str, name: str, ratio: float | None, figures: str) -> Finding:
        judged = policy == "auto" and not bench.rehearsal
        text = f"{name} {ratio:.2f}x better ({figures})" if ratio else f"{name} {figures}"
        return Finding(
            (ratio or 0) >= TARGETS[name] if judged else None, text + f", target {TARGETS[name]}x" * judged
        )

    def compare(policy: str, batch: int) -> Findings:
        report = bench.measured(policy, batch, bench.limit)
        print(report_text(report), end="\n\n")
        bench.save(f"{policy}-batch{batch}", report)
        schedules = f"ours runs as {report.ours.schedule}, and the whole model as {report.whole.schedule}"
        yield Finding(report.whole.schedule != "streams", schedules)
        if batch == 1:
            times = f"{report.ours.mean_ms:.3f} against {report.whole.mean_ms:.3f} ms"
            yield gain(policy, "latency", report.speed_up, times)
            return
        (rate, energy), (whole_rate, whole_energy) = (
            (side.images_per_second, side.millijoules_per_image)
            for side in map(report.sustained.get, ("ours", "whole"))
        )
        yield gain(policy, "throughput", rate / whole_rate, f"{rate:,.0f} against {whole_rate:,.0f} a second")
        figures = f"{energy:.2f} against {whole_energy:.2f} mJ" if energy else report.energy_source
        yield gain(policy, "energy", energy and whole_energy / energy, figures)

    for policy, batch in (("auto", 1), ("auto", bench.batch), ("rac", 1), ("compound", 1)):
        yield from each(f"{policy}, batch {batch}", compare(policy, batch))


def costs(bench: Bench) -> Findings:
    staged = next(policy for policy in POLICIES if len(Bundle(bench.bundle(policy)).manifest.plan.stages) > 1)
    profile = bench.measured(staged, 1, bench.limit or 256, with_costs=True).cost_profile
    bench.save("cost-profile", profile)
    yield Finding(True, str(profile))


def timeline(bench: Bench) -> Findings:
    from gpu_kit.operations import operations

    images = bench.images(_TRACED_IMAGES)

    def counted(bundle: Bundle) -> Findings:
        plan, whole = bundle.manifest.plan, bundle.manifest.whole
        counts = operations(bundle, plan) | operations(bundle, whole)
        stages = [sum(counts[part.name] for part in stage.parts) for stage in plan.stages]
        gates = [counts[stage.parts[-1].name] for stage in plan.stages]
        text = f"operations by stage {stages}, of which in gates {gates}; the whole model {counts['whole']}"
        yield Finding(max(gates) <= _MOST_IN_A_GATE, text)

    def traced(bundle: Bundle) -> Findings:
        plan = bundle.manifest.plan
        traces = trace(bundle, images, "torch", None, plan.defaults)
        bench.save(f"{bundle.path.name}-trace", chrome_trace(traces))
        early = [image for image in traces if image.exit < len(plan.stages) - 1]
        strays = sum(
            p.name in image.spans for image in early for s in plan.stages[image.exit + 1 :] for p in s.parts
        )
        yield Finding(
            not strays if early else None, f"{strays} parts ran after the exits of {len(early)} images"
        )
        if any(slot.lane for stage in plan.stages for slot in assign_lanes(stage)):
            overlapping = sum(
                any(
                    a.start_ns < b.end_ns and b.start_ns < a.end_ns
                    for a, b in combinations(image.spans.values(), 2)
                )
                for image in traces
            )
            yield Finding(overlapping > 0, f"parts overlap on {overlapping} of {len(traces)} images")

    for check, policy in product((traced, counted), POLICIES):
        yield from each(policy, check(Bundle(bench.bundle(policy))))


def tests(bench: Bench) -> Findings:
    shutil.unpack_archive(bench.kit / FIXTURES, work := bench.scratch / "tests")
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # the machine's own are slow, and may not suit ours
    options = ["-v", "-p", "no:cacheprovider", "--tb=short", "--work", work]
    outcome, last = _watched([sys.executable, "-m", "pytest", *options, *_GPU_TESTS])
    yield Finding(outcome and " passed" in last, last)


def sanitizer(bench: Bench) -> Findings:
    # Probing the schedules makes calls that may fail, and those are no faults of memory.
    tool = ["compute-sanitizer", "--report-api-errors", "no", "--error-exitcode", "1"]
    line = [sys.executable, "-m", "gpu_kit.steps", "exercise", *sys.argv[2:]]
    if bench.rehearsal:
        yield Finding(_watched(line)[0], "the sanitizer's program, run without it")
    elif shutil.which(tool[0]):
        outcome, last = _watched([*tool, *line])
        yield Finding(outcome, f"compute-sanitizer says {last}")
    else:
        yield Finding(False, "compute-sanitizer is not on the PATH")


def exercise(bench: Bench) -> Findings:
    """What the sanitizer watches: both paths of each plan under each schedule."""
    images = bench.images(_SANITIZED_IMAGES)
    for schedule, policy in product(reversed(SCHEDULES), POLICIES):
        with Classifier(bench.bundle(policy), "cuda", max_batch=2, schedule=schedule) as gpu:
            gpu.time_stages(images[:2])  # also those that these images do not reach
            gpu.classify(images, prepared=True)
            for image in images:
                gpu.classify(image, prepared=True)
        yield Finding(None, f"{policy}, {schedule}: ran to its end")


def _watched(line: list[object]) -> tuple[bool, str]:
    """Whether it succeeded, and its last line. Lines pass on as they come, so a time limit loses none."""
    last = "nothing"
    with subprocess.Popen(list(map(str, line)), stdout=subprocess.PIPE, text=True) as process:
        for printed in process.stdout or ():
            print(printed, end="")
            last = printed.strip("= \n") or last
    return not process.returncode, last


_STEPS: dict[str, Callable[[Bench], Findings]] = {
    "trace": timeline,
    **{step.__name__: step for step in (setup, decisions, speed, costs, tests, sanitizer, exercise)},
}


def main(step: str, kit: str, scratch: str, results: str, rehearsal: str) -> None:
    try:
        for finding in _STEPS[step](Bench(Path(kit), Path(scratch), Path(results), bool(rehearsal))):
            with Path(results, FINDINGS).open("a") as findings:
                print(json.dumps(finding), file=findings)
    except RacError as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main(*sys.argv[1:])
