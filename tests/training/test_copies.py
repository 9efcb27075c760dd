import io

import numpy as np
from PIL import Image

from rac_runtime import Preprocessing
from rac_runtime.folders import class_names, labelled_files
from rac_training.copies import Likeness
from rac_training.datasets import LabelledImages
from rac_training.stored_images import StoredImages

PIXELS = Preprocessing(28, 28, (0.5,), (0.5,))


def copies(samples, originals, folder):
    new, old = (
        Likeness(StoredImages.decode(LabelledImages(s, PIXELS, 10), folder / name, name))
        for name, s in (("new", samples), ("old", originals))
    )
    return int(new.copies_of(old, labelled=True).sum())


def resaved(path):
    stream = io.BytesIO()
    Image.open(path).resize((112, 112), Image.Resampling.LANCZOS).save(stream, "JPEG", quality=80)
    return Image.open(stream)


def test_enlarged_and_recompressed_copies_are_found_and_other_images_are_not(data, tmp_path):
    training, fresh = (labelled_files(data / split, class_names(data / split)) for split in ("train", "test"))
    leaked = [(resaved(path), label) for path, label in training[::15]]
    assert 95 <= copies(fresh + leaked, training, tmp_path) <= 103


def test_a_fixed_camera_s_nearly_identical_frames_are_no_copies(tmp_path):
    random = np.random.default_rng(0)
    scene = random.integers(20, 230, (28, 28, 3))
    frames = [((scene + random.integers(-1, 2, scene.shape)).astype(np.uint8), 0) for _ in range(300)]
    assert copies(frames[195:], frames[:200], tmp_path) == 5
