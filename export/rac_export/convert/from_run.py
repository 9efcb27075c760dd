"""Writes a run's parts as ONNX at one precision."""

import math

import onnx_ir as ir
from msgspec.structs import replace

from rac_calibration.run import Run
from rac_export.checks.reference import IMAGE_COUNT, Reference, score_names
from rac_export.checks.verify import verify
from rac_export.checks.workbench import Values
from rac_export.convert import onnx_parts
from rac_export.convert.fusing.source import kernel_source
from rac_export.convert.joining import joined_stages
from rac_export.convert.precision import narrowed
from rac_runtime.errors import log
from rac_runtime.format.bundle import (
    EVIDENCE,
    KERNEL_SOURCE,
    MANIFEST,
    as_evidence,
    pack_arrays,
    part_file,
    relevance_in,
)
from rac_runtime.format.manifest import Precision
from rac_runtime.format.plan import Stage
from rac_runtime.format.storage import FolderDraft, to_json

_VERIFIED_IMAGES = 1000
_SURVEYED_IMAGES = range(128, 513)
_SURVEYED_PIXELS = 128 * 224 * 224


def write_run(run: Run, draft: FolderDraft, precision: Precision, with_graphs: bool) -> Reference:
    """Returns what PyTorch makes of a few validation images, which stay out of the bundle."""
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
        draft.write(name, ir.to_proto(model).SerializeToString())
    for gate in (stage.parts[-1] for stage in plan.stages):
        draft.write(part_file(gate, KERNEL_SOURCE), kernel_source(run.graphs[gate.name]).encode())
    for part in run.manifest.parts if with_graphs else ():
        for suffix, content in run.graphs[part.name].to_files().items():
            draft.write(part_file(part, suffix), content)

    draft.write(EVIDENCE, pack_arrays(**as_evidence(relevance_in(run.evidence, manifest))))
    if precision == "fp32":
        images = run.images[:_VERIFIED_IMAGES]
        verify(run, draft.path, images, run.decide(images))
        log.info("The ONNX parts agree with PyTorch on %d validation images", len(images))
    images, scores = run.images[:IMAGE_COUNT], Values()
    for own in run.manifest.plans:
        values = run.values(own, images)
        scores |= {name: values[name].numpy() for name in score_names(own)}
    return Reference(images, scores, [(plan.defaults, run.decide(images))], made_up=False)
