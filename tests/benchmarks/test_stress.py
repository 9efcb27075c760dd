import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from rac_benchmarks.stress.cli import main
from rac_benchmarks.stress.corruptions import CORRUPTIONS
from rac_runtime import Classifier
from tests.support import error_of, invoke, labelled_files, succeeds


@settings(max_examples=10)
@given(st.integers(1, 40), st.integers(1, 40))
def test_corruptions_keep_the_shape_and_depend_on_the_seed_alone(height, width):
    images = np.random.default_rng(0).integers(256, size=(2, height, width, 3), dtype=np.uint8)
    for corrupt in CORRUPTIONS.values():
        first, again = (corrupt(images, np.random.default_rng(1)) for _ in range(2))
        assert (first.shape, first.dtype) == (images.shape, np.uint8) and (first == again).all()


def test_corruptions_have_their_stated_strengths():
    grey, random = np.full((8, 32, 32, 3), 128, np.uint8), np.random.default_rng(0)
    assert CORRUPTIONS["strong noise"](grey, random).std() / 255 == pytest.approx(0.08, rel=0.03)
    assert CORRUPTIONS["very low light"](grey, random).mean() == pytest.approx(32, rel=0.01)
    edge = np.tile(np.repeat(np.uint8([0, 255]), 16)[:, None], (1, 32, 1, 3))
    slope = np.diff(CORRUPTIONS["strong blur"](edge, random)[0, 0, :, 0].astype(float))
    assert np.average((np.arange(31) - 15) ** 2, weights=slope) == pytest.approx(1, rel=0.1)


def test_the_figures_are_the_bundle_s_own_at_its_clean_thresholds(bundle, run_folder, data, tmp_path):
    (tmp_path / "static").mkdir()
    static = np.random.default_rng(0).integers(256, size=(40, 16, 16, 3), dtype=np.uint8)
    for number, pixels in enumerate(static):
        Image.fromarray(pixels).save(tmp_path / "static" / f"{number}.png")
    more = ["--foreign", tmp_path / "static", "--attack", run_folder, "--attacked-images", 40]
    text = succeeds(main, bundle, "--data", data / "test", *more, "--json", tmp_path / "out.json").stdout
    report = json.loads((tmp_path / "out.json").read_text())
    again = error_of(main, bundle, "--data", tmp_path / "nowhere", "--json", tmp_path / "out.json")
    assert "no file or folder" in again, "its own figures may be replaced"

    files, labels = zip(*labelled_files(data / "test"), strict=True)
    with Classifier(bundle) as ours, Classifier(bundle, whole=True) as whole:
        clean, plain = ours.classify(files), whole.classify(files)
        declined = (
            ~ours.classify(static).decided,
            whole.classify(static).confidence < report["softmax_threshold"],
        )
    rows, (foreign,) = report["corruptions"], report["foreign"].values()
    assert list(rows) == ["clean", *CORRUPTIONS] and all(name in text for name in rows)
    assert rows["clean"]["ours"]["wrong"] == pytest.approx(
        100 * (clean.decided & (clean.label != labels)).mean()
    )
    unsure = plain.confidence[plain.label == labels] < report["softmax_threshold"]
    assert 100 * unsure.mean() == pytest.approx(report["fnr"], abs=0.3)
    assert rows["very low light"]["max_softmax"]["accuracy"] < rows["clean"]["max_softmax"]["accuracy"]
    rates = [foreign[side]["no_decision"] for side in ("ours", "max_softmax")]
    assert rates == pytest.approx([100 * flags.mean() for flags in declined])

    zero, full = report["attacks"].values()
    assert zero["images"] == 40 and zero["fooled"] >= 95
    assert 0.7 < full["mean_l2"] / zero["mean_l2"] < 1.1
    assert full["outcome"]["ours"]["wrong"] > zero["outcome"]["ours"]["wrong"]


def test_examples_are_whole_pixels_at_the_stated_distance(compound_folder):
    from rac_benchmarks.stress.attack import adversarial_examples
    from rac_calibration.run import Run

    run = Run.load(compound_folder)
    scores = run.values(run.manifest.plan, run.images[:20])["logits"].numpy()
    right = scores.argmax(1) == run.labels[:20]
    originals = run.images[:20][right]
    (examples,) = adversarial_examples(run, originals, run.labels[:20][right]).values()
    assert examples.images.dtype == np.uint8 and (examples.targets == scores[right].argsort()[:, -2]).all()
    distances = np.linalg.norm((examples.images / 255 - originals / 255).reshape(len(originals), -1), axis=1)
    fooled = run.values(run.manifest.plan, examples.images)["logits"].argmax(1).numpy() == examples.targets
    assert examples.distortion == pytest.approx(distances[fooled].mean(), rel=1e-4)


def test_bad_input_gets_one_line(bundle, auto_folder, data, tmp_path):
    start = [bundle, "--data", data / "test", "--limit", 20]
    assert "a folder of images" in error_of(main, *start, "--foreign", tmp_path)
    assert "a folder of images" in error_of(main, *start, "--foreign", tmp_path / "nowhere")
    assert "not exported from" in error_of(main, *start, "--attack", auto_folder)
    assert "is a bundle, not a run" in error_of(main, *start, "--attack", bundle)
    (tmp_path / "broken.png").write_text("no image")
    Image.new("L", (9, 9)).save(tmp_path / "blank.png")
    result = invoke(main, *start, "--foreign", tmp_path)
    assert result.exit_code == 3 and result.stderr.count("broken.png") >= 1 and "foreign" in result.stdout
