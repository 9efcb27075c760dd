"""Opening an image as a viewer does: by its content, and whatever is wrong with its metadata."""

import os
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BufferedReader
from pathlib import Path

from PIL import ExifTags, Image, PngImagePlugin, UnidentifiedImageError

from rac_runtime.errors import RacError, UnreadableImage, require, summary

MAX_PIXELS = 256_000_000
MAX_METADATA_BYTES = 256 << 20
_SIGNATURE_BYTES = 12
_HEIF = re.compile(rb"....ftyp(hei|hev|m[is]f1)", re.DOTALL)
# Not TIFF, since a camera's raw files start as it does.
_PHOTO = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|BM....\0{4}|RIFF....WEBP|....ftypavif", re.DOTALL)
_TIFF = re.compile(rb"II[*+]\0|MM\0[*+]")
_SEPARATE_PLANES = 2
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# Editors write profiles and histories far over Pillow's megabyte, and it has no setting for a single file.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, MAX_METADATA_BYTES)
PngImagePlugin.MAX_TEXT_MEMORY = max(PngImagePlugin.MAX_TEXT_MEMORY, MAX_METADATA_BYTES)


@contextmanager
def opened(source: object) -> Iterator[Image.Image]:
    """A path or a PIL image, perhaps not decoded yet. Whatever fails in the block is put down to it."""
    if not isinstance(source, str | os.PathLike | Image.Image):
        raise RacError(f"an image must be a path, a PIL image or a uint8 array, not {type(source).__name__}")
    try:
        if isinstance(source, Image.Image):
            yield _checked(source)
        else:
            # Given a name, Pillow maps an uncompressed TIFF into memory, and scrambles a rotated one.
            with Path(source).open("rb") as file, _open(file) as image:
                yield _checked(image)
    except Exception as error:  # Pillow raises many kinds on damaged pixels
        raise UnreadableImage(f"cannot read image {source}: {summary(error)}") from error


def starts_as_a_photo(path: Path) -> bool:
    with suppress(OSError):
        if path.is_file():  # a pipe would never answer
            with path.open("rb") as file:
                return bool(_PHOTO.match(start := file.read(_SIGNATURE_BYTES)) or _HEIF.match(start))
    return False


def too_large(height: int, width: int) -> str:
    return f"{height}x{width} pixels are over the limit of {MAX_PIXELS // 10**6} megapixels"


def upright_turn(image: Image.Image) -> Image.Transpose | None:
    """What its EXIF tag asks for. `ImageOps.exif_transpose` writes all tags back, and fails on odd ones."""
    image.load()  # this turns a TIFF, and finds tags that follow a PNG's pixels
    with suppress(Exception):  # a viewer shows the pixels as they lie
        return _TURNS.get(image.getexif().get(ExifTags.Base.Orientation) or _overlooked_orientation(image))
    return None


def _overlooked_orientation(image: Image.Image) -> int:
    """Pillow reads no further than a file's first tag that points outside the EXIF block."""
    if not (image.format and (block := image.info.get("exif", b"").removeprefix(b"Exif\0\0"))):
        return 1
    order = "<" if block.startswith(b"II") else ">"
    (start,) = struct.unpack_from(f"{order}I", block, 4)
    (count,) = struct.unpack_from(f"{order}H", block, start)
    tags = struct.iter_unpack(f"{order}H6xH2x", block[start + 2 : start + 2 + 12 * count])
    return int(dict(tags).get(ExifTags.Base.Orientation, 1))


def _open(file: BufferedReader) -> Image.Image:
    start = file.peek(_SIGNATURE_BYTES)
    with suppress(UnidentifiedImageError):
        return Image.open(file)
    if _TIFF.match(start):
        raise ValueError(
            "this TIFF's layout is not supported, or its tags are damaged: "
            "save it as a PNG, or as a plain grey or RGB TIFF with 8 or 16 bits a sample"
        )
    if not _HEIF.match(start):
        raise ValueError("it is damaged, or in no format that Pillow reads")
    require("pillow_heif").register_heif_opener()
    return Image.open(file)


def _checked(image: Image.Image) -> Image.Image:
    if image.height * image.width > MAX_PIXELS:
        raise ValueError(too_large(image.height, image.width))
    if image.format == "TIFF" and _has_misread_planes(image):
        raise ValueError(
            "this TIFF's layout, uncompressed planes of other than plain 8-bit samples, is not supported: "
            "save it interleaved, or as a PNG"
        )
    return image


def _has_misread_planes(image: Image.Image) -> bool:
    """Pillow takes an uncompressed plane for plain samples of the image's mode, whatever the tags say."""
    tags, tag = getattr(image, "tag_v2", {}), ExifTags.Base
    if tags.get(tag.PlanarConfiguration) != _SEPARATE_PLANES or image.info.get("compression") != "raw":
        return False
    same_bits = image.mode == "1" or set(tags.get(tag.BitsPerSample, ())) == {8}
    return not (same_bits and tags.get(tag.PhotometricInterpretation) and tags.get(tag.FillOrder, 1) == 1)
