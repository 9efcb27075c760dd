"""A folder of images for each class, with or without splits above them, as in Tiny-ImageNet too."""

from functools import partial
from pathlib import Path

from rac_runtime.bundle import check_class_count
from rac_runtime.errors import RacError
from rac_runtime.folders import image_files, loosely, subfolders
from rac_runtime.labelled import table
from rac_runtime.labelled.sets import SPLIT_NAMES, LabelledSet, Split, Splits

_ANNOTATIONS = "val_annotations.txt"


def splits(root: Path) -> Splits:
    names = subfolders(root)
    found: dict[Split | None, Path] = {}
    for name in names:
        if (split := SPLIT_NAMES.get(loosely(name))) and _is_labelled(root / name):
            if split in found:
                raise RacError(f"{root} has both {found[split].name} and {name}: give one of those folders")
            found[split] = root / name
    # Among other folders, "train" alone is a vehicle.
    if sum(loosely(name) in SPLIT_NAMES for name in names) < min(2, len(names)) or not found:
        found = {None: root}
    return {split: partial(_read, folder) for split, folder in found.items()}


def _is_labelled(folder: Path) -> bool:
    return (folder / _ANNOTATIONS).is_file() or subfolders(folder) not in ([], ["images"])


def _read(root: Path) -> LabelledSet:
    if (root / _ANNOTATIONS).is_file():
        return table.annotated(root / _ANNOTATIONS)
    classes = subfolders(root)
    if not classes:
        raise RacError(
            f"{root} has no class folders: put the images in {root / 'CLASS'} for each class, "
            "or give a CSV file of paths and labels"
        )
    check_class_count(len(classes))
    pairs = [(path, label) for label, name in enumerate(classes) for path in image_files(root / name)]
    return LabelledSet(root, [path for path, _ in pairs], [label for _, label in pairs], classes)
