import io
import os
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from PIL import ExifTags, Image, ImageOps

from rac_runtime import Preprocessing, RacError
from rac_runtime.errors import UnreadableImage
from rac_runtime.labelled import read_labelled
from rac_runtime.labelled.folders import image_files
from tests.image_files import png, pnm, tiff

PIXELS = Preprocessing(4, 6, (0.5,), (0.5,))
GREY = np.arange(0, 240, 10, dtype=np.uint8).reshape(4, 6)
DEEP = GREY.astype(np.uint16)
COLOURS = np.dstack([DEEP, DEEP // 2, DEEP // 3])


def read(content, **settings):
    return replace(PIXELS, **settings).prepare(Image.open(io.BytesIO(content)))


def saved(image, format, **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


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
    (tmp_path / name).write_bytes(png(DEEP * 257, 16) if name.endswith("png") else pnm(DEEP * 257, 65535))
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


@given(st.integers(0, 999), st.tuples(*[st.integers(0, 255)] * 3), st.sampled_from(["PNG", "TIFF", "WEBP"]))
def test_each_pixel_is_mixed_with_the_background_by_its_alpha(seed, background, format):
    rgba = np.random.default_rng(seed).integers(0, 256, (4, 6, 4), np.uint8)
    rgba[0, :, 3], rgba[1, :, 3] = 0, 255
    shown, alpha = (
        read(saved(Image.fromarray(rgba), format, lossless=True), background=background),
        rgba[..., 3:] / 255,
    )
    assert np.abs(shown - (alpha * rgba[..., :3] + (1 - alpha) * background)).max() <= 0.51


def palette_with_alpha(values):
    image = Image.fromarray(values).convert("P")
    return saved(image, "PNG", transparency=bytes(255 * (level != 85) for level in range(255)) + b"\x80")


@pytest.mark.parametrize(
    "cut_out",
    [
        lambda v: saved(Image.fromarray(np.dstack([v, np.uint8(255) * (v != 85)])), "PNG"),
        lambda v: saved(Image.fromarray(v).convert("P"), "GIF", transparency=85, optimize=False),
        palette_with_alpha,
        lambda v: png(v // 85, 2, tRNS=b"\0\1"),
        lambda v: png(v // 17, 4, tRNS=b"\0\5"),
        lambda v: png(v, 8, tRNS=b"\0\x55"),
        lambda v: png(v * np.uint16(257), 16, tRNS=b"\x55" * 2),
        lambda v: png(np.dstack([v] * 3), 8, tRNS=b"\0\x55" * 3),
        lambda v: png(np.dstack([v] * 3).astype(int) << 8, 16, tRNS=b"\x55\0" * 3),
    ],
    ids="grey-alpha gif palette grey-2 grey-4 grey-8 grey-16 rgb-8 rgb-16".split(),
)
def test_every_kind_of_transparency_shows_white_by_default(cut_out, recwarn):
    values = GREY // 85 * np.uint8(85)
    np.testing.assert_array_equal(read(cut_out(values)), np.dstack([np.where(values == 85, 255, values)] * 3))
    assert not recwarn


def test_hidden_colours_do_not_bleed_into_a_resized_cut_out():
    black, red = (Image.new("RGBA", (50, 40), hidden) for hidden in ((0, 0, 0, 0), (255, 0, 0, 0)))
    for image in (black, red):
        image.paste((90, 90, 90, 255), (11, 7, 33, 29))
    np.testing.assert_array_equal(PIXELS.prepare(black), PIXELS.prepare(red))


@pytest.mark.parametrize("depth", [None, 10, 16])
@pytest.mark.parametrize(
    "content",
    [tiff(DEEP << 4, 12), pnm(DEEP << 4, 4095), pnm(DEEP << 2, 1023)],
    ids=["tif", "pgm-12", "pgm-10"],
)
def test_a_file_that_states_its_depth_is_read_at_that(content, depth):
    np.testing.assert_array_equal(read(content, depth=depth)[..., 0], GREY)


@pytest.mark.parametrize("bits", [8, 16])
def test_a_tiff_whose_zero_is_white_is_shown_so(bits):
    content = tiff((255 - DEEP) << (bits - 8), bits, white_is_zero=True)
    np.testing.assert_array_equal(read(content)[..., 0], GREY)


@given(st.integers(8, 16), st.integers(8, 16), st.sampled_from([png, tiff, lambda v, _: pnm(v, 65535)]))
def test_sensor_values_are_read_at_the_model_s_depth_or_refused_if_they_do_not_fit(bits, depth, write):
    content = write(DEEP << (bits - 8), 16)
    if depth - 4 < bits <= depth:
        np.testing.assert_array_equal(read(content, depth=depth)[..., 0], GREY >> (depth - bits))
    else:
        with pytest.raises(UnreadableImage, match=f"{230 << (bits - 8)}, and the model takes {depth}-bit"):
            read(content, depth=depth)


def test_a_dark_16_bit_file_is_read_only_where_that_is_allowed_or_it_is_black():
    with pytest.raises(UnreadableImage, match="--allow-dark"):
        read(png(DEEP << 4, 16))
    np.testing.assert_array_equal(read(png(DEEP << 4, 16), allow_dark=True)[..., 0], GREY >> 4)
    assert not read(png(0 * DEEP, 16)).any()


@pytest.mark.parametrize("write", [lambda values: png(values, 16), lambda values: pnm(values, 65535)])
def test_16_bit_colours_are_read_only_at_full_depth(write):
    np.testing.assert_array_equal(read(write(COLOURS * 257)), COLOURS)
    for values, depth in ((COLOURS, None), (COLOURS * 0 + 4095, None), (COLOURS << 4, 12)):
        with pytest.raises(UnreadableImage, match="16-bit colour"):
            read(write(values), depth=depth)


@pytest.mark.parametrize(
    "content",
    [tiff(DEEP, 8, signed=True), tiff(DEEP, 16, signed=True), saved(Image.new("F", (6, 4)), "TIFF")],
    ids=["int8", "int16", "float"],
)
def test_pixels_with_no_known_range_are_refused(content):
    with pytest.raises(UnreadableImage, match="no known range"):
        read(content)


@pytest.mark.parametrize(
    ("bits", "planar", "deflate"), [(8, True, False), (16, True, True), (16, False, False)]
)
def test_colour_tiffs_are_read_in_planes_or_interleaved(bits, planar, deflate):
    content = tiff(COLOURS << (bits - 8), bits, planar=planar, deflate=deflate)
    np.testing.assert_array_equal(read(content), COLOURS)


@pytest.mark.parametrize(
    "content",
    [
        tiff(COLOURS * 257, 16, planar=True),
        tiff(DEEP >> 4, 4, planar=True),
        tiff(DEEP, 8, planar=True, white_is_zero=True),
        tiff(DEEP << 2, 10),
        tiff(DEEP << 6, 14),
        tiff(np.dstack([DEEP, DEEP]) * 257, 16),
    ],
    ids="planar-16 planar-4 planar-negative packed-10 packed-14 grey-alpha-16".split(),
)
def test_a_tiff_layout_that_pillow_cannot_read_is_refused_as_such(tmp_path, content):
    (tmp_path / "a.tif").write_bytes(content)
    with pytest.raises(UnreadableImage, match=r"TIFF's layout.* is not supported.*: save it"):
        PIXELS.prepare(tmp_path / "a.tif")


def test_a_pil_image_that_was_refused_is_refused_again():
    image = Image.open(io.BytesIO(png(COLOURS << 4, 16)))
    for _ in range(2):
        with pytest.raises(UnreadableImage, match="16-bit colour"):
            PIXELS.prepare(image)


@pytest.mark.parametrize(
    ("content", "depth"),
    [(pnm(DEEP << 2, 1023), 10), (png(COLOURS << 8, 16, tRNS=struct.pack(">3H", *COLOURS[1, 0] << 8)), 16)],
    ids=["stated-range", "transparent-colour"],
)
def test_a_pil_image_gives_the_same_pixels_again(content, depth):
    image = Image.open(io.BytesIO(content))
    for _ in range(2):
        np.testing.assert_array_equal(replace(PIXELS, depth=depth).prepare(image), read(content, depth=depth))


@pytest.mark.parametrize(("side", "stuck"), [(28, 1), (28, 7), (300, 90)])
def test_stuck_pixels_are_clipped_and_do_not_hide_the_depth(side, stuck):
    draws = np.random.default_rng(0)
    grey = draws.integers(0, 256, (side, side), np.uint16)
    values, places = grey << 4, draws.choice(grey.size, stuck)
    values.flat[places], grey.flat[places] = 65535, 255
    np.testing.assert_array_equal(read(png(values, 16), height=side, width=side, depth=12)[..., 0], grey)
    for content in (png(values, 16), png(np.dstack([values] * 3), 16)):
        for depth in (None, 16):
            with pytest.raises(UnreadableImage, match="--depth"):
                read(content, depth=depth)


def test_a_small_highlight_is_not_taken_for_stuck_pixels():
    night = np.full((300, 300), 512, np.uint16)
    night[5:8, 5:8] = 60000
    np.testing.assert_array_equal(read(png(night, 16), height=300, width=300)[..., 0], night >> 8)
    with pytest.raises(UnreadableImage, match="reach 60000"):
        read(png(night, 16), depth=12)


def test_a_lone_dot_or_a_hidden_value_does_not_pass_for_the_full_range():
    dot = np.pad([[4095]], 20)
    for content in (png(dot, 16), png(np.where(DEEP, DEEP << 4, 65535), 16, tRNS=b"\xff\xff")):
        with pytest.raises(UnreadableImage, match="reach only"):
            read(content)


@pytest.mark.parametrize("depth", [None, 10, 16])
@pytest.mark.parametrize("bits", [8, 10, 12, 14])
def test_a_tiff_s_largest_sample_value_states_its_depth(bits, depth):
    most = (1 << bits) - 1
    np.testing.assert_array_equal(read(tiff(DEEP << (bits - 8), 16, most=most), depth=depth)[..., 0], GREY)
    with pytest.raises(UnreadableImage, match=f"only at a depth of 16, not {bits}"):
        read(tiff(COLOURS << (bits - 8), 16, most=most), depth=depth, allow_dark=True)


@pytest.mark.parametrize("most", [230 << 4, 65535, 255], ids=["brightest", "default", "exceeded"])
def test_any_other_largest_sample_value_states_nothing(most):
    np.testing.assert_array_equal(read(tiff(DEEP << 4, 16, most=most), depth=12)[..., 0], GREY)


@pytest.mark.parametrize("values", [DEEP, COLOURS], ids=["grey", "colour"])
def test_with_no_depth_on_record_values_that_fit_14_bits_are_refused(values):
    with pytest.raises(UnreadableImage, match=r"scale them to 8.*--depth"):
        read(png(values << 6, 16))
    for said in ({"depth": 16}, {"allow_dark": True}):
        assert (read(png(values << 6, 16), **said) == np.atleast_3d(values >> 2)).all()
    assert (read(png(values << 7, 16)) == np.atleast_3d(values >> 1)).all()


def test_a_black_16_bit_logo_is_read_by_its_alpha():
    logo = np.dstack([0 * COLOURS, (255 - DEEP) * 257])
    np.testing.assert_array_equal(read(png(logo, 16)), np.dstack([GREY] * 3))
    for colours, alpha in ((COLOURS, 0 * DEEP + 65535), (COLOURS << 4, logo[..., 3]), (COLOURS, DEEP << 4)):
        with pytest.raises(UnreadableImage, match="16-bit colour"):
            read(png(np.dstack([colours, alpha]), 16))


def test_an_ill_typed_largest_sample_value_does_not_matter():
    content = tiff(DEEP << 8, 16, most=ord("?")).replace(
        struct.pack("<HH", 281, 3), struct.pack("<HH", 281, 2)
    )
    np.testing.assert_array_equal(read(content)[..., 0], GREY)


@pytest.mark.parametrize("depth", [None, 10])
def test_a_dim_grey_heic_is_read_at_the_depth_that_it_states(tmp_path, depth):
    values = np.full((64, 64), 40 << 8, np.uint16)
    pytest.importorskip("pillow_heif").from_bytes("I;16", (64, 64), values.tobytes()).save(
        tmp_path / "a.heic", quality=-1
    )
    assert (replace(PIXELS, depth=depth).prepare(tmp_path / "a.heic") == 40).all()


@pytest.mark.parametrize("format", ["PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_each_format_is_turned_once(tmp_path, format, orientation):
    lying = [
        GREY,
        GREY[:, ::-1],
        GREY[::-1, ::-1],
        GREY[::-1],
        GREY.T,
        GREY.T[::-1],
        GREY.T[::-1, ::-1],
        GREY.T[:, ::-1],
    ]
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    content = saved(Image.fromarray(lying[orientation - 1].copy()), format, exif=exif, lossless=True)
    image = Image.open(io.BytesIO(content))
    (tmp_path / "photo").write_bytes(content)
    for source in (tmp_path / "photo", image, image):
        np.testing.assert_array_equal(PIXELS.prepare(source)[..., 0], GREY)


@pytest.mark.filterwarnings("ignore::UserWarning")
@given(
    st.sampled_from("<>"),
    st.sampled_from([256, 271, 282, 296, 306, 34665, 34853]),
    st.integers(0, 18),
    st.sampled_from([0, 1, 2, 9, 2**31]),
    st.sampled_from([0, 8, 38, 44, 60_000, 2**32 - 1]),
    st.sampled_from(["JPEG", "PNG"]),
)
def test_a_photo_is_upright_whatever_another_tag_holds(order, tag, kind, count, value, format):
    tags = {
        274: struct.pack(f"{order}HHIH2x", 274, 3, 1, 6),
        tag: struct.pack(f"{order}HHII", tag, kind, count, value),
    }
    start = b"Exif\0\0" + (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HIH", 42, 8, 2)
    exif = start + b"".join(map(tags.get, sorted(tags))) + struct.pack(f"{order}Iii", 0, -1, 0)
    content = saved(Image.fromarray(np.rot90(GREY)), format, exif=exif, quality=100)
    assert np.abs(read(content)[..., 0].astype(int) - GREY).max() <= 2


@pytest.mark.parametrize(
    "chunk",
    [
        {"eXIf": b"no tags at all"},
        {"iCCP": b"printer\0\0" + zlib.compress(bytes(3 << 20))},
        {"zTXt": b"history\0\0" + zlib.compress(bytes(3 << 20))},
    ],
    ids=lambda chunk: next(iter(chunk)),
)
def test_broken_or_large_metadata_does_not_matter(chunk):
    np.testing.assert_array_equal(read(png(GREY, 8, **chunk))[..., 0], GREY)


def test_photos_are_found_and_read_by_their_content(tmp_path):
    photos = {
        "a": "JPEG",
        "b.jpg_large": "WEBP",
        "c.jpg": "PNG",
        "d.heic": "JPEG",
        "e.1": "BMP",
        "f.x": "GIF",
    }
    for name, format in (photos | {"raw.nef": "TIFF"}).items():
        Image.new("L", (6, 4), 128).save(tmp_path / name, format)
    (tmp_path / "notes.txt").write_text("BMW, front view")
    (tmp_path / "gone").symlink_to("nowhere")
    os.mkfifo(tmp_path / "pipe")
    found = {path.name: PIXELS.prepare(path).mean() for path in image_files(tmp_path)}
    assert found == dict.fromkeys(photos, 128)


def test_a_heic_photo_named_jpg_is_read_by_a_new_process(tmp_path):
    pytest.importorskip("pillow_heif").from_pillow(Image.new("RGB", (64, 48))).save(tmp_path / "a.jpg")
    program = "import sys; from rac_runtime.pixels.images import decode; print(decode(sys.argv[1]).size)"
    assert subprocess.check_output([sys.executable, "-c", program, tmp_path / "a.jpg"]) == b"(64, 48)\n"


@given(st.floats(0.3, 0.99), st.booleans())
def test_a_photo_of_the_model_s_size_is_cropped_like_any_other(crop, squash):
    pixels = Preprocessing(32, 32, (0.5,), (0.5,), crop, squash=squash)
    small, large = (Image.linear_gradient("L").resize((side, side)).convert("RGB") for side in (32, 34))
    assert np.abs(pixels.prepare(small).astype(int) - pixels.prepare(large)).max() <= 2
    np.testing.assert_array_equal(pixels.prepare(np.asarray(small), False), pixels.prepare(small))
    np.testing.assert_array_equal(pixels.prepare(np.asarray(small), True), small)
    with pytest.raises(RacError, match="prepared=True"):
        pixels.prepare(pixels.prepare(large))


def test_an_npz_file_says_whether_its_images_are_prepared(tmp_path):
    def first(**said):
        np.savez(tmp_path / "a.npz", images=[GREY, GREY], labels=[0, 1], **said)
        return pixels.prepare(read_labelled(tmp_path / "a.npz", ["train"]).images[0])

    pixels = replace(PIXELS, crop=0.5)
    np.testing.assert_array_equal(first(prepared=True)[..., 0], GREY)
    np.testing.assert_array_equal(first(prepared=False), pixels.prepare(Image.fromarray(GREY)))
    assert type(first(prepared=True)) is np.ndarray
    with pytest.raises(RacError, match="savez"):
        first()
    with pytest.raises(RacError, match="single True or False"):
        first(prepared="no")


@pytest.mark.parametrize(
    "setting",
    [{"background": (0.5, 0.5, 0.5)}, {"background": (0, 0, 256)}, {"background": "red"}, {"depth": 4095}],
)
def test_impossible_settings_are_refused(setting):
    with pytest.raises(RacError, match=next(iter(setting))):
        Preprocessing(4, 4, (0.5,), (0.5,), **setting)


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
