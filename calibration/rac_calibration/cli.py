"""rac-calibrate"""

from pathlib import Path
from typing import Any

import click
import msgspec

from rac_runtime import Preprocessing, RacError
from rac_runtime.commands import PATH, choice, command, image_size, numbers
from rac_runtime.errors import log
from rac_runtime.folders import Sample, class_names, labelled_files
from rac_runtime.quality import quality_table
from rac_runtime.storage import check_replaceable, scratch_beside
from rac_training import holdout


@command
@click.option("--model", help="file.py:builder, package.module:builder, vgg16, resnet18 or resnet34.")
@click.option("--weights", type=PATH, required=True, help="A safetensors file or a saved state_dict.")
@click.option("--data", type=PATH, required=True, help="Training images, in one folder per class.")
@click.option("--val", type=PATH, help="Images that the model never trained on, likewise.")
@click.option("-o", "--output", type=PATH, required=True, help="The run folder to write.")
@click.option("--size", type=image_size, help="The model's input: SIDE or HEIGHTxWIDTH.")
@click.option("--mean", type=numbers(float), help="Per channel, on pixels from 0 to 1.")
@click.option("--std", type=numbers(float), help="Per channel.")
@click.option("--crop", type=float, help="The central fraction of a photo to keep.  [default: 1]")
@click.option("--classes", help="Names in the model's order, with commas.  [default: folders, sorted]")
@click.option("--policy", type=choice("rac"), default="rac", expose_value=False)
@click.option("--layers", type=numbers(int), help="Two or more validation layers.  [default: chosen]")
@click.option("-k", "--k", type=click.IntRange(1), help="Maps per class.  [default: chosen]")
@click.option("--delta", type=click.FloatRange(0, 1), help="Confidence threshold.  [default: chosen]")
@click.option("--max-fnr", type=click.FloatRange(0, 100), default=10.0, help="Target, in percent.")
@click.option("--min-tnr", type=click.FloatRange(0, 100), default=43.0, help="Target, in percent.")
@click.option(
    "--max-wrong", type=click.FloatRange(0), default=67.0, help="Target, in percent of the whole model's."
)
def main(
    model: str | None,
    weights: Path,
    data: Path,
    val: Path | None,
    output: Path,
    size: tuple[int, int] | None,
    mean: tuple[float, ...] | None,
    std: tuple[float, ...] | None,
    crop: float | None,
    classes: str | None,
    layers: tuple[int, ...] | None,
    k: int | None,
    delta: float | None,
    **targets: float,
) -> None:
    """Add early exits and error detection to a trained model.

    Weights from rac-train carry their model, preprocessing, classes and validation images. Other weights
    need --model, --val, --size, --mean and --std.
    """
    from rac_calibration.calibrate import calibrate
    from rac_calibration.rac import RacPolicy
    from rac_calibration.search import Targets
    from rac_training.models import build_model
    from rac_training.weights import load_weights, read_record

    check_replaceable(output, "run")
    record = read_record(weights)
    if record is None and val is None:
        raise RacError(
            f"--val is required, with images that the model never trained on: {holdout.WHY_HELD_OUT}"
        )
    # A file of weights never gets to name code for us to run.
    model = model or (record.model if record and ":" not in record.model else None)
    if model is None:
        raise RacError("--model is required, as file.py:builder or package.module:builder")
    given = {"height": size and size[0], "width": size and size[1], "mean": mean, "std": std, "crop": crop}
    preprocessing = _preprocessing(given, record.preprocessing if record else None)
    if classes:
        names = [name.strip() for name in classes.split(",")]
    else:
        names = list(record.classes) if record else class_names(data)
    training, validation = _split(data, val, names, record.held_out if record else ())

    network = build_model(model, len(names), record.width if record else 64, len(preprocessing.mean))
    load_weights(network, weights)
    with scratch_beside(output.resolve()) as scratch:
        run = calibrate(
            network,
            training,
            validation,
            classes=names,
            preprocessing=preprocessing,
            policy=RacPolicy(layers, k, delta, Targets(**targets)),
            scratch=scratch,
        )
    run.save(output)
    click.echo(f"Wrote {output}. On the {len(validation)} validation images:\n")
    click.echo(quality_table(run.comparison))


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
    given = labelled_files(val, classes)
    unseen = holdout.without_copies(given, training)
    if len(unseen) < len(given):
        log.warning("Left out %d validation images that are training images too", len(given) - len(unseen))
    return training, unseen
