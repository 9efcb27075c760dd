"""Trains the pool: banks at several depths, specialists, and front nets."""

import math
import time
from collections.abc import Iterator, Sequence
from itertools import chain

import torch
from scipy import stats
from torch import Tensor, nn

from rac_calibration.auto.pool import TRUNK, Candidate, Pool
from rac_calibration.graph.capture import capture
from rac_calibration.graph.health import guarded
from rac_calibration.graph.operations import Graph
from rac_calibration.graph.trunk import Layer, Trunk
from rac_calibration.parts.augmentation import Change, blurred, faded, mirrored, tolerated
from rac_calibration.parts.banks import MAX_BANK_WEIGHTS, fit_banks
from rac_calibration.parts.features import Features, Tap
from rac_calibration.parts.relevance import MIN_PER_CLASS, class_relevance
from rac_calibration.parts.small_nets import (
    MIN_SIDE,
    Mirrored,
    SmallNet,
    low_resolution_net,
    parameter_count,
    shallow_net,
)
from rac_calibration.parts.specialists import learn_classes
from rac_calibration.parts.teaching import Allowance, Budget, distilled_targets, teach
from rac_calibration.prepare.job import Job
from rac_calibration.prepare.passes import outputs_of, trunk_batches
from rac_calibration.proof.sample_sizes import tuning_images
from rac_runtime import RacError
from rac_runtime.confusion import find_anchors
from rac_runtime.errors import log
from rac_runtime.format.plan import IMAGES

# Shares of the time budget. Front nets get the rest.
_TEACHER_SHARE, _BANKS_SHARE, _SPECIALIST_SHARE = 0.2, 0.07, 0.01

_BANK_DEPTHS = (0.25, 0.4, 0.55, 0.7, 0.85)
_BANK_IMAGES = 16_000
_POOLED_SIDE = 4
_MAX_TEACHER_SCORES = 100_000_000
_MAX_BANK_UNITS = 20_000
_RELEVANCE_COST = 2.5  # per image, in training steps
_SPECIALISTS = 2
_EASIER_RISK = 0.01

_FRONT_COST = 0.16
_MAX_FRONT_MACS = 22e6
_FRONT_SIDE = 64
_LARGE_SIDE = 96
_FEW_IMAGES = 3000

Trained = tuple[Candidate, Graph, Tensor]


def train_pool(job: Job, minutes: float | None) -> Pool:
    trunk, taps = job.trunk, _taps(job.trunk, job.training.class_count)
    log.info("Running the trunk on the images")
    unseen = Features(job, "validation", [job.validation, job.unlabelled], taps, logits=True)
    budget = Budget(minutes, job)
    taught, allowance = job.training[: _MAX_TEACHER_SCORES // len(job.classes)], budget.take(_TEACHER_SHARE)
    seen = Features(
        job,
        "training",
        [taught],
        taps,
        logits=True,
        kept=_BANK_IMAGES,
        allowance=allowance,
        device=job.device,
    )
    if broken := sum(int((~features.logits.isfinite().all(1)).sum()) for features in (seen, unseen)):
        raise RacError(
            f"the model's scores are not finite on {broken} images, such as blank ones: remove them"
        )
    relevance, trained = _banks(job, seen, unseen, budget)
    if min(job.preprocessing.shape[:2]) >= MIN_SIDE:
        changes = tolerated(job, mirrored, blurred, faded)
        if changes:
            log.info("Front nets also learn from %s images", ", ".join(change.__name__ for change in changes))
        mirror, wear = mirrored in changes, [change for change in changes if change is not mirrored]
        nets = chain(
            _specialists(job, unseen.logits, mirror, budget), _fronts(job, seen.logits, mirror, wear, budget)
        )
        for candidate, net in list(nets):  # all train first, or scoring one would use the time of the next
            graph = guarded(capture(net, {IMAGES: trunk.images}, [f"{candidate.name}_logits"]))
            trained.append((candidate, graph, outputs_of(graph, _unseen(job, candidate.name))))
    rows = slice(None if like_validation(unseen.logits, len(job.validation)) else len(job.validation))
    return Pool(
        [candidate for candidate, _, _ in trained],
        {candidate.name: graph for candidate, graph, _ in trained},
        {TRUNK: unseen.logits[rows]} | {candidate.name: logits[rows] for candidate, _, logits in trained},
        job.validation.labels,
        torch.bincount(job.training.labels, minlength=job.training.class_count),
        relevance,
    )


def like_validation(logits: Tensor, labelled: int) -> bool:
    """Frames that are easier than the validation images, as from an idle camera, would certify too much."""
    if len(logits) == labelled:
        return True
    margins = -logits.topk(2).values.diff()[:, 0].numpy()
    easier = stats.ks_2samp(margins[:labelled], margins[labelled:], "greater", "asymp").pvalue < _EASIER_RISK
    if easier:
        log.warning("The unlabelled images are unused: the model finds them easier than validation images")
    return not easier


def _unseen(job: Job, title: str) -> Iterator[Tensor]:
    return chain(trunk_batches(job.validation, title), trunk_batches(job.unlabelled, title))


def _taps(trunk: Trunk, classes: int) -> list[Tap]:
    """Layers near each depth, where the fewest tensors cross: pooled, and as they are if small enough."""
    layers = [layer for layer in trunk.layers.values() if layer.cost < 0.95]
    narrow = [layer for layer in layers if layer.live == 1] or layers
    chosen = dict.fromkeys(min(narrow, key=lambda x: abs(x.cost - depth)) for depth in _BANK_DEPTHS if narrow)
    limit = min(_MAX_BANK_UNITS, MAX_BANK_WEIGHTS / classes)
    taps: dict[Tap, None] = {}
    for layer in chosen:
        side = min(layer.shape[1:])
        pooled = (Tap(layer, max(1, side // cells)) for cells in (_POOLED_SIDE, 2, 1))
        for options in (pooled, [Tap(layer)]):
            taps |= dict.fromkeys([tap for tap in options if math.prod(tap.shape) <= limit][:1])
    return list(taps)


def _banks(
    job: Job, seen: Features, unseen: Features, budget: Budget
) -> tuple[dict[int, Tensor], list[Trained]]:
    """With the relevance matrices that chose their maps."""
    allowance = budget.take(_BANKS_SHARE)
    end = time.monotonic() + allowance.most_seconds
    layers = list(dict.fromkeys(tap.layer for tap in seen.files))
    if not layers:
        return {}, []
    log.info("Fitting banks at layers %s", ", ".join(str(layer.number) for layer in layers))
    relevance, trained = _relevance(job, layers, allowance), []
    widths = {tap: tap.shape[0] for tap in seen.files}
    ks = {tap: [maps, maps // 4] if relevance and maps >= 4 else [maps] for tap, maps in widths.items()}
    for fitted in fit_banks(job, seen, unseen, ks, relevance, joint=True, deadline=end):
        tap, k, bank, number = fitted.tap, fitted.k, fitted.bank, fitted.tap.layer.number
        name = f"bank{number}_pool{tap.pool}_k{k}"
        reads = f"{'all' if k == widths[tap] else f'the {k} most relevant'} maps of layer {number}"
        description = reads + (f", pooled {tap.pool}x{tap.pool}" if tap.pool > 1 else "")
        candidate = Candidate(name, "bank", description, bank.trained_parameters, number)
        trained.append((candidate, bank.graph(f"{name}_logits"), fitted.logits))
    return relevance, trained


def _relevance(job: Job, layers: Sequence[Layer], allowance: Allowance) -> dict[int, Tensor]:
    images = allowance.planned_macs / 3 / (_RELEVANCE_COST * job.trunk.macs)
    if images < MIN_PER_CLASS * len(job.classes):
        log.info("Banks read all maps, since relevance does not fit the time budget")
        return {}
    try:
        return class_relevance(job, layers, images)
    except RacError as error:
        log.info("Banks read all maps, since %s", error)
        return {}


class _ClassLogits(nn.Module):
    """A specialist's scores as one logit per class: the classes outside it share "other"."""

    spread: Tensor
    offset: Tensor

    def __init__(self, net: SmallNet, classes: tuple[int, ...], class_count: int) -> None:
        super().__init__()
        self.net = net
        output_of = torch.full((class_count,), len(classes))
        output_of[list(classes)] = torch.arange(len(classes))
        self.register_buffer("spread", torch.eye(len(classes) + 1)[output_of])
        self.register_buffer("offset", -torch.bincount(output_of)[output_of].log())

    def forward(self, images: Tensor) -> Tensor:
        return nn.functional.linear(self.net(images), self.spread, self.offset)


def _specialists(
    job: Job, logits: Tensor, mirror: bool, budget: Budget
) -> Iterator[tuple[Candidate, nn.Module]]:
    """With no filter: the gates before a specialist pass it only the hard images."""
    labels = job.validation.labels[: tuning_images(len(job.validation))]
    guesses = logits[: len(labels)].argmax(1)
    for anchor in find_anchors(labels.numpy(), guesses.numpy(), len(job.classes), most=_SPECIALISTS):
        name, allowance = f"specialist{anchor.label}", budget.take(_SPECIALIST_SHARE)
        net = learn_classes(job, anchor.classes, mirror=mirror, allowance=allowance, title=name)
        description = "tells apart " + ", ".join(job.classes[label] for label in anchor.classes)
        candidate = Candidate(name, "specialist", description, parameter_count(net))
        yield candidate, _ClassLogits(net, anchor.classes, len(job.classes))


def _fronts(
    job: Job, teacher: Tensor, mirror: bool, wear: Sequence[Change], budget: Budget
) -> Iterator[tuple[Candidate, nn.Module]]:
    targets = distilled_targets(job.training.labels, teacher)
    nets = list(_front_nets(job))
    share = budget.share_left / sum(weight for *_, weight in nets)
    for index, (net, description, weight) in enumerate(nets):
        name = f"front{index}"
        log.info("Training %s: %s", name, description)
        teach(net, job, targets, mirror=mirror, allowance=budget.take(share * weight), title=name, wear=wear)
        yield Candidate(name, "front", description, parameter_count(net)), net
        if mirror:
            description = f"{name} on the mirrored image"
            yield Candidate(f"{name}_mirrored", "front", description, parameter_count(net)), Mirrored(net)


def _front_nets(job: Job) -> Iterator[tuple[SmallNet, str, float]]:
    """Each with its claim on the time. The trunk's own layers suit large images, and few."""
    preprocessing, classes = job.preprocessing, len(job.classes)
    side = min(preprocessing.shape[:2])
    macs = min(_FRONT_COST * job.trunk.macs, _MAX_FRONT_MACS)
    large = side >= _LARGE_SIDE
    for size, weight in [(macs, 0.15)] if large else [(macs / 5, 0.13), (macs, 1.0)]:
        net = shallow_net(preprocessing, _FRONT_SIDE if large else min(side, 48), size, classes)
        yield net, f"a shallow net of {parameter_count(net):,} parameters, distilled from the trunk", weight
    if large or len(job.training) < _FEW_IMAGES:
        for sevenths, weight in [(2, 0.5), (3, 1.0)] if large else [(3.5, 0.5)]:
            small = round(side * sevenths / 7)
            if copy := low_resolution_net(job.trunk, small, classes):
                yield copy, f"the trunk's layers at {small} px, fine-tuned", weight
