import io

import numpy as np
import pytest
from PIL import Image

from rac_runtime import Preprocessing
from rac_training.data.copies import Likeness
from rac_training.data.datasets import Labelled
from rac_training.data.stored_images import StoredImages
from tests.support import labelled_files

PIXELS = Preprocessing(28, 28, (0.5,), (0.5,))


def found(samples, originals, folder):
    new, old = (
        Likeness.of(StoredImages.decode(Labelled(s, "0123456789"), PIXELS, folder / name))
        for name, s in (("new", samples), ("old", originals))
    )
    return [int(flags.sum()) for flags in new.copies_and_repeats(old)]


def noisy(scene, count, label, seed):
    random = np.random.default_rng(seed)
    return [((scene + random.integers(-1, 2, scene.shape)).astype(np.uint8), label) for _ in range(count)]


def resaved(path, quality=80):
    stream = io.BytesIO()
    Image.open(path).resize((112, 112), Image.Resampling.LANCZOS).save(stream, "JPEG", quality=quality)
    return Image.open(stream)


def test_enlarged_and_recompressed_copies_are_found_and_other_images_are_not(data, tmp_path):
    training, fresh = (labelled_files(data / split) for split in ("train", "test"))
    leaked = [(resaved(path), label) for path, label in training[::15]]
    copies, repeats = found(fresh + leaked, training, tmp_path)
    assert 90 <= copies <= 103
    assert repeats <= 2


def test_mirrored_copies_are_found(data, tmp_path):
    training = labelled_files(data / "train")
    mirrored = [
        (resaved(path).transpose(Image.Transpose.FLIP_LEFT_RIGHT), label) for path, label in training[::15]
    ]
    assert found(mirrored, training, tmp_path)[0] >= 90


def test_a_fixed_camera_s_empty_scene_is_no_copy_but_a_burst_of_a_new_scene_repeats(tmp_path):
    empty, new, *busy = np.random.default_rng(0).integers(20, 230, (202, 28, 28, 3))
    training = noisy(empty, 100, 0, seed=1) + [(scene.astype(np.uint8), 1) for scene in busy]
    frames = training[:5] + noisy(empty, 100, 0, seed=2) + noisy(new, 30, 1, seed=3)
    assert found(frames, training, tmp_path) == [5, 29]


@pytest.mark.parametrize("again", [Image.open, lambda path: resaved(path, quality=90)])
def test_copies_are_found_where_the_training_images_are_there_many_times(data, tmp_path, again):
    once = labelled_files(data / "train")[::5]
    training = once + 12 * [(again(path), label) for path, label in once]
    copies, _ = found([(resaved(path), label) for path, label in once[::3]], training, tmp_path)
    assert copies >= 90


def test_repeats_are_found_with_no_training_images(data):
    fresh = labelled_files(data / "test")
    again = [(resaved(path, quality), label) for path, label in fresh[::25] for quality in (60, 80, 80, 95)]
    images, labels = zip(*fresh, *again, strict=True)
    repeats = Likeness.of_pixels(np.stack(list(map(PIXELS.prepare, images))), np.array(labels)).repeats()
    assert repeats[:1000].sum() <= 2 and repeats[1000:].sum() >= 155


def test_a_digest_follows_the_chosen_images_pixels_labels_and_order(tmp_path):
    def stored(name, samples):
        return StoredImages.decode(Labelled(samples, "01"), PIXELS, tmp_path / name)

    samples = noisy(np.full((28, 28, 3), 99), 40, 0, seed=0)
    images, relabelled = stored("first", samples), stored("second", [(x, 1) for x, _ in samples])
    assert images.digest() == stored("again", samples).digest()
    others = relabelled, images[1:], images[:39], images[[1, 0, *range(2, 40)]], stored("none", [])
    assert len({each.digest() for each in (images, *others)}) == 6
    chosen = images[[35, 2]]
    assert (chosen.hashes == Likeness.of_pixels(chosen.pixels().numpy(), chosen.labels.numpy()).hashes).all()
