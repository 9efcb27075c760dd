"""The rac policy: banks at two or more hidden layers, whose consensus answers, declines or goes on."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass, field
from functools import partial

import torch
from torch import Tensor

from rac_calibration.graph.capture import capture
from rac_calibration.graph.operations import Graph
from rac_calibration.graph.trunk import Layer, Trunk
from rac_calibration.parts.banks import MAX_BANK_WEIGHTS, FittedBank, fit_banks
from rac_calibration.parts.features import Features, Tap
from rac_calibration.parts.fusion import Fusion
from rac_calibration.parts.gates import EarlyGate, FinalGate, first_verdict
from rac_calibration.parts.relevance import class_relevance
from rac_calibration.policy import Design
from rac_calibration.prepare.job import Job
from rac_calibration.search import (
    PAPER_DELTAS,
    BankSetting,
    Targets,
    candidate_ks,
    candidate_layers,
    candidate_pairs,
    choose,
    given_layers,
)
from rac_runtime import RacError, Result
from rac_runtime.errors import log
from rac_runtime.format.bundle import as_evidence
from rac_runtime.format.plan import TensorSpec, Threshold
from rac_runtime.format.record import RacRecord
from rac_runtime.quality import measure

_MAX_UNITS = 65_536


class FittedBanks:
    """A bank for each of these layers and each k, with its logits on the validation images."""

    def __init__(self, job: Job, layers: Sequence[Layer], ks: Sequence[int]) -> None:
        log.info("Fitting banks at layers %s", ", ".join(str(layer.number) for layer in layers))
        self.relevance = class_relevance(job, layers)
        units = min(_MAX_UNITS, MAX_BANK_WEIGHTS / len(job.classes))
        taps = [Tap.within(layer, units) for layer in layers]
        validation = Features(job, "validation", [job.validation], taps, logits=True)
        training = Features(job, "training", [job.training], taps, logits=False, device=job.device)
        self.trunk_logits, self._labels, self._trunk = validation.logits, job.validation.labels, job.trunk
        banks = fit_banks(job, training, validation, dict.fromkeys(taps, ks), self.relevance)
        self._candidates = {(bank.tap.layer.number, bank.k): bank for bank in banks}

    def group(self, layers: Sequence[int], k: int) -> list[FittedBank]:
        return [self._candidates[number, k] for number in layers]

    def settings(self, layers: Sequence[int], k: int, deltas: Sequence[float]) -> Iterator[BankSetting]:
        group = self.group(layers, k)
        banks = [candidate.logits for candidate in group]
        # Fusion sets confidences and the guess that goes with no decision, which the targets ignore.
        early = EarlyGate(Fusion(torch.ones(len(banks))))
        final = FinalGate(Fusion(torch.ones(len(banks) + 1)))(self.trunk_logits, *banks)
        added = sum(candidate.family.macs for candidate in group) / self._trunk.macs
        exit_ops = [group[-1].tap.layer.cost + added, 1 + added]
        trunk_labels = self.trunk_logits.argmax(1).numpy()
        for delta in deltas:
            result = first_verdict([early(*banks, torch.tensor([delta])), final])
            quality = measure(result, self._labels.numpy(), trunk_labels, exit_ops)
            yield BankSetting(tuple(layers), k, delta, quality)


@dataclass(frozen=True)
class RacPolicy:
    """Whichever of `layers`, `k` and `delta` is None is chosen on validation images, to meet `targets`."""

    layers: Sequence[int] | None = None
    k: int | None = None
    delta: float | None = None
    targets: Targets = field(default_factory=Targets)

    def __post_init__(self) -> None:
        if self.k is not None and self.k < 1:
            raise RacError(f"k must be at least 1, not {self.k}")
        if self.delta is not None and not 0 <= self.delta <= 1:
            raise RacError(f"delta must be from 0 to 1, not {self.delta}")

    def design(self, job: Job) -> Design:
        trunk = job.trunk
        layers = candidate_layers(trunk) if self.layers is None else given_layers(trunk, self.layers)
        ks = candidate_ks(layers) if self.k is None else [self.k]
        fitted, labels = FittedBanks(job, layers, ks), job.validation.labels
        setting = self._choose(fitted, [layer.number for layer in layers], ks, labels)
        chosen, trunk_logits = fitted.group(setting.layers, setting.k), fitted.trunk_logits
        banks = [candidate.logits for candidate in chosen]
        early = EarlyGate(Fusion.fitted(banks, labels))
        final = FinalGate(Fusion.fitted([trunk_logits, *banks], labels))

        def result_at(delta: float) -> Result:
            return first_verdict([early(*banks, torch.tensor([delta])), final(trunk_logits, *banks)])

        return Design(
            stages=_stages(trunk, chosen, early, final),
            thresholds={"delta": Threshold(setting.delta, 0.0, 1.0)},
            added_parameters=sum(candidate.bank.trained_parameters for candidate in chosen),
            record=partial(RacRecord, layers=setting.layers, k=setting.k, delta=setting.delta),
            evidence=as_evidence(fitted.relevance),
            result=result_at(setting.delta),
            sweep=list(map(result_at, PAPER_DELTAS)),
            trunk_logits=trunk_logits,
            labels=labels,
        )

    def _choose(self, fitted: FittedBanks, layers: list[int], ks: list[int], labels: Tensor) -> BankSetting:
        right = int((fitted.trunk_logits.argmax(1) == labels).sum())
        settings = [
            setting
            for group in (candidate_pairs(layers) if self.layers is None else [tuple(layers)])
            for k in ks
            for setting in fitted.settings(group, k, PAPER_DELTAS if self.delta is None else [self.delta])
        ]
        best, standing = choose(settings, self.targets, right, len(labels) - right)
        log.log(
            logging.INFO if standing == "met" else logging.WARNING,
            "Layers %s; k %d; delta %g. Targets %s: FNR at most %g%%, TNR at least %g%%, "
            "wrong answers at most %g%% of the whole model's",
            ", ".join(map(str, best.layers)),
            best.k,
            best.delta,
            standing,
            *astuple(self.targets),
        )
        return best


def _stages(
    trunk: Trunk, chosen: Sequence[FittedBank], early: EarlyGate, final: FinalGate
) -> list[dict[str, Graph]]:
    *leading, last = trunk.segments([candidate.tap.layer for candidate in chosen])
    scores = trunk.graph.structure.specs[trunk.logits]
    first_stage: dict[str, Graph] = {}
    votes: dict[str, TensorSpec | None] = {}
    for index, (segment, candidate) in enumerate(zip(leading, chosen, strict=True)):
        first_stage[f"segment{index}"] = segment
        first_stage[f"bank{index}"] = candidate.bank.graph(f"votes{index}")
        votes[f"votes{index}"] = scores
    first_stage["gate0"] = capture(early, {**votes, "delta": None}, ["verdict0"])
    final_gate = capture(final, {trunk.logits: scores, **votes}, ["verdict1"])
    return [first_stage, {f"segment{len(leading)}": last, "gate1": final_gate}]
