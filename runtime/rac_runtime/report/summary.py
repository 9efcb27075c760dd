"""Tables of what a policy did, for rac-calibrate and rac-bench."""

from rac_runtime.format.figures import Comparison, Quality
from rac_runtime.format.manifest import Manifest
from rac_runtime.format.plan import OperatingPoint, Plan
from rac_runtime.format.record import AutoRecord, CompoundRecord, Recheck
from rac_runtime.quality import format_table, quality_table

_POINT_COLUMNS = ("point", "accuracy", "no decision", "wrong", "OPS")


def calibration_tables(manifest: Manifest) -> str:
    record = manifest.calibration
    tables = [quality_table(record.validation)]
    if isinstance(record, AutoRecord):
        tables.append(_points_table(manifest.plan, record))
    elif isinstance(record, CompoundRecord):
        tables.append(compound_tables(record, record.validation, None))
    return "\n\n".join(tables)


def _points_table(plan: Plan, record: AutoRecord) -> str:
    """The operating points on the validation images, and what is guaranteed of them."""
    rows = [[*_POINT_COLUMNS, "expected speed-up", ""]]
    for name, point in plan.points.items():
        rows.append(_point_row(name, record.points[name], f"{record.expected_speed_up[name]:.2f}x", point))
    asked = record.guarantees
    other = (
        f"at most {asked.max_error:g}% of answers are wrong"
        if asked.max_error
        else f"at most {record.no_decision_budget:.3g}% of images get no decision"
    )
    return (
        f"{format_table(rows)}\n\nThe default is balanced. The slowest images should take "
        f"{record.expected_worst_latency:.2f}x the whole model's time.\n"
        "Certified means, each at 95% confidence: "
        f"accuracy is at most {asked.max_accuracy_drop:g} points under the model's; {other}."
    )


def recheck_table(manifest: Manifest, recheck: Recheck) -> str:
    plan, rows = manifest.plan, [[*_POINT_COLUMNS, "thresholds", ""]]
    for name, quality in recheck.points.items():
        point = plan.points.get(name, OperatingPoint(plan.defaults, False))
        thresholds = ", ".join(f"{key} {value:.3f}" for key, value in point.thresholds.items())
        rows.append(_point_row(name if plan.points else "", quality, thresholds, point))
    certified = any(point.certified for point in plan.points.values())
    return (
        f"Rechecked on {recheck.on} with {recheck.images:,} images, "
        f"where the model in fp32 scores {recheck.trunk_accuracy:.2f}%\n{format_table(rows)}"
        + f"\nThe certificate holds for {manifest.certificate}"
        * certified
    )


def _point_row(name: str, quality: Quality, detail: str, point: OperatingPoint) -> list[str]:
    shares = (f"{share:.2f}%" for share in (quality.accuracy, quality.no_decision, quality.wrong))
    return [name, *shares, f"{quality.ops:.3f}", detail, "certified" if point.certified else "uncertified"]


def selected_classes(record: CompoundRecord, comparison: Comparison) -> tuple[int, int, int]:
    """On anchors and their supporting classes: the whole model's right answers, our gain, and its errors."""
    selected = {label for classes in record.pairs for label in classes}
    counts = [row for row in comparison.classes if row.label in selected]
    before = sum(row.trunk_right for row in counts)
    return before, sum(row.right for row in counts) - before, sum(row.images for row in counts) - before


def compound_tables(
    record: CompoundRecord, comparison: Comparison, seconds: tuple[float, float] | None
) -> str:
    """Tables II to IV of Compound CNNs. `seconds` is the whole model's time for all images, then ours."""
    before, gained, room = selected_classes(record, comparison)
    ours, whole = comparison.ours, comparison.whole
    tables = {
        "II. The anchors and their supporting classes, relative to the whole model's right answers there": {
            "pairs kept": f"{len(record.pairs)} of {len(record.anchors)}",
            "gain": _share(gained, before),
            "max possible gain": _share(room, before),
            "efficiency": _share(gained, room),
        },
        "III. All classes": {
            "gain": f"{ours.accuracy - whole.accuracy:+.2f} points",
            "max possible gain": f"{100 * room / comparison.images:.2f} points",
            "accuracy": f"{ours.accuracy:.2f}%",
            "answered by specialists": f"{ours.early:.2f}%",
        },
        "IV. Overhead": {
            "OPS increase": _share(ours.ops - 1, 1),
            "whole model's time": f"{seconds[0]:.3f} s" if seconds else "see rac-bench",
            "time increase": _share(seconds[1] - seconds[0], seconds[0]) if seconds else "see rac-bench",
        },
    }
    return "\n\n".join(f"{title}\n{format_table([list(t), list(t.values())])}" for title, t in tables.items())


def _share(part: float, total: float) -> str:
    return f"{100 * part / total:+.2f}%" if total else "-"
