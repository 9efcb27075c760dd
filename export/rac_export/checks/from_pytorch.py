"""The reference that a new bundle must meet: what PyTorch makes of the run's validation images."""

from rac_calibration.run import Run
from rac_export.checks.reference import IMAGE_COUNT, Reference, score_names
from rac_export.checks.workbench import Values
from rac_runtime.format.manifest import Precision

_DECIDED_IMAGES = 1000


def pytorch_reference(run: Run, precision: Precision) -> Reference:
    """In FP32, maps can be compared too, and decisions on many images."""
    exact, scores = precision == "fp32", Values()
    images = run.images[: _DECIDED_IMAGES if exact else IMAGE_COUNT]
    for plan in run.manifest.plans:
        values = run.values(plan, images[:IMAGE_COUNT])
        everything = [name for part in filter(plan.reads_maps, plan.parts) for name in part.outputs]
        scores |= {name: values[name].numpy() for name in (everything if exact else score_names(plan))}
    return Reference(images, scores, [(run.manifest.plan.defaults, run.decide(images))], made_up=False)
