"""The auto policy: whichever front nets, specialists and banks pay on the target, with fused gates."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from rac_calibration.auto.candidates import train_pool
from rac_calibration.auto.cascade import Cascade
from rac_calibration.auto.certification import Certification
from rac_calibration.auto.forecast import LADDER_DELTAS
from rac_calibration.auto.local_costs import measure_costs
from rac_calibration.auto.pool import KINDS, TRUNK, Pool
from rac_calibration.auto.selection import Selection
from rac_calibration.graph.capture import capture
from rac_calibration.graph.operations import Graph
from rac_calibration.graph.trunk import Trunk
from rac_calibration.parts.fused_gates import ShortcutGate
from rac_calibration.parts.teaching import check_minutes
from rac_calibration.policy import Design
from rac_calibration.prepare.job import Job
from rac_calibration.proof.points import rung_of
from rac_calibration.targets import Guarantees
from rac_runtime import RacError
from rac_runtime.costs import CostProfile
from rac_runtime.errors import log
from rac_runtime.format.bundle import as_evidence
from rac_runtime.format.plan import DEFAULT_POINT, Shortcut, TensorSpec, Threshold
from rac_runtime.format.record import AutoRecord
from rac_runtime.format.storage import to_json

_PROFILE = "cost-profile.json"
_LOWEST = {"delta": 0.0, "overrule": 0.5, "abstain": 0.0}


@dataclass(frozen=True)
class AutoPolicy:
    """`costs` is by default this machine's at batch 1. `parts` are the kinds that the plan may use."""

    guarantees: Guarantees = field(default_factory=Guarantees)
    costs: CostProfile | None = None
    time_budget: float | None = None
    parts: Sequence[str] = KINDS

    def __post_init__(self) -> None:
        check_minutes(self.time_budget)
        if unknown := set(self.parts) - set(KINDS):
            raise RacError(f"there is no kind of part {min(unknown)!r}: choose from {', '.join(KINDS)}")

    def design(self, job: Job) -> Design:
        self.guarantees.protected(
            job.classes, job.validation.labels
        )  # a wrong name must not wait for the training
        costs = self.costs or measure_costs()
        return self.search(train_pool(job, self.time_budget), job.trunk, job.classes, costs)

    def choose(
        self, pool: Pool, trunk: Trunk, classes: Sequence[str], costs: CostProfile
    ) -> tuple[Cascade, Certification]:
        asked, protected = self.guarantees, self.guarantees.protected(classes, pool.labels)
        selection = Selection(pool, trunk, costs, asked.max_accuracy_drop / 100, protected)
        cascade = selection.best(self.parts, asked.max_latency)
        return cascade, Certification(pool, cascade, selection.forecast(cascade), asked, protected)

    def search(self, pool: Pool, trunk: Trunk, classes: Sequence[str], costs: CostProfile) -> Design:
        """Reads cached outputs only."""
        cascade, certification = self.choose(pool, trunk, classes, costs)
        points, outcomes = certification.points, certification.outcomes
        for stage, member in enumerate(cascade.members):
            log.info("Stage %d: %s, %s", stage, member.name, member.description)
        if not cascade.members:
            within = " within the latency limit" if self.guarantees.max_latency else ""
            log.warning(
                "No part%s pays for its cost on %s, so every image runs the whole trunk", within, costs.target
            )
        for shortfall in certification.shortfalls.values():
            log.warning("%s", shortfall)
        if few := [classes[label] for label in certification.unchecked_classes()]:
            log.warning(
                "Too few validation images to check the recall of %d classes, such as %s", len(few), few[0]
            )

        results = {name: outcomes.labelled(point.thresholds) for name, point in points.items()}
        default = points[DEFAULT_POINT].thresholds
        stages = _stages(pool, trunk, cascade)
        trunk_s = (
            *(name for stage in stages for name in stage if name.startswith("segment")),
            f"gate{len(stages) - 1}",
        )
        return Design(
            stages=stages,
            shortcut=Shortcut({"delta": 1.0, "overrule": 1.0}, trunk_s) if cascade.members else None,
            thresholds={name: Threshold(default[name], low, 1.0) for name, low in _LOWEST.items()},
            added_parameters=sum(member.parameters for member in cascade.members),
            record=partial(
                AutoRecord,
                parts={member.name: member.description for member in cascade.members},
                layers=tuple(member.layer for member in cascade.members if member.layer),
                allowed_parts=tuple(kind for kind in KINDS if kind in self.parts),
                guarantees=self.guarantees.for_the_record(),
                no_decision_budget=100 * certification.budget,
                certifying_images=pool.certifying_images,
                unlabelled_images=pool.unlabelled_images,
                shortfalls=tuple(certification.shortfalls.values()),
                cost_profile=costs,
                expected_worst_latency=float(cascade.costs[-1]),
                expected_speed_up={n: 1 / certification.proof.cost(rung_of(p)) for n, p in points.items()},
                ladder=certification.ladder,
            ),
            evidence=as_evidence(pool.relevance),
            sweep=[outcomes.labelled(default | {"delta": delta}) for delta in LADDER_DELTAS.tolist()],
            exit_costs=cascade.costs,
            result=results[DEFAULT_POINT],
            trunk_logits=pool.logits[TRUNK][: len(pool.labels)],
            labels=pool.labels,
            tuning=pool.tuning.stop,
            points={name: (point, results[name]) for name, point in points.items()},
            files={_PROFILE: to_json(costs), **pool.to_files()},
        )


def _stages(pool: Pool, trunk: Trunk, cascade: Cascade) -> list[dict[str, Graph]]:
    layers = [trunk.layers[member.layer] for member in cascade.members if member.layer]
    segments = ({f"segment{index}": graph} for index, graph in enumerate(trunk.segments(layers)))
    scores = trunk.graph.structure.specs[trunk.logits]
    evidence: dict[str, TensorSpec | None] = {}
    stages = []
    for index, (member, gate) in enumerate(zip(cascade.members, cascade.gates, strict=True)):
        graph = pool.graphs[member.name]
        evidence[graph.structure.outputs[0]] = scores
        gate_graph = capture(gate, {**evidence, "delta": None, "abstain": None}, [f"verdict{index}"])
        stages.append(
            {**(next(segments) if member.layer else {}), member.name: graph, f"gate{index}": gate_graph}
        )
    thresholds = dict.fromkeys(["delta"] * bool(stages) + ["overrule", "abstain"])
    last_gate = ShortcutGate(cascade.last, cascade.alone) if stages else cascade.last
    last = capture(last_gate, {**evidence, trunk.logits: scores, **thresholds}, [f"verdict{len(stages)}"])
    return [*stages, {**next(segments), f"gate{len(stages)}": last}]
