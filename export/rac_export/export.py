"""From a run, or from a bundle on the device, to a bundle."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, get_args

import msgspec
from msgspec.structs import replace

from rac_export.checks.reference import Reference
from rac_export.checks.trust import describe, rechecked, verify_engines, without_photos
from rac_export.convert.tensorrt_build import EngineBuilder
from rac_runtime import RacError
from rac_runtime.engines import CPU_ENGINES
from rac_runtime.errors import log, require
from rac_runtime.execute.gpu.device import CudaDevice
from rac_runtime.format.bundle import DEFAULT_BATCH, MANIFEST, REFERENCE, Bundle, part_file
from rac_runtime.format.manifest import Manifest, Precision
from rac_runtime.format.storage import FolderDraft, stored_kind, to_json, writing_folder
from rac_runtime.labelled import in_batches, read_labelled
from rac_runtime.pixels.images import Pixels
from rac_runtime.quality import Labels
from rac_runtime.report.summary import recheck_table

if TYPE_CHECKING:
    from rac_calibration.run import Run

ENGINES = ("onnx", "openvino", "trt", "torch")
PRECISIONS: tuple[Precision, ...] = get_args(Precision)
_TIMING_CACHE = "timing.cache"
Folder = str | os.PathLike[str]
Labelled = Iterator[tuple[Pixels, Labels]]


def export(
    source: "Run | Folder",
    output: Folder,
    *,
    engine: str | None = None,
    precision: Precision | None = None,
    validation: Folder | None = None,
    max_batch: int | None = None,
    workspace_mb: int | None = None,
) -> None:
    """Writes a verified bundle, or nothing. `max_batch` and `workspace_mb` bound TensorRT engines.

    The source is a run or its folder, and the defaults are then "onnx" and "fp32". It may be a bundle, which
    keeps its own settings, to build "trt" engines or to recheck thresholds on the labelled images in
    `validation`; torch is then not needed.
    """
    bundle = None
    if isinstance(source, str | os.PathLike) and stored_kind(Path(source)) == "bundle":
        bundle = Bundle(source)
        engine = engine or bundle.manifest.engine
        if max_batch is None and bundle.manifest.tensorrt:
            max_batch = bundle.manifest.tensorrt.max_batch
    engine, max_batch = engine or "onnx", DEFAULT_BATCH if max_batch is None else max_batch
    for kind, given, known in (("engine", engine, ENGINES), ("precision", precision or "fp32", PRECISIONS)):
        if given not in known:
            raise RacError(f"the {kind} must be one of {', '.join(known)}, not {given!r}")
    if engine == "torch" and precision not in (None, "fp32"):
        raise RacError(f"the torch engine runs in fp32 only: choose another engine for {precision}")
    if bundle:
        _check_source(bundle, engine, precision, validation)
    on_gpu = engine not in CPU_ENGINES
    absent = _why_no_gpu() if on_gpu else None
    if validation is not None and absent:
        raise RacError(f"the thresholds cannot be rechecked on the {engine} engine: {absent}")
    with writing_folder(Path(output), "bundle") as draft:
        builder = EngineBuilder(max_batch, workspace_mb) if engine == "trt" else None
        if bundle:
            labelled = _from_folder(validation, bundle.manifest) if validation is not None else None
            reference = _copy_bundle(bundle, draft)
        else:
            reference, labelled = _write_run(source, draft, engine, precision or "fp32", validation)
        manifest = replace(Bundle(draft.path).manifest, engine=engine, tensorrt=builder and builder.build)
        if builder:
            _build_engines(Bundle(draft.path), builder, draft, Path(output))
        draft.write(MANIFEST, to_json(manifest))
        if not reference.made_up:
            runs_here = ("onnx", False) if absent else (engine, on_gpu)
            for name, content in without_photos(Bundle(draft.path), *runs_here, reference).files().items():
                draft.write(name, content)
        # Calibration has sifted a run's own images already.
        manifest = _checked(Bundle(draft.path), on_gpu, absent, labelled, may_repeat=validation is not None)
        draft.write(MANIFEST, to_json(manifest))


def _why_no_gpu() -> RacError | None:
    try:
        CudaDevice().close()
    except RacError as error:
        return error
    return None


def _check_source(
    bundle: Bundle, engine: str, precision: Precision | None, validation: Folder | None
) -> None:
    if precision not in (None, bundle.manifest.precision):
        raise RacError(
            f"{bundle.path} is a bundle in {bundle.manifest.precision}: where the toolkit is installed, run "
            f"`rac-export RUN --precision {precision} -o BUNDLE`, and bring that bundle here"
        )
    lacks_graphs = engine == "torch" and bundle.manifest.engine != "torch"
    if lacks_graphs or (engine != "trt" and validation is None):
        raise RacError(
            f"{bundle.path} is a bundle already: export its run, choose --engine trt, or give --val"
        )


def _from_folder(folder: Folder, manifest: Manifest) -> Labelled:
    require("scipy")
    samples = read_labelled(folder, ["val", "test"]).samples(manifest.classes)
    return in_batches(samples, manifest.preprocessing, DEFAULT_BATCH)


def _write_run(
    source: "Run | Folder", draft: FolderDraft, engine: str, precision: Precision, validation: Folder | None
) -> tuple[Reference, Labelled | None]:
    """Also returns the images to recheck on, if that is called for."""
    from rac_calibration.run import Run
    from rac_export.convert.from_run import write_run

    run = source if isinstance(source, Run) else Run.load(source)
    labelled = _from_folder(validation, run.manifest) if validation is not None else None
    if not labelled and precision != "fp32" and not len(run.labels[run.certifying]):
        raise RacError(f"this run keeps no images on which to recheck {precision}: give --val")
    reference = write_run(run, draft, precision, with_graphs=engine == "torch")
    if labelled or precision == "fp32":
        return reference, labelled
    return reference, iter([(run.images[run.certifying], run.labels[run.certifying])])


def _copy_bundle(bundle: Bundle, draft: FolderDraft) -> Reference:
    reference = Reference.read(bundle)
    for name in bundle.checksums:
        if not name.endswith(".engine") and (reference.made_up or name != REFERENCE):
            draft.write(name, bundle.read(name))
    return reference


def _build_engines(bundle: Bundle, builder: EngineBuilder, draft: FolderDraft, output: Path) -> None:
    earlier = [folder / _TIMING_CACHE for folder in (output, bundle.path)]
    builder.reuse_timings(next((path.read_bytes() for path in earlier if path.is_file()), b""))
    for plan in bundle.manifest.plans:
        for part in plan.parts:
            log.info("Building %s with %s %s", part.name, builder.build.library, builder.build.version)
            draft.write(
                part_file(part, "engine"), builder.engine(plan, part, bundle.read(part_file(part, "onnx")))
            )
    if timings := builder.timings():
        draft.write(_TIMING_CACHE, timings)


def _checked(
    bundle: Bundle, on_gpu: bool, absent: RacError | None, labelled: Labelled | None, may_repeat: bool
) -> Manifest:
    """The manifest that the engines have earned."""
    manifest = bundle.manifest
    engine = "onnx" if absent else manifest.engine
    on_gpu = on_gpu and not absent
    if absent:
        log.warning("The %s engine has not been run: %s", manifest.engine, absent)
    if not absent or labelled:
        verify_engines(bundle, engine, on_gpu)
        log.info("The reference images pass on %s", describe(bundle, engine))
    if labelled:
        manifest = rechecked(bundle, engine, on_gpu, labelled, may_repeat)
        for line in recheck_table(manifest).splitlines():
            log.info("%s", line)
    for_a_gpu = manifest.precision == "fp16" or (manifest.precision == "int8" and manifest.tensorrt)
    if for_a_gpu and not (labelled and on_gpu):
        log.warning(
            "A GPU rounds in its own way, so no point is certified until you export there with "
            "--engine trt --val"
        )
        record = {"as_calibrated": msgspec.to_builtins(manifest.plan.points)} if manifest.plan.points else {}
        points = {name: replace(point, certified=False) for name, point in manifest.plan.points.items()}
        manifest = replace(
            manifest, plan=replace(manifest.plan, points=points), calibration=record | manifest.calibration
        )
    return manifest
