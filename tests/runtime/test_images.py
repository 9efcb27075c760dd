import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageOps

from rac_runtime import Preprocessing, RacError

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


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("name", ["IMG_1.JPG", "写真.heic"])
def test_a_large_phone_photo_gives_the_pixels_of_its_upright_array(tmp_path, name, orientation):
    if name.endswith("heic"):
        pytest.importorskip("pillow_heif").register_heif_opener()
    smooth = Image.fromarray(np.random.default_rng(0).integers(0, 256, (3, 4, 3), np.uint8)).resize(
        (320, 240)
    )
    smooth.getexif()[ExifTags.Base.Orientation] = orientation
    smooth.save(tmp_path / name, quality=98, exif=smooth.getexif().tobytes())
    pixels = Preprocessing(16, 16, (0.5,), (0.5,), 0.875, "bicubic")
    upright = pixels.prepare(np.asarray(ImageOps.exif_transpose(smooth)))
    assert np.abs(pixels.prepare(tmp_path / name).astype(int) - upright).mean() < 2


def test_a_transparent_palette_gives_its_colours_with_no_warning(tmp_path, recwarn):
    Image.fromarray(np.dstack([GREY] * 3 + [255 - GREY])).quantize(64).save(tmp_path / "icon.png")
    assert np.abs(PIXELS.prepare(tmp_path / "icon.png")[..., 0].astype(int) - GREY).max() < 16
    assert not recwarn


def test_squashing_keeps_the_sides_that_cropping_cuts():
    photo = np.zeros((10, 40, 3), np.uint8)
    photo[:, :10] = 255
    cropped, squashed = (Preprocessing(4, 4, (0.5,), (0.5,), squash=s).prepare(photo) for s in (False, True))
    assert (cropped.max(), squashed[0, 0, 0] > 200, squashed[0, 3, 0]) == (0, True, 0)


@pytest.mark.parametrize("size", [(4, 6), (40, 31)])
def test_views_of_bgr_and_strided_frames_give_the_pixels_of_a_plain_copy(size):
    frame = np.random.default_rng(0).integers(0, 256, (2 * size[0], size[1], 4), np.uint8)
    view = frame[::2, :, 2::-1]
    np.testing.assert_array_equal(PIXELS.prepare(view), PIXELS.prepare(view.copy()))


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (np.zeros((4, 6, 3), np.float32), "must be uint8"),
        (np.zeros((3, 4, 6), np.uint8), "height, width, 3"),
        (np.broadcast_to(np.uint8(0), (20_000, 20_000, 3)), "limit of 256 megapixels"),
    ],
)
def test_arrays_that_could_be_misread_are_refused(array, cause):
    with pytest.raises(RacError, match=cause):
        PIXELS.prepare(array)
