"""With a crop under 1, an image of the model's size is cropped exactly once, whichever way it comes in."""

import ctypes
import json
import shutil
from contextlib import closing

import numpy as np
import pytest
from PIL import Image

from rac_runtime import Classifier, Frame, RacError, embedding
from rac_runtime.execute.gpu.device import CudaDevice
from tests.runtime.test_frames import uploaded
from tests.support import rewrite


@pytest.fixture(scope="module")
def cropping(bundle, tmp_path_factory):
    folder = shutil.copytree(bundle, tmp_path_factory.mktemp("crop") / "bundle")
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["preprocessing"]["crop"] = 0.5
    rewrite(folder, "manifest.json", json.dumps(manifest).encode())
    return folder


@pytest.fixture(scope="module")
def classifier(cropping):
    with Classifier(cropping, threads=1) as opened:
        yield opened


@pytest.fixture(scope="module")
def photos(images):
    return images[:6].copy()


@pytest.fixture(scope="module")
def confidence(bundle, photos):
    """By whether the photos are taken as prepared, from the same model with no crop."""
    centres = [Image.fromarray(p).resize((16, 16), Image.Resampling.BILINEAR, (4, 4, 12, 12)) for p in photos]
    with Classifier(bundle, threads=1) as plain:
        found = {True: plain.classify(photos).confidence, False: plain.classify(centres).confidence}
    assert np.abs(found[True] - found[False]).max() > 0.1
    return {prepared: pytest.approx(values, abs=1e-4) for prepared, values in found.items()}


ARRAYS = {
    "batch": lambda c, photos, **said: c.classify(photos, **said).confidence,
    "list": lambda c, photos, **said: c.classify(list(photos), **said).confidence,
    "single": lambda c, photos, **said: [c.classify(p, **said).confidence[0] for p in photos],
    "bgr": lambda c, photos, **said: c.classify(photos[..., ::-1], format="bgr", **said).confidence,
    "stream": lambda c, photos, **said: [decision.confidence for decision in c.stream(photos, **said)],
}


@pytest.mark.parametrize("way", ARRAYS)
def test_an_array_s_caller_says_whether_it_is_prepared(classifier, photos, confidence, way):
    for prepared in (True, False):
        assert ARRAYS[way](classifier, photos, prepared=prepared) == confidence[prepared]
    with pytest.raises(RacError, match="prepared=True if they have and prepared=False if not"):
        ARRAYS[way](classifier, photos)
    with pytest.raises(RacError, match="16x16, not 14x16"):
        ARRAYS[way](classifier, photos[:, 2:], prepared=True)


def test_files_pil_images_and_frames_are_photos_unless_said_to_be_prepared(
    classifier, photos, confidence, tmp_path
):
    pictures, paths = list(map(Image.fromarray, photos)), [tmp_path / f"{n}.png" for n in range(len(photos))]
    for picture, path in zip(pictures, paths, strict=True):
        picture.save(path)
    for sources in (paths, pictures, [Frame.in_buffer(photo, 16, 16) for photo in photos]):
        for way in ("list", "single", "stream"):
            assert ARRAYS[way](classifier, sources, prepared=True) == confidence[True]
            assert ARRAYS[way](classifier, sources) == confidence[False]


@pytest.mark.parametrize(("format", "prepared"), [(0, False), (256, True)], ids=["RAC_RGB", "RAC_PREPARED"])
def test_a_c_frame_is_a_photo_unless_its_format_is_prepared(cropping, photos, confidence, format, prepared):
    path, handle = ctypes.create_string_buffer(bytes(cropping)), ctypes.c_uint64()
    embedding.open(ctypes.addressof(path), 0, ctypes.addressof(handle))
    frames = np.array([(p.ctypes.data, 0, (16, 16, 0, format), 0) for p in photos], "u8, u8, 4i4, 3u8")
    together, apart = np.zeros((2, len(photos), 4), np.float32)
    embedding.classify(handle.value, frames.ctypes.data, len(photos), together.ctypes.data)
    for row in range(len(photos)):
        embedding.classify(handle.value, frames[row:].ctypes.data, 1, apart[row].ctypes.data)
    embedding.close(handle.value)
    assert (together[:, 2], apart[:, 2]) == (confidence[prepared],) * 2


def test_arrays_on_the_gpu_follow_the_same_rule(simulation, cropping, photos, confidence):
    with (
        simulation.running(),
        closing(CudaDevice()) as program,
        Classifier(cropping, "cuda", engine="simulated", max_batch=4) as gpu,
    ):
        with program:
            array = uploaded(program, photos, stream := program.stream())
        with pytest.raises(RacError, match="prepared=True"):
            gpu.classify(array, stream=stream)
        assert gpu.classify(array, prepared=True, stream=stream).confidence == confidence[True]
        cropped = gpu.classify(array, prepared=False, stream=stream).confidence
    np.testing.assert_allclose(cropped, confidence[False].expected, atol=0.02)
