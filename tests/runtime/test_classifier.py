from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from rac_runtime import Classifier, RacError, Result
from rac_runtime.engines.onnxruntime import OnnxRuntimeEngine


@pytest.fixture(scope="module")
def classifier(bundle):
    with Classifier(bundle, threads=1, max_batch=16) as opened:
        yield opened


@pytest.mark.parametrize(("batch", "threads"), [(1, 1), (7, 2), (64, 1), (1000, 2)])
def test_decisions_are_pytorch_s_at_any_batch_size(bundle, images, expected, batch, threads):
    with Classifier(bundle, device="cpu", threads=threads, max_batch=batch) as classifier:
        result = classifier.classify(images)
    same = result.same_decision(expected)
    assert same.mean() >= 0.999
    np.testing.assert_allclose(result.confidence[same], expected.confidence[same], atol=1e-4)
    assert [column.dtype.kind for column in result] == ["i", "b", "f", "i"]


@given(st.lists(st.integers(0, 199), min_size=1, max_size=40))
def test_an_image_s_result_does_not_depend_on_its_company(classifier, images, expected, indices):
    result = classifier.classify(images[indices])
    assert result.same_decision(Result(*(column[indices] for column in expected))).all()
    np.testing.assert_allclose(result.confidence, expected.confidence[indices], atol=1e-4)


def test_later_segments_run_only_on_images_that_go_on(bundle, images, expected, monkeypatch):
    bind, calls = OnnxRuntimeEngine.bind, []

    def counting(self, buffers, scratch):
        launch = bind(self, buffers, scratch)
        return lambda: calls.append((self._part.name, buffers[self._part.outputs[-1]].shape[0])) or launch()

    monkeypatch.setattr(OnnxRuntimeEngine, "bind", counting)
    early, late = images[expected.exit == 0], images[expected.exit == 1]
    with Classifier(bundle) as classifier:
        classifier.classify(early[:10])
        assert "gate1_stage" not in dict(calls)
        classifier.classify(np.concatenate([early[:10], late[:3]]))
        assert (dict(calls)["gate0_stage"], dict(calls)["gate1_stage"]) == (13, 3)


def test_delta_changes_at_run_time(bundle, images, expected):
    with Classifier(bundle) as classifier:
        assert classifier.thresholds == {"delta": 0.6}
        classifier.set_threshold("delta", 0)
        assert not classifier.classify(images).exit.any()
        classifier.set_threshold("delta", 1)
        result = classifier.classify(images)
        assert result.exit[result.decided].all()
        for name, value in (("delta", 1.5), ("delta", float("nan")), ("gamma", 0.5)):
            with pytest.raises(RacError, match=name):
                classifier.set_threshold(name, value)


def test_confidence_means_the_same_at_both_exits(classifier, data):
    files = sorted((data / "test").rglob("*.png"))
    result = classifier.classify(files)
    right = result.label == [classifier.classes.index(path.parent.name) for path in files]
    for stage in (0, 1):
        here = result.exit == stage
        assert result.confidence[here].mean() == pytest.approx(right[here].mean(), abs=0.1)


def test_every_form_of_an_image_gives_the_same_result(classifier, data):
    path = data / "test" / "coat" / "003.png"
    with Image.open(path) as image:
        pixels = np.asarray(image.convert("RGB"))
        strided = np.asfortranarray(pixels)
        forms = [str(path), [path], image, pixels, pixels[None], iter([pixels]), strided]
        for form in forms:
            np.testing.assert_array_equal(classifier.classify(form), classifier.classify(path))


def test_a_camera_may_reuse_its_frame_buffer(classifier, images):
    def frames(buffer):
        for image in images[:20]:
            buffer[:] = image
            yield buffer

    np.testing.assert_array_equal(
        classifier.classify(frames(images[0].copy())), classifier.classify(images[:20])
    )


@pytest.mark.parametrize("nothing", [[], np.empty((0, 16, 16, 3), np.uint8)])
def test_no_images_give_an_empty_result(classifier, nothing):
    assert [len(column) for column in classifier.classify(nothing)] == [0] * 4


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (np.zeros((2, 16, 16, 3), np.float32), "must be uint8"),
        (np.zeros((2, 3, 16, 16), np.uint8), r"\(2, 3, 16, 16\)"),
        (np.zeros((16, 16), np.uint8), "height, width, 3"),
        (np.zeros((0, 16, 3), np.uint8), "height, width, 3"),
        ([np.zeros((3, 16, 16), np.uint8)], "height, width, 3"),
        ("nowhere.png", "cannot read image nowhere.png"),
        (Image.new("I", (16, 16), 200), "32-bit pixels"),
        (None, "not NoneType"),
        (b"\x89PNG", "not bytes"),
    ],
)
def test_bad_images_are_refused(classifier, bad, cause):
    with pytest.raises(RacError, match=cause):
        classifier.classify(bad)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"device": "tpu"}, "cpu, cuda or jetson"),
        ({"threads": 0}, "at least 1"),
        ({"max_batch": 10**9}, "from 1 to 4096"),
        ({"engine": "trt"}, "needs a GPU"),
        ({"engine": "magic"}, "choose from onnx, openvino, trt"),
        ({"schedule": "stages"}, "for a GPU"),
        pytest.param({"device": "cuda"}, "no CUDA GPU", marks=pytest.mark.no_gpu),
        pytest.param({"device": "jetson"}, "not a Jetson", marks=pytest.mark.no_gpu),
    ],
)
def test_bad_settings_are_refused(bundle, options, cause):
    with pytest.raises(RacError, match=cause):
        Classifier(bundle, **options)


def test_threads_take_turns_and_results_are_their_own(classifier, images, expected):
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(classifier.classify, np.split(images, 50)))
    assert Result.join(results).same_decision(expected).mean() >= 0.999


def test_a_closed_classifier_says_so(bundle, images):
    with Classifier(bundle) as classifier:
        classifier.close()
    for given_as in (images[0], []):
        with pytest.raises(RacError, match="closed"):
            classifier.classify(given_as)
