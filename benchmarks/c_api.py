"""The C API beside Python: equal results, the cost of a call, 1080p frames, and memory over a long run.

Usage: python benchmarks/c_api.py --bundle BUNDLE --data FOLDER --large BUNDLE --photos FOLDER
"""

import ctypes
import io
import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any

import click
import numpy as np

from rac_runtime import Classifier, Result, embedding
from rac_runtime.commands.base import PATH, command
from rac_runtime.format.bundle import Bundle
from rac_runtime.format.storage import to_json, write_file
from rac_runtime.labelled.folders import image_files
from rac_runtime.pixels.frames import FORMATS
from rac_runtime.pixels.images import Pixels, decode
from tables import write_tables
from workloads import HERE, RESULTS, load_images, run_command

_CALLS, _OPENS = 1_000_000, 1000
_TINY = HERE.parent / "tests" / "stored" / "version4" / "bundle"
_TURN = 50
_FRAMES = 40


def build(source: Path, prefix: Path, *flags: str) -> Path:
    library = [f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lrac"]
    subprocess.run(
        ["cc", "-O2", "-pthread", *flags, source, *library, "-o", prefix / source.stem], check=True
    )
    return prefix / source.stem


def side_by_side(timer: Any, bundle: Path, frames: Pixels, format: str) -> dict[str, float]:
    """Both call one classifier on the same frames, in turns. Medians discount other programs."""
    handle, options = ctypes.c_uint64(), embedding._Options(threads=1)
    assert not timer.rac_open(bytes(bundle), ctypes.byref(options), ctypes.byref(handle))
    classifier, python, c = embedding._open[handle.value][0], np.zeros(len(frames)), np.zeros(len(frames))
    height, named = (
        frames.shape[1] * 2 // 3 if format == "nv12" else frames.shape[1],
        None if format == "rgb" else format,
    )
    classifier.classify(frames[:_TURN], format=named, prepared=False)

    def from_python(rows: range) -> None:
        for row in rows:
            frame, began = frames[row], time.perf_counter()
            classifier.classify(frame, format=named, prepared=False)
            python[row] = time.perf_counter() - began

    def from_c(rows: range) -> None:
        layout = frames[0].nbytes, frames.shape[2], height, list(FORMATS).index(format)
        words = handle.value, frames[rows.start].ctypes.data, len(rows), *layout, c[rows.start :].ctypes.data
        assert not timer.time_calls(*map(ctypes.c_size_t, words))

    from_python(range(min(_TURN, len(frames))))
    for start in range(0, len(frames), _TURN):
        for side in (from_python, from_c)[:: -1 if start // _TURN % 2 else 1]:
            side(range(start, min(start + _TURN, len(frames))))
    timer.rac_close(handle)
    return {
        "python_ms": 1e3 * float(np.median(python)),
        "c_ms": 1e3 * float(np.median(c)),
        "added_us": 1e6 * float(np.median(c - python)),
    }


def full_hd(photos: Path) -> Iterator[tuple[str, Pixels]]:
    files = list(image_files(photos))
    images = [decode(path).resize((1920, 1080)) for path in islice(files, 0, None, len(files) // _FRAMES)]
    rgb, ycc = (
        np.stack(images),
        np.stack([image.convert("YCbCr") for image in images]) * (0.875, 0.875, 0.875) + 16,
    )
    yield "bgr", rgb[..., ::-1].copy()
    yield "rgba", np.stack([image.convert("RGBA") for image in images])
    yield "nv12", np.hstack([ycc[..., 0], ycc[:, ::2, ::2, 1:].reshape(len(rgb), 540, 1920)]).astype(np.uint8)


@command
@click.option("--bundle", type=PATH, required=True, help="A bundle for CIFAR-10.")
@click.option("--data", type=PATH, required=True, help="Its test images.")
@click.option("--large", type=PATH, required=True, help="A bundle at 224 px.")
@click.option("--photos", type=PATH, required=True, help="Photos for it, which are enlarged to 1080p.")
def main(bundle: Path, data: Path, large: Path, photos: Path) -> None:
    """On one thread, with each bundle's own engine."""
    images, _ = load_images(data, Bundle(bundle).manifest)
    images = np.random.default_rng(0).permutation(images)
    with tempfile.TemporaryDirectory() as folder, Classifier(bundle, threads=1) as classifier:
        prefix = Path(folder)
        run_command("rac-build-c", "-o", prefix, quiet=True)
        images.tofile(prefix / "images.rgb")
        host = build(HERE.parent / "tests" / "runtime" / "host.c", prefix)

        def run_host(mode: str, own: Path, side: int, *more: int) -> Any:
            line = [host, mode, own, prefix / "images.rgb", *map(str, (side, *more))]
            return np.loadtxt(io.BytesIO(subprocess.check_output(line)), np.float32)

        expected = np.column_stack(Result.join([classifier.classify(x, prepared=False) for x in images]))
        figures: dict[str, Any] = {
            "images": len(images),
            "identical": int((run_host("single", bundle, images.shape[1]) == expected).all(1).sum()),
        }
        timer = ctypes.CDLL(os.fspath(build(HERE / "c_timer.c", prefix, "-shared", "-fPIC")))
        figures["calls"] = {"32 px RGB": side_by_side(timer, bundle, images, "rgb")} | {
            f"1080p {format.upper()} to 224 px": side_by_side(timer, large, frames, format)
            for format, frames in full_hd(photos)
        }
        Bundle(_TINY).reference()[0].tofile(prefix / "images.rgb")
        soaks = {"1,000,000 calls": (_CALLS, 0), "1,000 opens and closes": (0, _OPENS)}
        with ThreadPoolExecutor() as both:  # these are not timed
            sizes = both.map(lambda counts: run_host("soak", _TINY, 16, *counts).tolist(), soaks.values())
            figures["resident_kb_by_tenths"] = dict(zip(soaks, sizes, strict=True))
    write_file(RESULTS / "c-api.json", to_json(figures))
    write_tables()


if __name__ == "__main__":
    main()
