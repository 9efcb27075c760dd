"""A small stage as one model for CPU engines, where each call into an engine costs tens of microseconds."""

from collections.abc import Mapping

import onnx

from rac_export.convert.precision.editing import renamed
from rac_runtime.format.bundle import ON_CPU, part_file
from rac_runtime.format.plan import Plan

# A larger stage gains under 1% by it, and would put its weights in the bundle twice.
_MOST_WEIGHTS = 2_000_000


def joined_stages(plan: Plan, files: Mapping[str, onnx.ModelProto]) -> dict[str, onnx.ModelProto]:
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


def _join(
    models: list[onnx.ModelProto], inputs: tuple[str, ...], outputs: tuple[str, ...]
) -> onnx.ModelProto:
    ends = {value.name: value for model in models for value in (*model.graph.input, *model.graph.output)}
    graph = onnx.helper.make_graph([], "stage", [ends[n] for n in inputs], [ends[n] for n in outputs])
    for number, model in enumerate(models):
        part = model.graph
        shared = {"", *(value.name for value in (*part.input, *part.output))}
        own = {
            n: f"{number}/{n}" for node in part.node for n in (*node.input, *node.output) if n not in shared
        }
        for node in part.node:
            graph.node.append(renamed(node, own, own))
            graph.node[-1].ClearField("name")
        for tensor in part.initializer:
            graph.initializer.append(tensor)
            graph.initializer[-1].name = f"{number}/{tensor.name}"
    return onnx.helper.make_model(
        graph, ir_version=models[0].ir_version, opset_imports=models[0].opset_import
    )
