import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image

from rac_runtime import Preprocessing, RacError
from rac_runtime.folders import class_names, labelled_files

PIXELS = Preprocessing(4, 6, (0.5,), (0.5,))
GREY = np.arange(0, 240, 10, dtype=np.uint8).reshape(4, 6)


@pytest.mark.parametrize("mode", ["L", "LA", "P", "RGB", "RGBA", "CMYK", "I;16"])
def test_every_colour_mode_gives_the_same_pixels(tmp_path, mode):
    image = (
        Image.fromarray(GREY.astype(np.uint16) * 257)
        if mode == "I;16"
        else Image.fromarray(GREY).convert(mode)
    )
    image.save(tmp_path / "фото.TIFF")
    np.testing.assert_array_equal(PIXELS.prepare(tmp_path / "фото.TIFF"), np.dstack([GREY] * 3))


@pytest.mark.parametrize("name", ["deep.png", "deep.pgm"])
def test_sixteen_bit_files_keep_their_range(tmp_path, name):
    Image.fromarray(GREY.astype(np.uint16) * 257).save(tmp_path / name)
    np.testing.assert_array_equal(PIXELS.prepare(tmp_path / name)[..., 0], GREY)


def test_a_rotated_photo_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(GREY)).save(tmp_path / "photo.png", exif=exif)
    np.testing.assert_array_equal(PIXELS.prepare(tmp_path / "photo.png")[..., 0], GREY)


@pytest.mark.parametrize(("crop", "edge"), [(1.0, 0), (0.5, 200)])
def test_the_centre_is_kept(crop, edge):
    photo = np.full((80, 240, 3), 99, np.uint8)
    photo[:, 70:170], photo[:, 40:70], photo[:, 170:200] = 0, 0, 0
    photo[15:65, 95:145] = 200
    prepared = Preprocessing(20, 20, (0.5,), (0.5,), crop).prepare(photo)
    assert (prepared[10, 10, 0], prepared[0, 0, 0], prepared[10, -1, 0]) == (200, edge, edge)


@given(st.integers(1, 300), st.integers(1, 300), st.floats(0.05, 1))
def test_any_size_is_brought_to_the_model_s(height, width, crop):
    prepared = Preprocessing(7, 5, (0.5,), (0.5,), crop).prepare(np.full((height, width, 3), 77, np.uint8))
    np.testing.assert_array_equal(prepared, np.full((7, 5, 3), 77))


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def test_folders_as_people_keep_them(tmp_path):
    strays = ["Cat/._a.jpg", "Cat/Thumbs.db", ".ipynb_checkpoints/x.png", "__MACOSX/x.png", "notes.txt"]
    touch(tmp_path, "Cat/a.JPG", "cafe\u0301/2024/b.png", *strays)
    (tmp_path / "Cat" / "loop").symlink_to(tmp_path / "Cat")
    found = labelled_files(tmp_path, ["dog", "caf\u00e9", "cat"])
    assert [(path.name, label) for path, label in found] == [("a.JPG", 2), ("b.png", 1)]


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["a.png"], "no class folders"),
        (["cat/a.txt"], "no images"),
        (["bird/a.png"], "bird names none of the model's classes"),
        (["train/cat/a.png", "Test/cat/a.png"], "holds splits, not classes"),
    ],
)
def test_folders_that_cannot_be_labelled_are_refused(tmp_path, names, cause):
    touch(tmp_path, *names)
    with pytest.raises(RacError, match=cause):
        labelled_files(tmp_path, ["cat", "dog"])


def test_classes_sort_as_in_torchvision(tmp_path):
    touch(tmp_path, "b/x", "10/x", "9/x", "C/x", "train/x")
    assert class_names(tmp_path) == ["10", "9", "C", "b", "train"]
