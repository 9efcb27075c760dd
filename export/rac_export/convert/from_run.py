"""Writes a run's parts as ONNX at one precision."""

import onnx_ir as ir
from msgspec.structs import replace

from rac_calibration.run import Run
from rac_export.convert import onnx_parts
from rac_export.convert.fusing.source import kernel_source
from rac_export.convert.joining import joined_stages
from rac_export.convert.precision import narrowed
from rac_runtime.format.bundle import (
    EVIDENCE,
    KERNEL_SOURCE,
    MANIFEST,
    SEEN,
    as_evidence,
    pack_arrays,
    part_file,
    relevance_in,
)
from rac_runtime.format.manifest import Precision
from rac_runtime.format.plan import Stage
from rac_runtime.format.storage import FolderDraft, to_json


def write_run(run: Run, draft: FolderDraft, precision: Precision, with_graphs: bool) -> None:
    manifest = run.manifest
    models = {part.name: onnx_parts.to_onnx(part.name, run.graphs[part.name]) for part in manifest.parts}
    plan, files = narrowed(manifest.plan, models, precision, run.samples)
    whole, whole_files = narrowed(manifest.whole, models, precision, run.samples)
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

    draft.write(SEEN, pack_arrays(seen=run.seen))
    draft.write(EVIDENCE, pack_arrays(**as_evidence(relevance_in(run.evidence, manifest))))
