"""Images of other depths than 8 bits. A 16-bit file does not say how many of its bits the sensor filled."""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from PIL.ExifTags import Base as Tag

DEPTHS = range(8, 17)
# So many unused bits leave 16 levels of 256, which is what 12-bit values give when read as 16-bit ones.
_DARK_BITS = 4
# No usual sensor depth but 16 reaches this.
_FULL_RANGE = 1 << 14
# Not 65,535: that is the tag's default, which writers give whatever the sensor filled.
_DEPTH_BY_MAX_SAMPLE = {(1 << bits) - 1: bits for bits in DEPTHS[:-1]}
_SIGNED, _WHITE_IS_ZERO = 2, 0
_KEPT_LAYOUT = "_rac_layout"


def is_dark(peak: int, depth: int) -> bool:
    """Whether a file's peak suggests fewer bits. Pure black is right at any depth."""
    return 0 < peak < 1 << (depth - _DARK_BITS)


def telling_peak(image: Image.Image) -> int:
    """The peak of an image whose depth is open, or 0 where it says nothing of the depth to read files at."""
    if _stated_depth(image) is not None or _has_no_known_range(image):
        return 0
    peak = _peak(image)
    if _tagged_depth(image, peak):
        return 0
    return peak if _is_deep_grey(image) or peak >= _FULL_RANGE else 0  # colours are read at no other depth


def in_8_bits(image: Image.Image, depth: int | None, allow_dark: bool) -> Image.Image:
    """`depth` is for files that do not state theirs. Call it before the image is loaded."""
    tags, stated = getattr(image, "tag_v2", {}), _stated_depth(image)
    if _has_no_known_range(image):
        raise ValueError("signed and 32-bit pixels have no known range: save it with 8 or 16 unsigned bits")
    if not _is_deep_grey(image):
        if stated is None:
            _check_colours(image, depth, allow_dark)
        return _with_transparent_colour_scaled(image)
    values, bits = np.asarray(image), stated or _grey_depth(image, depth, allow_dark)
    levels = np.minimum(values >> (bits - 8), 255).astype(np.uint8)
    if tags.get(Tag.PhotometricInterpretation) == _WHITE_IS_ZERO:  # Pillow inverts only up to 8 bits
        levels = 255 - levels
    if (hidden := image.info.get("transparency")) is not None:
        levels = np.dstack([levels, np.uint8(255) * (values != hidden)])
    return Image.fromarray(levels)


def _has_no_known_range(image: Image.Image) -> bool:
    unbounded = image.mode == "F" or (image.mode == "I" and not _is_deep_grey(image))
    return unbounded or _SIGNED in getattr(image, "tag_v2", {}).get(Tag.SampleFormat, ())


def _is_deep_grey(image: Image.Image) -> bool:
    return image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM"))


def _stated_depth(image: Image.Image) -> int | None:
    """Of the values that Pillow gives, or None where the file only says that it has room for 16 bits."""
    if image.format == "TIFF":
        bits = max(getattr(image, "tag_v2", {}).get(Tag.BitsPerSample, (1,)))
        return None if bits == 16 else max(8, int(bits))
    if re.search(r";16[BLN]|', 65535\)", layout := _layout(image)):
        return None
    if not _is_deep_grey(image):
        return 8
    scaled_by_decoder = image.format == "HEIF" or (image.format == "PPM" and layout)
    return 16 if scaled_by_decoder else None


def _layout(image: Image.Image) -> str:
    """Only the decoder's arguments tell a PNG's bits or a PGM's largest value, and loading drops them."""
    if tiles := getattr(image, "tile", None):
        setattr(image, _KEPT_LAYOUT, str(tiles[0][3]))  # not in `info`, which edited copies inherit
    return getattr(image, _KEPT_LAYOUT, "")


def _with_transparent_colour_scaled(image: Image.Image) -> Image.Image:
    """Pillow brings a PNG's pixels to 8 bits, but not the colour that stands for a hidden one."""
    if image.format == "PNG" and (hidden := image.info.get("transparency")):
        if (layout := _layout(image)) == "RGB;16B":
            image = image.copy()
            image.info["transparency"] = tuple(level >> 8 for level in hidden)
        elif most := {"L;2": 3, "L;4": 15}.get(layout):
            image = image.copy()
            image.info["transparency"] = (hidden & most) * 255 // most
    return image


def _peak(image: Image.Image) -> int:
    """The brightest value of a 16-bit image, stuck pixels aside."""
    if _is_deep_grey(image):
        values, hidden = np.asarray(image), image.info.get("transparency")
        return _unstuck_max(values if hidden is None else values * (values != hidden))
    upper_byte = _unstuck_max(np.maximum.reduce([np.asarray(band) for band in image.convert("RGB").split()]))
    # Pillow drops the lower byte, so black may hide 8-bit values. It rounds a PPM's 4,095 up to 16.
    return max(255, (upper_byte << 8) - 1)


def _unstuck_max(values: NDArray[Any]) -> int:
    """Stuck pixels are few and scattered: a highlight of 3x3 pixels counts, however large the image."""
    # One in a thousand, or in a small image up to 8 and one in a hundred.
    few = max(values.size // 1000, min(8, values.size // 100))
    widespread = np.partition(values, -1 - few, axis=None)[-1 - few]
    patches = values
    for _ in range(2):
        patches = np.minimum(np.minimum(patches[:-2], patches[1:-1]), patches[2:]).T
    return int(patches.max(initial=widespread))


def _tagged_depth(image: Image.Image, peak: int) -> int | None:
    """From a TIFF's MaxSampleValue, unless that is just its brightest value or the values are over it."""
    limits = getattr(image, "tag_v2", {}).get(Tag.MaxSampleValue, ())
    return next(
        (bits for most, bits in _DEPTH_BY_MAX_SAMPLE.items() if most in limits and peak <= most), None
    )


def _grey_depth(image: Image.Image, depth: int | None, allow_dark: bool) -> int:
    peak, bits = _peak(image), depth or 16
    if tagged := _tagged_depth(image, peak):
        return tagged
    if peak >> bits:
        raise ValueError(
            f"its values reach {peak}, and the model takes {bits}-bit ones: "
            "scale them, or train and calibrate with a larger --depth"
        )
    if allow_dark:
        return bits
    peak = peak or int(np.asarray(image).max())  # a few dots on black are all there is to go by
    if depth is None and 0 < peak < _FULL_RANGE:
        raise ValueError(
            f"its values reach only {peak}, so they may have fewer than 16 bits, and the model has no depth "
            "on record: scale them to 8 bits, or calibrate with their --depth (or --allow-dark if it is dark)"
        )
    if is_dark(peak, bits):
        raise ValueError(
            f"its values reach only {peak}, and the model takes {bits}-bit ones: "
            "scale them, or train and calibrate with a smaller --depth or --allow-dark"
        )
    return bits


def _check_colours(image: Image.Image, depth: int | None, allow_dark: bool) -> None:
    """Pillow keeps only the upper byte of 16-bit colours, which is too little of 10 to 14 bits."""
    if _is_black_cut_out(image):
        return
    peak = _peak(image)
    if (bits := _tagged_depth(image, peak) or depth or 16) < 16:
        raise ValueError(f"16-bit colours are read only at a depth of 16, not {bits}: scale them to 8 bits")
    if not allow_dark and (is_dark(peak, 16) if depth else peak < _FULL_RANGE):
        raise ValueError(
            f"its 16-bit colours fill only {peak.bit_length()} bits: scale them to 8, "
            "or calibrate with --depth 16 --allow-dark if it is dark"
        )


def _is_black_cut_out(image: Image.Image) -> bool:
    """Its picture is all in its alpha. An even alpha proves nothing: converters add one to any values."""
    if image.mode != "RGBA":
        return False
    alpha = np.asarray(image.getchannel("A"))
    return bool(alpha.min() < alpha.max() >= _FULL_RANGE >> 8) and image.convert("RGB").getbbox() is None
