"""rac-calibrate"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import msgspec

from rac_calibration.policy_options import add_policy_options, auto_policy, build_policy, policy_named
from rac_runtime import Preprocessing, RacError
from rac_runtime.commands import PATH, command, image_size, numbers
from rac_runtime.folders import Sample, class_names, image_files, labelled_files
from rac_runtime.quality import quality_table
from rac_runtime.storage import check_replaceable, scratch_beside
from rac_runtime.summary import compound_tables, points_table
from rac_training import holdout

if TYPE_CHECKING:
    from rac_calibration.policy import Policy
    from rac_calibration.run import Run

_INPUTS = "model weights data val size mean std crop classes unlabelled".split()


@command
@click.option("--model", help="file.py:builder, package.module:builder, vgg16, resnet18 or resnet34.")
@click.option("--weights", type=PATH, help="A safetensors file or a saved state_dict.")
@click.option("--data", type=PATH, help="Training images, in one folder per class.")
@click.option("--val", type=PATH, help="Images that the model never trained on, likewise.")
@click.option("-o", "--output", type=PATH, required=True, help="The run folder to write.")
@click.option("--size", type=image_size, help="The model's input: SIDE or HEIGHTxWIDTH.")
@click.option("--mean", type=numbers(float), help="Per channel, on pixels from 0 to 1.")
@click.option("--std", type=numbers(float), help="Per channel.")
@click.option("--crop", type=float, help="The central fraction of a photo to keep.  [default: 1]")
@click.option("--classes", help="Names in the model's order, with commas.  [default: folders, sorted]")
def main(output: Path, policy: str | None, **options: Any) -> None:
    """Add early exits and error detection to a trained model.

    Weights from rac-train carry their model, preprocessing, classes and validation images. Other weights
    need --model, --val, --size, --mean and --std.
    """
    given = {name: value for name, value in options.items() if value is not None and value != ()}
    settings = {name: value for name, value in given.items() if name not in _INPUTS[:-1]}
    policy = policy_named(policy, settings)
    check_replaceable(output, "run")
    if "source" in given:
        run = _search_again(given)
    else:
        run = _calibrate(output, build_policy(policy, settings), **{name: options[name] for name in _INPUTS})
    run.save(output)
    tables = [
        f"Wrote {output}. On the {run.comparison.images} validation images:",
        quality_table(run.comparison),
    ]
    if policy == "auto":
        tables.append(points_table(run.manifest))
    elif policy == "compound":
        tables.append(compound_tables(run.manifest.calibration, run.comparison, None))
    click.echo("\n\n".join(tables))


add_policy_options(main)


def _search_again(given: dict[str, Any]) -> "Run":
    from rac_calibration.calibrate import retarget
    from rac_calibration.run import Run

    if idle := [name for name in (*_INPUTS, "time_budget") if name in given]:
        raise RacError(
            f"--from reuses a run's model, images and training: drop --{idle[0].replace('_', '-')}"
        )
    run = Run.load(given["source"])
    earlier = run.manifest.calibration.get("guarantees", {})
    if given.keys() & {"abstain", "max_error"}:  # either replaces both
        earlier = earlier | {"abstain": None, "max_error": None}
    return retarget(run, auto_policy(earlier | given))


def _calibrate(
    output: Path,
    policy: "Policy",
    *,
    model: str | None,
    weights: Path | None,
    data: Path | None,
    val: Path | None,
    size: tuple[int, int] | None,
    classes: str | None,
    unlabelled: Path | None,
    **pixels: Any,
) -> "Run":
    from rac_calibration.calibrate import calibrate
    from rac_training.models import build_model
    from rac_training.weights import load_weights, read_record

    if weights is None or data is None:
        raise RacError("--weights and --data are required")
    record = read_record(weights)
    if record is None and val is None:
        raise RacError(
            f"--val is required, with images that the model never trained on: {holdout.WHY_HELD_OUT}"
        )
    # A file of weights never gets to name code for us to run.
    model = model or (record.model if record and ":" not in record.model else None)
    if model is None:
        raise RacError("--model is required, as file.py:builder or package.module:builder")
    given = {"height": size and size[0], "width": size and size[1], **pixels}
    preprocessing = _preprocessing(given, record.preprocessing if record else None)
    if classes:
        names = [name.strip() for name in classes.split(",")]
    else:
        names = list(record.classes) if record else class_names(data)
    training, validation = _split(data, val, names, record.held_out if record else ())
    frames = list(image_files(unlabelled)) if unlabelled else []
    if unlabelled and not frames:
        raise RacError(f"there are no images in {unlabelled}")

    network = build_model(model, len(names), record.width if record else 64, len(preprocessing.mean))
    load_weights(network, weights)
    with scratch_beside(output.resolve()) as scratch:
        return calibrate(
            network,
            training,
            validation,
            classes=names,
            preprocessing=preprocessing,
            policy=policy,
            unlabelled=frames,
            scratch=scratch,
        )


def _preprocessing(given: dict[str, Any], recorded: Preprocessing | None) -> Preprocessing:
    fields = msgspec.structs.asdict(recorded) if recorded else {}
    fields |= {name: value for name, value in given.items() if value is not None}
    flags = {"height": "--size", "mean": "--mean", "std": "--std"}
    if missing := [flag for name, flag in flags.items() if name not in fields]:
        raise RacError(
            f"give {', '.join(missing)}, as the model was trained: these weights do not record them"
        )
    return Preprocessing(**fields)


def _split(
    data: Path, val: Path | None, classes: list[str], held_out: tuple[str, ...]
) -> tuple[list[Sample], list[Sample]]:
    samples = labelled_files(data, classes)
    training, reserved = holdout.split(samples, held_out) if held_out else (samples, [])
    if val is None:
        if not reserved:
            raise RacError(
                f"{data} has none of the images that rac-train held out: give its folder, or --val"
            )
        return training, reserved
    return training, labelled_files(val, classes)
