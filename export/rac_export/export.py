"""From a run, or from a bundle on the device, to a bundle."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, get_args

from msgspec.structs import replace

from rac_export.checks.on_images import LabelledImages, recheck
from rac_export.checks.reference import IMAGE_COUNT, Reference, made_up_reference
from rac_export.checks.verifier import describe, verify
from rac_export.convert.tensorrt_build import EngineBuilder
from rac_runtime import RacError
from rac_runtime.engines import CPU_ENGINES, ENGINES
from rac_runtime.errors import log, require
from rac_runtime.execute.gpu.device import CudaDevice
from rac_runtime.format.bundle import (
    DEFAULT_BATCH,
    EVIDENCE,
    MANIFEST,
    SEEN,
    Bundle,
    pack_arrays,
    part_file,
)
from rac_runtime.format.manifest import Manifest, Precision
from rac_runtime.format.storage import FolderDraft, stored_kind, to_json, writing_folder
from rac_runtime.labelled import in_batches, read_labelled
from rac_runtime.report.summary import recheck_table

if TYPE_CHECKING:
    from rac_calibration.run import Run

PRECISIONS: tuple[Precision, ...] = get_args(Precision)
_TIMING_CACHE = "timing.cache"
Folder = str | os.PathLike[str]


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
            images = _from_folder(validation, bundle.manifest)
            reference = _copy_bundle(bundle, draft)
        else:
            reference, images = _write_run(source, draft, engine, precision or "fp32", validation)
        manifest = replace(Bundle(draft.path).manifest, engine=engine, tensorrt=builder and builder.build)
        if builder:
            _build_engines(Bundle(draft.path), builder, draft, Path(output))
        # A recheck replaces a narrow certificate, and new TensorRT engines pick kernels of their own.
        if manifest.precision != "fp32" and (
            images or (builder and manifest.certificate_holds(engine, on_gpu))
        ):
            manifest = replace(manifest, certificate=None)
        draft.write(MANIFEST, to_json(manifest))
        runs_here = ("onnx", False) if absent else (engine, on_gpu)
        if not reference.made_up:
            _replace_photos(
                draft, reference, runs_here, with_onnx=not bundle and manifest.precision == "fp32"
            )
        if absent:
            log.warning("The %s engine has not been run: %s", engine, absent)
        if not absent or images:
            verify(Bundle(draft.path), *runs_here)
            log.info("The reference images pass on %s", describe(Bundle(draft.path), runs_here[0]))
        if images:
            manifest = recheck(Bundle(draft.path), *runs_here, images)
            draft.write(MANIFEST, to_json(manifest))
        _report(manifest, on_gpu, was_rechecked=bool(images))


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


def _from_folder(folder: Folder | None, manifest: Manifest) -> LabelledImages | None:
    if folder is None:
        return None
    require("scipy")
    samples = read_labelled(folder, ["val", "test"]).samples(manifest.classes)
    return LabelledImages(in_batches(samples, manifest.preprocessing, DEFAULT_BATCH))


def _write_run(
    source: "Run | Folder", draft: FolderDraft, engine: str, precision: Precision, validation: Folder | None
) -> tuple[Reference, LabelledImages | None]:
    """Also returns the images to recheck on, if that is called for."""
    from rac_calibration.run import Run
    from rac_export.checks.from_pytorch import pytorch_reference
    from rac_export.convert.from_run import write_run

    run = source if isinstance(source, Run) else Run.load(source)
    images = _from_folder(validation, run.manifest)
    if not images and precision != "fp32":
        if run.manifest.plan.points and run.tuning >= len(run.labels):
            raise RacError(f"this run keeps no images on which to recheck {precision}: give --val")
        images = LabelledImages([(run.images, run.labels)], run.tuning, sifted=True)
    write_run(run, draft, precision, with_graphs=engine == "torch")
    return pytorch_reference(run, precision), images


def _copy_bundle(bundle: Bundle, draft: FolderDraft) -> Reference:
    """In today's format, and with no photo."""
    reference = Reference.read(bundle)
    for name in bundle.checksums:
        if not name.endswith((".engine", ".npz")):
            draft.write(name, bundle.read(name))
    files = {name: pack_arrays(**bundle.arrays(name)) for name in (EVIDENCE, SEEN)}
    files[MANIFEST] = to_json(bundle.manifest)
    for name, content in (files | (reference.files() if reference.made_up else {})).items():
        draft.write(name, content)
    return reference


def _replace_photos(
    draft: FolderDraft, photos: Reference, runs_here: tuple[str, bool], with_onnx: bool
) -> None:
    """An engine that agrees with PyTorch on photos then gives the reference for made-up images."""
    bundle = Bundle(draft.path)
    for place in dict.fromkeys([*[("onnx", False)] * with_onnx, runs_here]):
        verify(bundle, *place, reference=photos)
        log.info(
            "On %d validation images, %s agrees with PyTorch", len(photos.images), describe(bundle, place[0])
        )
    for name, content in made_up_reference(bundle, *runs_here, photos.images[:IMAGE_COUNT]).files().items():
        draft.write(name, content)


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


def _report(manifest: Manifest, on_gpu: bool, was_rechecked: bool) -> None:
    if was_rechecked and manifest.calibration.recheck:
        for line in recheck_table(manifest, manifest.calibration.recheck).splitlines():
            log.info("%s", line)
    if manifest.plan.points and not manifest.certificate_holds(manifest.engine, on_gpu):
        log.warning(
            "A GPU rounds in its own way, so no point is certified on one until you export there with "
            "--engine trt --val"
        )
