"""Images and labels in an .npz file, under the keys that Keras, MedMNIST and `np.savez` give them."""

import math
import zipfile
import zlib
from collections.abc import Callable, Collection, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rac_runtime.errors import RacError, summary
from rac_runtime.labelled.folders import as_text
from rac_runtime.labelled.sets import LABEL_WORDS, SPLIT_NAMES, LabelledSet, Split, Splits, words
from rac_runtime.pixels.images import check_pixels, marked

MAX_BYTES = 16 << 30
_IMAGE_WORDS = {"x", "image", "images", "img", "imgs", "data"}
_NAME_KEYS = ("classes", "class_names", "label_names")
_DAMAGE = (zipfile.BadZipFile, zlib.error, ValueError, EOFError, MemoryError)


def splits(path: Path) -> Splits:
    try:
        with zipfile.ZipFile(path) as archive:
            sizes = {entry.filename.removesuffix(".npy"): entry.file_size for entry in archive.infolist()}
    except zipfile.BadZipFile as error:
        raise RacError(f"{path} is not an .npz file: {error}") from error
    if sum(sizes.values()) > MAX_BYTES:
        raise RacError(f"{path} unpacks to over {MAX_BYTES >> 30} GB: give its images as files")
    keys: dict[Split | None, list[str]] = {}
    for key in sizes:
        keys.setdefault(next((SPLIT_NAMES[w] for w in words(key) if w in SPLIT_NAMES), None), []).append(key)
    names = next((key for key in _NAME_KEYS if key in sizes), None)
    found: dict[Split | None, Callable[[], LabelledSet]] = {}
    for split, own in keys.items():
        images, labels = _keys_of(own, _IMAGE_WORDS, "arr_0"), _keys_of(own, LABEL_WORDS, "arr_1")
        labels = [key for key in labels if key != names] or labels
        if len(images) == len(labels) == 1:
            found[split] = partial(_read, path, images[0], labels[0], None if names in labels else names)
    if None in found and len(found) > 1:
        found = {"train": found.pop(None), **found}
    if not found:
        raise RacError(f'{path} needs the arrays "images" and "labels", and has {", ".join(sizes) or "none"}')
    return found


def _keys_of(keys: list[str], meaning: Collection[str], unnamed: str) -> list[str]:
    """Those that say nothing else, so that `image_ids` is not taken for the images."""
    return [
        key
        for key in keys
        if key == unnamed or 0 < len(own := {*words(key)} - {*SPLIT_NAMES}) == len(own & {*meaning})
    ]


def _read(path: Path, images_key: str, labels_key: str, names_key: str | None) -> LabelledSet:
    try:
        with np.load(path) as arrays:
            images, labels = arrays[images_key], arrays[labels_key]
            listed = arrays[names_key].ravel() if names_key else np.zeros(0)
            names = list(map(_text, listed.tolist())) if listed.dtype.kind in "SU" else None
            said = arrays["prepared"].ravel().tolist() if "prepared" in arrays else [None]
    except _DAMAGE as error:
        raise RacError(f"{path} is damaged, or holds Python objects: {summary(error)}") from error
    if said not in ([None], [True], [False]):
        raise RacError(f'"prepared" in {path} must be a single True or False')
    return from_arrays(path, images, labels, names, said[0])


def from_arrays(
    origin: Path,
    images: NDArray[Any],
    labels: NDArray[Any],
    names: Sequence[str] | None,
    prepared: bool | None = False,
) -> LabelledSet:
    """Images are [N, height, width] or have 1 or 3 channels last. Labels are numbers, names or one-hot."""
    if images.ndim == 3 or (images.ndim == 4 and images.shape[3] == 1):
        images = np.broadcast_to(images.reshape(*images.shape[:3], 1), (*images.shape[:3], 3))
    try:
        check_pixels(images, dimensions=(4,))
    except RacError as error:
        raise RacError(f"in {origin}, {error}") from error
    images = marked(images, prepared)
    if labels.ndim == 2 and labels.shape[1] > 1 and ((labels != 0).sum(1) == 1).all():
        labels = labels.argmax(1)
    if labels.shape[:1] != images.shape[:1] or math.prod(labels.shape[1:]) != 1:
        raise RacError(f"{origin} has {len(images)} images, and needs one label for each, not {labels.shape}")
    if labels.dtype.kind in "SU":
        named = LabelledSet.named(origin, list(images), list(map(_text, labels.ravel().tolist())))
        if names is None:
            return named
        return LabelledSet(origin, named.images, [label for _, label in named.samples(names)], names)
    numbers, most = labels.ravel(), len(names) if names else math.inf
    if numbers.dtype.kind not in "biuf" or not ((numbers >= 0) & (numbers < most) & (numbers % 1 == 0)).all():
        raise RacError(f"the labels in {origin} must be class names, or the classes' positions from 0")
    positions = numbers.astype(np.int64).tolist()
    if names:
        return LabelledSet(origin, list(images), positions, names)
    return LabelledSet.named(origin, list(images), list(map(str, positions)))


def _text(value: object) -> str:
    return as_text(value if isinstance(value, bytes) else str(value))
