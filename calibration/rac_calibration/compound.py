"""The compound policy: a filter and a specialist for each weak class, in front of the trunk."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from rac_calibration.graph.capture import capture
from rac_calibration.graph.operations import Graph
from rac_calibration.parts.augmentation import mirrored, tolerated
from rac_calibration.parts.fusion import Fusion
from rac_calibration.parts.gates import ArgmaxGate, SoftmaxGate, first_verdict
from rac_calibration.parts.small_nets import MIN_SIDE, parameter_count
from rac_calibration.parts.specialists import even_odds, learn_classes
from rac_calibration.parts.teaching import Budget, check_minutes
from rac_calibration.policy import Design
from rac_calibration.prepare.job import Job
from rac_calibration.prepare.passes import outputs_of, trunk_batches
from rac_runtime import RacError
from rac_runtime.confusion import MAX_ANCHORS, THETA, Anchor, confusion_matrix, find_anchors
from rac_runtime.errors import log
from rac_runtime.format.plan import IMAGES, TensorSpec, Threshold
from rac_runtime.format.record import CompoundRecord
from rac_runtime.format.verdicts import ACTION, LABEL

_THRESHOLDS = torch.linspace(0, 10, 51).sigmoid().tolist()
_FEWEST_ANSWERS = 5
_NET_SHARE = 0.02  # of the time budget


class _Filter(nn.Module):
    """By how much the anchor's probability passes the threshold."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, images: Tensor, threshold: Tensor) -> Tensor:
        margin: Tensor = self.net(images).softmax(1)[:, :1] - threshold
        return margin


@dataclass(frozen=True)
class _Pair:
    anchor: Anchor
    filter: Graph
    specialist: Graph
    parameters: int
    class_count: int
    probability: Tensor
    """The filter's, on the validation images."""
    logits: Tensor
    """The specialist's, likewise."""
    threshold: float

    @property
    def fired(self) -> Tensor:
        return self.probability - self.threshold


@dataclass(frozen=True)
class CompoundPolicy:
    """`theta` is in percent of an anchor's images. `unguarded` keeps every pair, firing at even odds."""

    max_anchors: int = MAX_ANCHORS
    theta: float = THETA
    unguarded: bool = False
    time_budget: float | None = None

    def __post_init__(self) -> None:
        check_minutes(self.time_budget)
        if self.max_anchors < 1 or not 0 <= self.theta <= 100:
            raise RacError("there must be at least one anchor, and theta must be from 0 to 100")

    def design(self, job: Job) -> Design:
        if min(job.preprocessing.shape[:2]) < MIN_SIDE:
            raise RacError(f"the compound policy needs images of at least {MIN_SIDE} pixels a side")
        budget, trunk, labels = Budget(self.time_budget, job), job.trunk, job.validation.labels
        logits = outputs_of(trunk.graph, trunk_batches(job.validation, "validation images"))
        outcomes = labels.numpy(), logits.argmax(1).numpy(), len(job.classes)
        anchors = find_anchors(*outcomes, self.theta, self.max_anchors)
        mirror, trunk_right = bool(tolerated(job, mirrored)), logits.argmax(1) == labels
        pairs: list[_Pair] = []
        for anchor in anchors:
            trained = _train_pair(job, anchor, mirror, budget, min(_NET_SHARE, 1 / (2 * len(anchors))))
            pair = trained if self.unguarded else _guarded(trained, pairs, labels, trunk_right)
            pairs += [pair] if pair else []
            supporting = ", ".join(job.classes[label] for label in anchor.supporting) or "no other class"
            fate = (
                f"the filter fires above {pair.threshold:.4g}" if pair else "dropped, since it loses accuracy"
            )
            log.info("Anchor %s, supported by %s: %s", job.classes[anchor.label], supporting, fate)
        if not pairs:
            log.warning("No pair is kept, so every image runs the whole trunk")

        last = SoftmaxGate(float(Fusion.fitted([logits], labels).weights))
        stages = [_front_stage(pairs)] if pairs else []
        scores = {trunk.logits: trunk.graph.structure.specs[trunk.logits]}
        gate = capture(last, {**scores}, [f"verdict{len(stages)}"])
        stages.append({"segment0": trunk.graph, f"gate{len(stages)}": gate})
        return Design(
            stages=stages,
            thresholds={f"fire{pair.anchor.label}": Threshold(pair.threshold, 0.0, 1.0) for pair in pairs},
            added_parameters=sum(pair.parameters for pair in pairs),
            record=partial(
                CompoundRecord,
                theta=self.theta,
                unguarded=self.unguarded,
                anchors=tuple(anchor.label for anchor in anchors),
                pairs=tuple(pair.anchor.classes for pair in pairs),
            ),
            evidence={"confusion": confusion_matrix(*outcomes)},
            result=first_verdict([*([_route(pairs)] if pairs else []), last(logits)]),
            trunk_logits=logits,
            labels=labels,
            switches={
                f"specialist{p.anchor.label}": (
                    p.filter.structure.outputs[0],
                    float((p.fired > 0).double().mean()),
                )
                for p in pairs
            },
        )


def _train_pair(job: Job, anchor: Anchor, mirror: bool, budget: Budget, share: float) -> _Pair:
    label, images = anchor.label, {IMAGES: job.trunk.images}
    finder, expert = (
        learn_classes(job, classes, mirror=mirror, allowance=budget.take(share), title=f"{kind}{label}")
        for kind, classes in (("filter", (label,)), ("specialist", anchor.classes))
    )
    filter_graph = capture(_Filter(finder), {**images, f"fire{label}": None}, [f"fired{label}"])
    specialist = capture(expert, {**images}, [f"specialist{label}_logits"])
    return _Pair(
        anchor,
        filter_graph,
        specialist,
        parameter_count(finder) + parameter_count(expert),
        len(job.classes),
        outputs_of(filter_graph, trunk_batches(job.validation, "filter"), torch.zeros(1)),
        outputs_of(specialist, trunk_batches(job.validation, "specialist")),
        even_odds(job.training.labels, label),
    )


def _guarded(pair: _Pair, kept: Sequence[_Pair], labels: Tensor, trunk_right: Tensor) -> _Pair | None:
    """The pair at the lowest threshold where it adds more right answers than it takes away.

    The gain must reach one standard error, or the choice among thresholds would find luck.
    """

    def outcome(pairs: Sequence[_Pair]) -> tuple[Tensor, int]:
        if not pairs:
            return trunk_right, 0
        verdicts = _route(pairs)
        answered = verdicts[:, ACTION] != 0
        return torch.where(answered, verdicts[:, LABEL] == labels, trunk_right), int(answered.sum())

    before, answers_before = outcome(kept)
    for threshold in _THRESHOLDS:
        tried = replace(pair, threshold=threshold)
        right, answers = outcome([*kept, tried])
        gains, losses = int((right & ~before).sum()), int((before & ~right).sum())
        if gains - losses >= math.sqrt(gains + losses) and answers - answers_before >= _FEWEST_ANSWERS:
            return tried
    return None


def _gate(pairs: Sequence[_Pair]) -> ArgmaxGate:
    return ArgmaxGate([pair.anchor.classes for pair in pairs], pairs[0].class_count)


def _route(pairs: Sequence[_Pair]) -> Tensor:
    verdicts: Tensor = _gate(pairs)(*(pair.fired for pair in pairs), *(pair.logits for pair in pairs))
    return verdicts


def _front_stage(pairs: Sequence[_Pair]) -> dict[str, Graph]:
    """All filters come first, so that on a GPU all are queued before the host waits for one."""
    parts = {f"filter{pair.anchor.label}": pair.filter for pair in pairs}
    parts |= {f"specialist{pair.anchor.label}": pair.specialist for pair in pairs}
    inputs: dict[str, TensorSpec | None] = {
        name: graph.structure.specs[name] for graph in parts.values() for name in graph.structure.outputs
    }
    return parts | {"gate0": capture(_gate(pairs), inputs, ["verdict0"])}
