"""A folder of images for each class, with or without splits above them, as in Tiny-ImageNet too."""

from functools import partial
from pathlib import Path

from rac_runtime.errors import RacError
from rac_runtime.format.manifest import check_class_count
from rac_runtime.labelled import table
from rac_runtime.labelled.folders import as_text, image_files, subfolders
from rac_runtime.labelled.sets import LabelledSet, Split, Splits
from rac_runtime.labelled.split_names import other_words, paired, split_in

_ANNOTATIONS = "val_annotations.txt"


def splits(root: Path) -> Splits:
    names = subfolders(root)
    named = {name: _unwrapped(root / name) for name in names if split_in(name)}
    if len(names) > 1 and not paired(named):  # among other folders, "train" may be a vehicle
        if doubtful := [folder for folder in named.values() if len(subfolders(folder)) > 1]:
            raise RacError(
                f"{doubtful[0]} could be a split or a class: give it, or empty its folders into it"
            )
        named = {}
    found: dict[Split | None, Path] = {}
    # Beside "train" and "test", "val_masks" is something else.
    for name in sorted(paired([name for name in named if not other_words(name)]) or named):
        split, folder = split_in(name), named[name]
        if _is_labelled(folder):
            if split in found:
                raise RacError(f"{root} has both {found[split].name} and {name}: give one of those folders")
            found[split] = folder
    if named and not found:
        raise RacError(
            f"{root} holds splits with no class folders in them: give a CSV file of paths and labels"
        )
    return {split: partial(_read, folder) for split, folder in (found or {None: root}).items()}


def _unwrapped(folder: Path) -> Path:
    """An archive often unpacks into a folder of its own name."""
    return folder / folder.name if subfolders(folder) == [folder.name] else folder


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
    for name in classes:
        if inner := paired(subfolders(root / name)):
            raise RacError(
                f"{root / name} is taken for a class, but holds splits ({', '.join(sorted(inner))}): "
                "give the folder that has splits above classes, or a CSV file of paths and labels"
            )
    pairs = [(path, label) for label, name in enumerate(classes) for path in image_files(root / name)]
    return LabelledSet(
        root, [path for path, _ in pairs], [label for _, label in pairs], [*map(as_text, classes)]
    )
