"""From a run, or from a bundle on the device, to a bundle."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from rac_export.agreement import check_decisions
from rac_export.tensorrt_build import EngineBuilder
from rac_runtime import Classifier, RacError
from rac_runtime.bundle import DEFAULT_BATCH, MANIFEST, REFERENCE, Bundle, Manifest, pack_arrays, part_file
from rac_runtime.errors import log
from rac_runtime.gpu.device import CudaDevice
from rac_runtime.storage import FolderDraft, stored_kind, to_json, writing_folder

if TYPE_CHECKING:
    from rac_calibration.run import Run

ENGINES = ("onnx", "trt", "torch")
_VERIFIED_IMAGES = 1000
_REFERENCE_IMAGES = 16


def export(
    source: "Run | str | os.PathLike[str]",
    output: str | os.PathLike[str],
    *,
    engine: str = "onnx",
    max_batch: int = DEFAULT_BATCH,
) -> None:
    """Writes a verified bundle, or nothing. `max_batch` bounds the batch of TensorRT engines.

    The source is a run or its folder; for the "trt" engine it may be a bundle, and then torch is not needed.
    """
    if engine not in ENGINES:
        raise RacError(f"the engine must be one of {', '.join(ENGINES)}, not {engine!r}")
    with writing_folder(Path(output), "bundle") as draft:
        builder = EngineBuilder(max_batch) if engine == "trt" else None
        if isinstance(source, str | os.PathLike) and stored_kind(Path(source)) == "bundle":
            if builder is None:
                raise RacError(f"{source} is a bundle already: export its run, or choose --engine trt")
            _copy_bundle(Bundle(source), draft)
        else:
            _write_run(source, draft, with_graphs=engine == "torch")
        bundle = Bundle(draft.path)
        manifest = msgspec.structs.replace(bundle.manifest, engine=engine, tensorrt=builder and builder.build)
        if builder:
            _build_engines(bundle, builder, draft)
        draft.write(MANIFEST, to_json(manifest))
        if engine != "onnx":
            _verify_on_gpu(draft.path, manifest)


def _write_run(source: "Run | str | os.PathLike[str]", draft: FolderDraft, with_graphs: bool) -> None:
    from rac_calibration.run import Run
    from rac_export.onnx_parts import to_onnx
    from rac_export.verify import verify

    run = source if isinstance(source, Run) else Run.load(source)
    draft.write(MANIFEST, to_json(run.manifest))
    for part in run.manifest.parts:
        graph = run.graphs[part.name]
        files = {"onnx": to_onnx(part.name, graph)} | (graph.to_files() if with_graphs else {})
        for suffix, content in files.items():
            draft.write(part_file(part, suffix), content)
    images = run.images[:_VERIFIED_IMAGES]
    expected = run.decide(images)
    kept = {"images": images, **expected._asdict()}
    draft.write(REFERENCE, pack_arrays(**{name: array[:_REFERENCE_IMAGES] for name, array in kept.items()}))
    verify(run, draft.path, images, expected)
    log.info("The ONNX parts agree with PyTorch on %d validation images", len(images))


def _copy_bundle(bundle: Bundle, draft: FolderDraft) -> None:
    for name in bundle.checksums:
        if not name.endswith(".engine"):
            draft.write(name, bundle.read(name))


def _build_engines(bundle: Bundle, builder: EngineBuilder, draft: FolderDraft) -> None:
    for plan in (bundle.manifest.plan, bundle.manifest.whole):
        for part in plan.parts:
            draft.write(
                part_file(part, "engine"), builder.engine(plan, part, bundle.read(part_file(part, "onnx")))
            )
    log.info(
        "Built %d engines with %s %s",
        len(bundle.manifest.parts),
        builder.build.library,
        builder.build.version,
    )


def _verify_on_gpu(bundle: Path, manifest: Manifest) -> None:
    try:
        CudaDevice().close()
    except RacError as error:
        log.warning("The %s engine has not been run: %s", manifest.engine, error)
        return
    images, expected = Bundle(bundle).reference()
    with Classifier(bundle, "cuda") as classifier:
        check_decisions(classifier.classify(images), expected, f"the {manifest.engine} engine")
    log.info("The %s engine agrees with PyTorch on %d validation images", manifest.engine, len(images))
