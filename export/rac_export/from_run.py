"""Writes a run's parts as ONNX at one precision, with what PyTorch makes of a few images."""

import math

from msgspec.structs import replace

from rac_calibration.run import Run
from rac_export import onnx_parts
from rac_export.fusing.source import kernel_source
from rac_export.joining import joined_stages
from rac_export.precision import narrowed
from rac_export.verify import verify
from rac_runtime.bundle import (
    EVIDENCE,
    KERNEL_SOURCE,
    MANIFEST,
    REFERENCE,
    REFERENCE_SCORES,
    Precision,
    as_evidence,
    pack_arrays,
    part_file,
    relevance_in,
)
from rac_runtime.errors import log
from rac_runtime.images import Pixels
from rac_runtime.plan import Plan, Stage
from rac_runtime.storage import FolderDraft, to_json

_VERIFIED_IMAGES = 1000
_REFERENCE_IMAGES = 16
_SURVEYED_IMAGES = range(128, 513)
_SURVEYED_PIXELS = 128 * 224 * 224


def write_run(run: Run, draft: FolderDraft, precision: Precision, with_graphs: bool) -> None:
    manifest = run.manifest
    models = {part.name: onnx_parts.to_onnx(part.name, run.graphs[part.name]) for part in manifest.parts}
    count = _SURVEYED_PIXELS // math.prod(run.images.shape[1:3])
    surveyed = run.images[: min(max(count, _SURVEYED_IMAGES[0]), _SURVEYED_IMAGES[-1])]
    plan, files = narrowed(manifest.plan, models, precision, surveyed)
    whole, whole_files = narrowed(manifest.whole, models, precision, surveyed)
    files |= joined_stages(plan, files) | whole_files
    original = None
    if precision != "fp32":
        (part,) = manifest.whole.parts
        original = replace(manifest.whole, stages=(Stage((replace(part, name="original"),)),))
        files[part_file(original.parts[0], "onnx")] = models[part.name]
    manifest = replace(manifest, plan=plan, whole=whole, original=original, precision=precision)
    draft.write(MANIFEST, to_json(manifest))
    for name, model in files.items():
        draft.write(name, model.SerializeToString())
    for gate in (stage.parts[-1] for stage in plan.stages):
        draft.write(part_file(gate, KERNEL_SOURCE), kernel_source(run.graphs[gate.name]).encode())
    for part in run.manifest.parts if with_graphs else ():
        for suffix, content in run.graphs[part.name].to_files().items():
            draft.write(part_file(part, suffix), content)

    draft.write(EVIDENCE, pack_arrays(**as_evidence(relevance_in(run.evidence, manifest))))
    images = run.images[:_REFERENCE_IMAGES]
    draft.write(REFERENCE, pack_arrays(images=images, **run.decide(images)._asdict()))
    scores = _scores(run, run.manifest.plan, images) | _scores(run, run.manifest.whole, images)
    draft.write(REFERENCE_SCORES, pack_arrays(**scores))
    if precision == "fp32":
        images = run.images[:_VERIFIED_IMAGES]
        verify(run, draft.path, images, run.decide(images))
        log.info("The ONNX parts agree with PyTorch on %d validation images", len(images))


def _scores(run: Run, plan: Plan, images: Pixels) -> dict[str, object]:
    """The thresholds, and every net's outputs but for maps. Gates are left out, as rounding may tip them."""
    nets = (part for part in plan.parts if plan.reads_maps(part))
    names = [name for part in nets for name in part.outputs if len(plan.tensors[name].shape) == 1]
    values = run.values(plan, images)
    return {name: values[name].numpy() for name in (*names, *plan.thresholds)}
