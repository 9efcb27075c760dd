"""A folder of images for each class, with or without splits above them, as in Tiny-ImageNet too."""

from functools import partial
from pathlib import Path

from rac_runtime.errors import RacError
from rac_runtime.format.manifest import check_class_count
from rac_runtime.labelled import table
from rac_runtime.labelled.folders import as_text, image_files, loosely, subfolders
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
    named = [name for name in names if loosely(name) in SPLIT_NAMES]
    if len(named) == 1 and found and len(names) > 1:  # among other folders, "train" may be a vehicle
        if len(subfolders(root / named[0])) > 1:
            raise RacError(
                f"{root / named[0]} could be a split or a class: give it, or empty its folders into it"
            )
        found = {}
    if not found and names and len(named) == len(names):
        raise RacError(
            f"{root} holds splits with no class folders in them: give a CSV file of paths and labels"
        )
    return {split: partial(_read, folder) for split, folder in (found or {None: root}).items()}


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
    return LabelledSet(
        root, [path for path, _ in pairs], [label for _, label in pairs], [*map(as_text, classes)]
    )
