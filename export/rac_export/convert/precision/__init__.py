"""FP16 and INT8, written into the ONNX graphs, as strongly typed TensorRT needs."""

from collections.abc import Mapping

import onnx_ir as ir
from msgspec.structs import replace

from rac_export.convert.editing import float_values
from rac_export.convert.precision.half import check_range, to_half
from rac_export.convert.precision.quantise import Grid, quantised_tensors, signed_tensors, to_int8
from rac_export.convert.precision.survey import survey
from rac_runtime.format.bundle import ON_CPU, part_file
from rac_runtime.format.manifest import Precision
from rac_runtime.format.plan import Plan
from rac_runtime.pixels.images import Pixels


def narrowed(
    plan: Plan, models: Mapping[str, ir.Model], precision: Precision, images: Pixels
) -> tuple[Plan, dict[str, ir.Model]]:
    """The plan with its maps in the narrow type, and its models by file name. Gates stay as they are."""
    files = {part_file(part, "onnx"): models[part.name] for part in plan.parts}
    if precision == "fp32":
        return plan, files
    maps = {name for name, spec in plan.tensors.items() if len(spec.shape) > 1 and spec.dtype == "float32"}
    nets = list(filter(plan.reads_maps, plan.parts))
    if precision == "fp16":
        wanted = {part.name: float_values(models[part.name].graph) for part in nets}
        for part, ranges in zip(nets, survey(plan, nets, models, images, wanted), strict=True):
            check_range(part.name, models[part.name], ranges)
            files[part_file(part, "onnx")] = to_half(models[part.name], maps)
    else:
        wanted = {part.name: quantised_tensors(models[part.name].graph, maps, on_cpu=True) for part in nets}
        crossing: dict[str, Grid] = {}
        seen = survey(plan, nets, models, images, wanted)
        signs = signed_tensors([models[part.name] for part in nets], seen, maps)
        for part, ranges, signed in zip(nets, seen, signs, strict=True):
            grids = Grid.for_model(models[part.name], ranges, signed, crossing)
            crossing |= {name: grids[name] for name in maps & set(part.outputs)}
            for suffix, on_cpu in (("onnx", False), (ON_CPU, True)):
                files[part_file(part, suffix)] = to_int8(models[part.name], maps, grids, on_cpu)
    dtype = "float16" if precision == "fp16" else "int8"
    tensors = {
        name: replace(spec, dtype=dtype) if name in maps else spec for name, spec in plan.tensors.items()
    }
    return replace(plan, tensors=tensors), files
