"""Frames in each format and from each library give what their RGB arrays give, on the host and the GPU."""

import ctypes
import mmap
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from rac_runtime import Classifier, Frame, Preprocessing, RacError, Result
from rac_runtime.engines.base import array_at
from rac_runtime.execute.gpu.device import CudaDevice
from rac_runtime.execute.gpu.preparation import Resizer
from rac_runtime.pixels.frames import FORMATS
from rac_runtime.pixels.interchange import frames_of
from rac_runtime.pixels.preparation import crop_of, prepare_one

PACKED = {"rgb": [0, 1, 2], "bgr": [2, 1, 0], "rgba": [0, 1, 2, 0], "bgra": [2, 1, 0, 1], "grey": 0}
sides = st.integers(1, 40).map(lambda half: 2 * half)
preprocessings = st.builds(
    Preprocessing,
    *(st.sampled_from([6, 16]), st.sampled_from([8, 16]), st.just((0.5,)), st.just((0.5,))),
    *(st.sampled_from([1.0, 0.875]), st.sampled_from(["bilinear", "bicubic"]), st.booleans()),
)


@pytest.fixture(scope="module")
def classifier(bundle):
    with Classifier(bundle, threads=1, max_batch=8) as opened:
        yield opened


def noise(height, width, format, padding):
    """In rows that have padding after them. Of middle levels, since Pillow clips between its two passes."""
    step, _, colours = FORMATS[format]
    shape = (height * 3 // 2 if colours else height, width + padding, step)
    return np.random.default_rng(height).integers(50, 206, shape, np.uint8)[:, :width]


@given(st.sampled_from(list(PACKED)), sides, sides, st.integers(0, 5), preprocessings)
def test_a_packed_frame_gives_exactly_the_pixels_of_its_rgb_array(format, height, width, padding, pixels):
    array = noise(height, width, format, padding)
    (frame,) = frames_of(array, format)
    assert frame.address == array.ctypes.data
    rgb = array[..., {"grey": [0, 0, 0]}.get(format) or PACKED[format][:3]]
    np.testing.assert_array_equal(prepare_one(frame, False, pixels), pixels.prepare(rgb, False))


@pytest.mark.parametrize(
    ("format", "red", "blue"),
    [
        ("nv12", (81, 90, 240), (41, 240, 110)),
        ("nv12_bt709", (63, 102, 240), (32, 240, 118)),
        ("nv12_full", (76, 85, 255), (29, 255, 107)),
    ],
)
def test_nv12_s_colours_are_the_standards_with_planes_anywhere(format, red, blue):
    luma, chroma = np.zeros((40, 100), np.uint8), np.zeros((20, 60, 2), np.uint8)
    luma[:, :40], luma[:, 40:80], chroma[:, :20], chroma[:, 20:40] = red[0], blue[0], red[1:], blue[1:]
    frame = Frame(luma.ctypes.data, 80, 40, format, 100, chroma=chroma.ctypes.data, chroma_stride=120)
    pixels = prepare_one(frame, None, Preprocessing(8, 8, (0.5,), (0.5,)))
    np.testing.assert_allclose(pixels[3, [0, -1]].astype(int), [[255, 0, 0], [0, 0, 255]], atol=2)


def test_nv12_agrees_with_opencv():
    cv2 = pytest.importorskip("cv2")
    smooth = Image.fromarray(np.random.default_rng(0).integers(70, 190, (9, 8), np.uint8))
    frame, pixels = (
        np.asarray(smooth.resize((64, 72))).repeat(4, 0).repeat(4, 1),
        Preprocessing(32, 32, (0,), (1,)),
    )
    theirs = pixels.prepare(cv2.cvtColor(frame, cv2.COLOR_YUV2RGB_NV12))
    assert np.abs(prepare_one(frames_of(frame, "NV12")[0], None, pixels).astype(int) - theirs).mean() < 1


@pytest.mark.parametrize("format", FORMATS)
def test_nothing_past_a_frame_s_last_pixel_is_read(format):
    memory = mmap.mmap(-1, 3 * mmap.PAGESIZE)
    end = np.frombuffer(memory, np.uint8).ctypes.data + 2 * mmap.PAGESIZE
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(end), mmap.PAGESIZE, 0) == 0
    span = Frame(1, 10, 20, format, 64).span
    frame = Frame(end - span, 10, 20, format, 64)
    assert prepare_one(frame, None, Preprocessing(4, 4, (0,), (1,), squash=True)).shape == (4, 4, 3)


class OnlyDlpack:
    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


def test_each_way_in_gives_the_same_result(classifier, images):
    batch = np.stack([Image.fromarray(image).resize((40, 30)) for image in images[:20]]) // np.uint8(
        [1, 1, 2]
    )
    expected, bgr = classifier.classify(batch), batch[..., ::-1].copy()
    for given_as, format in (
        (memoryview(batch), None),
        (OnlyDlpack(batch), None),
        ([OnlyDlpack(image) for image in batch], None),
        (bgr, "BGR"),
        (batch[..., ::-1], "bgr"),
        (iter(bgr), "bgr"),
        (OnlyDlpack(bgr), "bgr"),
        ([Frame.in_buffer(image.tobytes(), 40, 30, "bgr") for image in bgr], None),
        ([Frame(image.ctypes.data, np.int32(40), 30.0) for image in batch], None),
    ):
        np.testing.assert_array_equal(classifier.classify(given_as, format=format), expected)
    assert not len(classifier.classify(bgr[:0], format="bgr").label)
    assert [decision.label for decision in classifier.stream(bgr, format="bgr")] == expected.label.tolist()
    np.testing.assert_array_equal(
        classifier.classify(images[:9, ..., 0], format="gray"), classifier.classify(images[:9])
    )


def test_results_go_into_the_caller_s_arrays(classifier, images):
    out = Result.empty(8)._replace(label=np.full(8, -1, np.int32))
    result = classifier.classify(images[:5], out=out)
    np.testing.assert_array_equal(result, classifier.classify(images[:5]))
    assert all(np.shares_memory(ours, theirs) for ours, theirs in zip(result, out, strict=True))
    assert out.label[5:].tolist() == [-1] * 3
    for bad in (Result.empty(4), out._replace(confidence=np.zeros(8, int)), out.label):
        with pytest.raises(RacError, match="four writable arrays of 5"):
            classifier.classify(images[:5], out=bad)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda c: c.classify(np.zeros((9, 9, 3), np.uint8), format="yuyv"), "must be one of rgb, bgr"),
        (lambda c: c.classify(np.zeros((9, 9, 3), np.uint8), format="rgba"), r"\(height, width, 4\)"),
        (lambda c: c.classify(np.zeros((9, 9, 3), np.uint8), format="grey"), r"\(height, width\)"),
        (lambda c: c.classify(np.zeros((10, 8), np.uint8), format="nv12"), "height \\* 3 / 2"),
        (lambda c: c.classify(np.zeros((9, 7), np.uint8), format="nv12"), "must be even"),
        (lambda c: c.classify(np.zeros((9, 9)), format="grey"), "must be uint8"),
        (lambda c: c.classify(OnlyDlpack(np.zeros((3, 16, 16), np.uint8))), "height, width, 3"),
        (lambda c: c.classify("photo.jpg", format="bgr"), "is for arrays"),
        (lambda c: Frame.in_buffer(bytes(100), 8, 8), "takes 192 bytes, and its buffer has 100"),
        (lambda c: c.classify(Frame.in_buffer(bytes(192), 8, 8), format="bgr"), "not in bgr"),
        (lambda c: c.classify(np.zeros((0, 0, 3), np.uint8), format="bgr"), "from 1 pixel"),
        (lambda c: Frame.in_buffer(bytes(192), 7.5, 8), "whole numbers"),
        (lambda c: Frame.in_buffer(b"", 8, 8), "takes 192 bytes"),
    ],
)
def test_frames_that_could_be_misread_are_refused(classifier, call, cause):
    with pytest.raises(RacError, match=cause):
        call(classifier)


def uploaded(device, array, stream):
    """With the same strides."""
    whole = array.base if array.base is not None else array
    staged, address = device.pinned(whole.shape, np.uint8), device.allocate(whole.nbytes, stream)
    staged[:] = whole
    device.copy(address, staged.ctypes.data, whole.nbytes, stream)
    interface = {"shape": array.shape, "typestr": "|u1", "data": (address, False), "strides": array.strides}
    return SimpleNamespace(__cuda_array_interface__=interface)


def check_resizing(format, height, width, padding, pixels):
    array = noise(height, width, format, padding)
    with closing(CudaDevice()) as device, device:
        stream, seen = device.stream(), device.pinned((2, *pixels.shape), np.uint8)
        (frame,) = frames_of(uploaded(device, array, stream), format)
        images = Resizer(device, stream, pixels, 3).resized(2 * [crop_of(frame, False, pixels)])
        device.copy(seen.ctypes.data, images.address, seen.nbytes, stream)
        device.synchronize(stream)
        errors = np.abs(seen.astype(int) - prepare_one(frames_of(array, format)[0], False, pixels))
    assert errors.max() <= (4 if FORMATS[format].colours else 1)  # Pillow rounds between its passes too
    assert errors.mean() < 0.75


any_frame = given(st.sampled_from(list(FORMATS)), sides, sides, st.integers(0, 5), preprocessings)


@any_frame
def test_the_kernel_s_source_resizes_as_the_host_does(simulation, format, height, width, padding, pixels):
    with simulation.running():
        check_resizing(format, height, width, padding, pixels)


@pytest.mark.gpu
@any_frame
def test_the_gpu_resizes_as_the_host_does(format, height, width, padding, pixels):
    check_resizing(format, height, width, padding, pixels)


@settings(max_examples=6)
@given(st.integers(0, 1000), st.booleans())
def test_frames_on_the_gpu_are_resized_after_the_caller_s_stream(
    simulation, classifier, bundle, images, seed, dlpack
):
    frames = np.stack([Image.fromarray(image).resize((40, 32)).convert("RGBA") for image in images[:11]])
    with (
        simulation.running(seed) as driver,
        closing(CudaDevice()) as program,
        Classifier(bundle, "cuda", engine="simulated", max_batch=4) as gpu,
    ):
        with program:
            stream = program.stream()
            array = uploaded(program, frames, stream)
        if dlpack:  # the simulated GPU's memory is the host's, so NumPy can describe it
            view = array_at(array.__cuda_array_interface__["data"][0], frames.shape, np.uint8)
            array = SimpleNamespace(
                __dlpack__=lambda stream: view.__dlpack__(), __dlpack_device__=lambda: (2, 0)
            )
        result = gpu.classify(array, format="rgba", stream=stream)
        assert driver.bytes_to_host <= 12 * 2 * len(frames)
    np.testing.assert_allclose(
        result.confidence, classifier.classify(frames, format="rgba").confidence, atol=0.02
    )


def test_a_decoder_may_refill_its_one_buffer_on_the_gpu(simulation, classifier, bundle, images):
    with simulation.running() as driver, Classifier(bundle, "cuda", engine="simulated", max_batch=4) as gpu:
        driver.foreign.add(address := driver.allocate(images[0].nbytes))
        driver.cuPointerGetAttribute = lambda out, *_: ctypes.memset(out, 0, 8)

        def decoder():
            for image in images[:6]:
                array_at(address, image.shape, np.uint8)[:] = image
                yield Frame(address, 16, 16, on_gpu=True)

        assert gpu.classify(decoder()).same_decision(classifier.classify(images[:6])).all()
