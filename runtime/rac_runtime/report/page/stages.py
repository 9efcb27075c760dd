"""The plan, with what became of the images at each stage."""

from typing import NamedTuple

from rac_runtime.format.plan import Part
from rac_runtime.quality import percent_of
from rac_runtime.report.page.findings import Findings


class StageView(NamedTuple):
    """Shares are in percent of all images, and costs in percent of the whole model's MACs."""

    number: int
    parts: list[tuple[Part, str, float]]
    """Each with its description and cost."""
    reached: float
    answered: float
    declined: float
    right: float | None
    """Among the answers."""
    spent: float
    """By an image that ends here."""


def stages(findings: Findings) -> list[StageView]:
    manifest, ours = findings.manifest, findings.ours
    plan, whole_macs = manifest.plan, manifest.whole.stages[0].work.macs
    spent, described = (
        plan.exit_ops(manifest.whole, findings.thresholds),
        manifest.calibration.parts,
    )
    running = dict(enumerate(plan.stages))
    if plan.takes_shortcut(findings.thresholds):
        running = {len(plan.stages) - 1: plan.shortened().stages[0]}

    def view(number: int) -> StageView:
        ended = ours.exit == number
        right = (ours.label == findings.labels)[ended & ours.decided]
        return StageView(
            number,
            [(p, described.get(p.name, ""), 100 * p.macs / whole_macs) for p in running[number].parts],
            percent_of(ours.exit >= number),
            percent_of(ended & ours.decided),
            percent_of(ended & ~ours.decided),
            percent_of(right) if len(right) else None,
            100 * spent[number],
        )

    return list(map(view, running))
