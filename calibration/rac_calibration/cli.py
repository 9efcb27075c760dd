"""rac-calibrate"""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from rac_calibration.policy_options import add_policy_options, auto_policy, build_policy, policy_named
from rac_runtime import RacError
from rac_runtime.commands.base import PATH, choice, command
from rac_runtime.commands.quantities import percent
from rac_runtime.commands.table_options import table_options
from rac_runtime.format.storage import REPORT, check_replaceable
from rac_runtime.report.summary import calibration_tables
from rac_training.options import MODELS, PIXEL_OPTIONS, model_options

if TYPE_CHECKING:
    from rac_calibration.policy import Policy
    from rac_calibration.run import Run

_INPUTS = [
    *"model weights weights_key data val classes expect_accuracy".split(),
    *PIXEL_OPTIONS,
    "unlabelled",
]


@command
@click.option("--model", help=MODELS)
@click.option("--weights", type=PATH, help="A safetensors file or a PyTorch checkpoint.")
@click.option("--data", type=PATH, help="Training images: class folders, splits of those, .csv or .npz.")
@click.option("--val", type=PATH, help="Images that the model never trained on.  [default: --data's split]")
@click.option("-o", "--output", type=PATH, required=True, help="The run folder to write.")
@model_options
@click.option("--classes", help="Names in the model's order: with commas, or a file.  [default: sorted]")
@click.option(
    "--expect-accuracy",
    type=percent(doubtful_under=2, most=100),
    help="In percent. Stop if the model scores clearly less, and only then.",
)
@click.option(
    "--device",
    type=choice("cpu", "cuda"),
    help="Where the added parts train, wherever the bundle will run.  [default: cpu]",
)
@table_options("data", "val")
def main(output: Path, policy: str | None, **options: Any) -> None:
    """Add early exits and error detection to a trained model.

    Weights from rac-train carry their model, preprocessing, classes and validation images, and models from
    timm and torchvision their preprocessing. Repeat the command to resume it.
    """
    given = {name: value for name, value in options.items() if value is not None and value != ()}
    settings = {name: value for name, value in given.items() if name not in (*_INPUTS[:-1], "device")}
    policy = policy_named(policy, settings)
    check_replaceable(output, "run")
    if "source" in given:
        run = _search_again(given)
        run.save(output)
    else:
        inputs = {name: options[name] for name in _INPUTS}
        run = _calibrate(build_policy(policy, settings), inputs, output, given.get("device", "cpu"))
    click.echo(
        f"Wrote {output}, with {output / REPORT}. Both hold some of your photos. "
        f"On the {run.comparison.images} validation images:"
    )
    click.echo(f"\n{calibration_tables(run.manifest)}")


add_policy_options(main)


def _calibrate(policy: "Policy", options: dict[str, Any], output: Path, device: str) -> "Run":
    from rac_calibration.calibrate import calibrate_inputs
    from rac_calibration.prepare.inputs import read_inputs
    from rac_calibration.prepare.saved_steps import resumable
    from rac_training.loop import check_device

    check_device(device)  # reading the inputs may take minutes
    inputs, target = read_inputs(**options), output.resolve()
    with resumable(target.with_name(f"{target.name}.resume")) as workspace:
        run = calibrate_inputs(inputs, policy, workspace, device)
        run.save(output)
    return run


def _search_again(given: dict[str, Any]) -> "Run":
    from rac_calibration.calibrate import auto_record, retarget
    from rac_calibration.run import Run

    if idle := [name for name in (*_INPUTS, "time_budget", "device") if name in given]:
        raise RacError(
            f"--from reuses a run's model, images and training: drop --{idle[0].replace('_', '-')}"
        )
    run = Run.load(given["source"])
    record = auto_record(run)
    earlier = asdict(record.guarantees) | {"parts": ",".join(record.allowed_parts)}
    if given.keys() & {"abstain", "max_error"}:  # either replaces both
        earlier = earlier | {"abstain": None, "max_error": None}
    return retarget(run, auto_policy(earlier | given))
