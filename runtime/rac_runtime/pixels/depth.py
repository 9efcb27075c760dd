"""Images of other depths than 8 bits. A 16-bit file does not say how many of its bits the sensor filled."""

import re

import numpy as np
from PIL import Image
from PIL.ExifTags import Base as Tag

DEPTHS = range(8, 17)
# So many unused bits leave 16 levels of 256, which is what 12-bit values give when read as 16-bit ones.
_DARK_BITS = 4
_SIGNED, _WHITE_IS_ZERO = 2, 0
_KEPT_LAYOUT = "_rac_layout"


def is_dark(peak: int, depth: int) -> bool:
    """Whether a file's brightest value suggests fewer bits. Pure black is right at any depth."""
    return 0 < peak < 1 << (depth - _DARK_BITS)


def grey_peak(image: Image.Image) -> int | None:
    """The brightest value of a grey image whose depth is open."""
    return int(np.asarray(image).max()) if _is_deep_grey(image) and _stated_depth(image) is None else None


def in_8_bits(image: Image.Image, depth: int, allow_dark: bool) -> Image.Image:
    """`depth` is for files that do not state theirs. Call it before the image is loaded."""
    tags, stated = getattr(image, "tag_v2", {}), _stated_depth(image)
    unbounded = image.mode == "F" or (image.mode == "I" and not _is_deep_grey(image))
    if unbounded or _SIGNED in tags.get(Tag.SampleFormat, ()):
        raise ValueError("signed and 32-bit pixels have no known range: save it with 8 or 16 unsigned bits")
    if not _is_deep_grey(image):
        if stated is None:
            _check_colours(image, depth, allow_dark)
        return _with_transparent_colour_scaled(image)
    values = np.asarray(image)
    if stated is None:
        _check_fit(int(values.max()), depth, allow_dark)
    levels = (values >> ((stated or depth) - 8)).astype(np.uint8)
    if tags.get(Tag.PhotometricInterpretation) == _WHITE_IS_ZERO:  # Pillow inverts only up to 8 bits
        levels = 255 - levels
    if (hidden := image.info.get("transparency")) is not None:
        levels = np.dstack([levels, np.uint8(255) * (values != hidden)])
    return Image.fromarray(levels)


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
    return 16 if image.format == "PPM" and layout else None  # Pillow scales a PGM's values up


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


def _check_fit(peak: int, depth: int, allow_dark: bool) -> None:
    if peak >> depth:
        raise ValueError(
            f"its values reach {peak}, and the model takes {depth}-bit ones: "
            "scale them, or train and calibrate with a larger --depth"
        )
    if is_dark(peak, depth) and not allow_dark:
        raise ValueError(
            f"its values reach only {peak}, and the model takes {depth}-bit ones: "
            "scale them, or train and calibrate with a smaller --depth or --allow-dark"
        )


def _check_colours(image: Image.Image, depth: int, allow_dark: bool) -> None:
    """Pillow keeps only the upper byte of 16-bit colours, which is too little of 10 or 12 bits."""
    dark = np.asarray(image.convert("RGB")).max() <= 256 >> _DARK_BITS
    if depth < 16 or (dark and not allow_dark):
        raise ValueError(
            "16-bit colours are read only at a depth of 16, and must fill more than 12 bits: scale them to 8"
        )
