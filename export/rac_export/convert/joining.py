"""A small stage as one model for CPU engines, where each call into an engine costs tens of microseconds."""

from collections.abc import Mapping

import onnx_ir as ir

from rac_export.convert.editing import name_of, tidied
from rac_runtime.format.bundle import ON_CPU, part_file
from rac_runtime.format.plan import Plan

# A larger stage gains under 1% by it, and would put its weights in the bundle twice.
_MOST_WEIGHTS = 2_000_000


def joined_stages(plan: Plan, files: Mapping[str, ir.Model]) -> dict[str, ir.Model]:
    joined = {}
    for index, stage in enumerate(plan.stages):
        whole = plan.as_one_part(index)
        if (
            len(stage.parts) > 1
            and whole.weights <= _MOST_WEIGHTS
            and not any(p.enabled_by for p in stage.parts)
        ):
            models = [files.get(part_file(p, ON_CPU)) or files[part_file(p, "onnx")] for p in stage.parts]
            joined[part_file(whole, ON_CPU)] = _join(models, whole.inputs, whole.outputs)
    return joined


def _join(models: list[ir.Model], inputs: tuple[str, ...], outputs: tuple[str, ...]) -> ir.Model:
    """The models come in running order, and each input is fed by the earlier output of its name."""
    parts = [model.graph.clone() for model in models]
    ends: dict[str, ir.Value] = {}
    for number, part in enumerate(parts):
        for value in part.inputs:
            value.replace_all_uses_with(ends.setdefault(name_of(value), value))
        ends |= {name_of(value): value for value in part.outputs}
        for name, constant in list(part.initializers.items()):
            constant.name = f"{number}/{name}"  # a graph keeps one constant for each name
    stage = ir.GraphView(
        [ends[name] for name in inputs],
        [ends[name] for name in outputs],
        nodes=[node for part in parts for node in part],
        initializers=[constant for part in parts for constant in part.initializers.values()],
        opset_imports=models[0].opset_imports,
        name="stage",
    )
    return tidied(ir.Model(stage.clone(), ir_version=models[0].ir_version))
