"""Rewrites the marked tables of the README and the docs from benchmarks/results."""

import json
import re
from collections.abc import Iterator
from typing import Any

from rac_benchmarks.papers.tables import TABLES, markdown
from workloads import HERE, RESULTS, TITLES

Rows = Iterator[list[object]]
Results = dict[str, Any]
_PRECISIONS = ("fp32", "int8")
_ENGINES = {"onnx": "ORT", "openvino": "OV", "torch": "PyTorch"}


def _variants(results: Results) -> Iterator[tuple[list[object], Any]]:
    for title, figures in results.items():
        for precision in _PRECISIONS:
            yield [title, precision.upper()], figures[precision]


def _on(speeds: list[Any], engine: str) -> Any:
    return next(speed for speed in speeds if speed["engine"] == engine)


def _ms(milliseconds: float) -> str:
    return f"{milliseconds:.2f}" if milliseconds < 20 else f"{milliseconds:.0f}"


def headline(results: Results) -> Rows:
    yield [
        "model, images",
        "FP32 speed-up",
        "INT8 speed-up",
        "accuracy: model, FP32 bundle, INT8 bundle",
        "no decision",
    ]
    for title, figures in results.items():
        points = [figures[precision]["points"]["balanced"] for precision in _PRECISIONS]
        accuracies = [points[0]["whole_accuracy"], *(point["quality"]["accuracy"] for point in points)]
        gains = (f"{figures[precision]['bench'][0]['speed_up']:.1f}x" for precision in _PRECISIONS)
        yield [
            title,
            *gains,
            ", ".join(f"{a:.2f}%" for a in accuracies),
            f"{points[0]['quality']['no_decision']:.1f}%",
        ]


def speed(results: Results) -> Rows:
    setting = ["workload", "precision", "batch", "threads", "speed-up", "engines"]
    yield [*setting, "mean ms", "p99 ms", "peak MB", "on ORT alone", "rac-run images/s"]
    for label, figures in _variants(results):
        for row in figures["bench"]:
            ours, whole, run = row["ours"], row["whole"], row["rac_run"]
            same_engine = _on(row["peers"], ours["engine"])
            yield [
                *label,
                row["batch"],
                row["threads"],
                f"**{row['speed_up']:.2f}x**",
                f"{_ENGINES[ours['engine']]} / {_ENGINES[whole['engine']]}",
                *(f"{_ms(ours[key])} / {_ms(whole[key])}" for key in ("mean_ms", "p99_ms")),
                f"{ours['peak_memory_mb']:.0f} / {same_engine['peak_memory_mb']:.0f}",
                f"{_on(row['peers'], 'onnx')['mean_ms'] / _on(row['engines'], 'onnx')['mean_ms']:.2f}x",
                f"{run['images'] / run['seconds']:.0f}",
            ]


def quality(results: Results) -> Rows:
    yield "workload|precision|point|accuracy (model)|no decision|wrong (max-softmax)|early|OPS".split("|")
    for label, figures in _variants(results):
        points = figures["points"]
        for name, point in points.items():
            if name == "balanced" or (label[1] == "FP32" and point["point"] != points["balanced"]["point"]):
                q = point["quality"]
                yield [
                    *label,
                    name + ("" if point["point"]["certified"] else ", uncertified"),
                    f"{q['accuracy']:.2f} ({point['whole_accuracy']:.2f})",
                    f"{q['no_decision']:.2f}",
                    f"{q['wrong']:.2f} ({point['max_softmax_wrong_at_equal_no_decision']:.2f})",
                    f"{q['early']:.1f}",
                    f"{q['ops']:.3f}",
                ]


def overheads(results: Results) -> Rows:
    yield "workload|precision|cut trunk, ORT|OV|scheduler µs|first answer s, ORT|OV|export".split("|")
    for label, figures in _variants(results):
        starts = figures["start_seconds"].values()
        yield [
            *label,
            *(f"{ratio - 1:+.1%}" for ratio in figures["cut_trunk_ratio"].values()),
            f"{figures['scheduler_microseconds']:.1f}",
            *(f"{max(start.values()):.2f}" for start in starts),
            f"{figures['export']['seconds']:.0f} s, {figures['export']['peak_memory_mb'] / 1000:.1f} GB",
        ]


def slow_tail(results: Results) -> Rows:
    yield ["workload", "default: speed-up", "p99", "`--max-latency 1.2x`: speed-up", "p99"]
    for title, figures in results.items():
        default = figures["fp32"]["bench"][0]
        sides = default, figures.get("latency_limited", default)
        ratios = (r for s in sides for r in (s["speed_up"], s["ours"]["p99_ms"] / s["whole"]["p99_ms"]))
        yield [title, *(f"{ratio:.2f}x" for ratio in ratios)]


def long_runs(results: Results) -> Rows:
    yield ["images", "seconds", "peak MB"]
    for run in results["VGG16/C10"]["long_runs"]:
        yield [f"{run['images']:,}", f"{run['seconds']:.1f}", run["peak_memory_mb"]]


def calibration(results: Results) -> Rows:
    yield ["workload", "before the trunk's end", "calibrate"]
    for title, figures in results.items():
        cost, parts = figures["calibrate"], figures["fp32"]["calibration"]["parts"]
        yield [
            title,
            ", ".join(f"`{name}`" for name in parts),
            f"{cost['seconds'] / 60:.0f} min, {cost['peak_memory_mb'] / 1000:.1f} GB",
        ]


def policies(results: Results) -> Rows:
    others, auto = json.loads((RESULTS / "policies.json").read_text()), results["VGG16/C10"]["fp32"]
    default, searches, small = auto["points"]["balanced"], others["ablations"], others["small net"]

    def row(name: str, q: Any) -> list[object]:
        shares = (f"{q[key]:.2f}" for key in ("accuracy", "no_decision", "wrong", "early"))
        return [name, *shares, f"{q['ops']:.3f}"]

    def plain(accuracy: float, ops: float = 1.0) -> dict[str, float]:
        return {"accuracy": accuracy, "no_decision": 0, "wrong": 100 - accuracy, "early": 0, "ops": ops}

    yield ["", "accuracy", "no decision", "wrong", "early", "OPS"]
    yield row("whole model", plain(default["whole_accuracy"]))
    yield row("one distilled net", plain(small["accuracy"], small["ops"]))
    for kind, name in (("specialist", "specialists"), ("bank", "banks"), ("front", "front nets")):
        yield row(f"`auto`, {name} only", searches[kind]["quality"])
    yield row("**`auto`**", searches["front+specialist+bank"]["quality"])
    yield row("`auto`, 1,000 validation images", searches["1000 validation images"]["quality"])


def resampling(_: Results) -> Rows:
    drops = ["drop over 0.5", "the same, on images not drawn"]
    yield ["validation images", *drops, "no decision over budget", "median OPS", "OPS at most 0.6"]
    for images, row in json.loads((RESULTS / "policies.json").read_text())["splits"].items():
        _, *failures, ops, cheap = row.values()
        yield [f"{int(images):,}", *failures, f"{ops:.3f}", cheap]


def corruptions(_: Results) -> Rows:
    papers = json.loads((RESULTS / "rac.json").read_text())
    yield ["", "`auto`: accuracy", "no decision", "wrong", "`rac`: accuracy", "no decision", "wrong"]
    for pair, title in (("cifar10/vgg16", "VGG16/C10"), ("cifar100/resnet34", "R56/C100")):
        reports = [papers[pair][f"robustness-{policy}"]["corruptions"] for policy in ("auto", "rac")]
        for name in reports[0]:
            sides = [(report[name]["ours"], report[name]["max_softmax"]) for report in reports]
            cells = (f"{ours[key]:.1f} / {theirs[key]:.1f}" for ours, theirs in sides for key in ours)
            yield [f"**{title}**, clean" if name == "clean" else name, *cells]


def families(_: Results) -> Rows:
    yield "family|model|speed-up|mean ms|accuracy (model)|no decision|`fast`: speed-up|accuracy".split("|")
    for family, figures in json.loads((RESULTS / "families.json").read_text()).items():
        (speed, fast_speed), points = figures["bench"].values(), figures["points"]
        default, fast = (points[name]["quality"] for name in ("balanced", "fast"))
        yield [
            family,
            f"`{figures['model']}`",
            f"**{speed['speed_up']:.2f}x**",
            f"{_ms(speed['ours']['mean_ms'])} / {_ms(speed['whole']['mean_ms'])}",
            f"{default['accuracy']:.2f} ({points['balanced']['whole_accuracy']:.2f})",
            f"{default['no_decision']:.2f}",
            f"{fast_speed['speed_up']:.2f}x",
            f"{fast['accuracy']:.2f}",
        ]


def scale(_: Results) -> Rows:
    yield ["images", "minutes", "peak GB"]
    for name, cost in json.loads((RESULTS / "scale.json").read_text()).items():
        minutes = f"{cost['seconds'] / 60:.1f}" if "seconds" in cost else "not timed"
        yield [name, minutes, f"{cost['peak_memory_mb'] / 1000:.1f}"]


def c_calls(_: Results) -> Rows:
    yield ["frame", "Python ms", "C ms", "C adds µs"]
    for name, row in json.loads((RESULTS / "c-api.json").read_text())["calls"].items():
        yield [name, f"{row['python_ms']:.3f}", f"{row['c_ms']:.3f}", f"{row['added_us']:+.1f}"]


def c_memory(_: Results) -> Rows:
    yield ["", "resident MB after a tenth", "after half", "at the end"]
    for name, sizes in json.loads((RESULTS / "c-api.json").read_text())["resident_kb_by_tenths"].items():
        yield [name, *(f"{sizes[tenth] * 1024 / 1e6:.1f}" for tenth in (0, 4, 9))]


def gpu(_: Results) -> Rows:
    yield ["check", "outcome", "finding"]
    if not (path := RESULTS / "gpu.json").exists():
        yield ["all", "not run", "nothing has run on a GPU yet"]
        return
    for step, findings in json.loads(path.read_text())["findings"].items():
        if not findings:
            yield [step, "not run", ""]
        for passed, text in findings[:-1] if findings and findings[-1][0] else findings:
            yield [step, {None: "", True: "passed", False: "FAILED"}[passed], text.replace("|", "/")]


def write_tables() -> None:
    results = {title: json.loads((RESULTS / f"{name}.json").read_text()) for name, title in TITLES.items()}
    of_workloads = (headline, speed, quality, overheads, slow_tail, long_runs, calibration, policies)
    others = (resampling, corruptions, families, scale, c_calls, c_memory, gpu)
    tables = {table.__name__: table(results) for table in (*of_workloads, *others)}
    for name, table in TABLES.items():
        paper = "rac" if name.startswith("rac") else "compound"
        tables[name] = table.rows(json.loads((RESULTS / f"{paper}.json").read_text()))

    def fresh(marker: re.Match[str]) -> str:
        return marker[1] + markdown(tables[marker[2]])

    for page in (
        HERE.parent / name for name in ("README.md", "docs/benchmarks.md", "docs/papers.md", "docs/gpu.md")
    ):
        page.write_text(re.sub(r"(<!-- table: ([\w-]+) -->\n\n)(?:\|.*\n)*", fresh, page.read_text()))


if __name__ == "__main__":
    write_tables()
