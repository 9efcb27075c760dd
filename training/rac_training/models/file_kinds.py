"""Tells the files that hold models apart by their contents, since any of them may end in .pt."""

import zipfile
from enum import Enum
from pathlib import Path


class FileKind(Enum):
    SAFETENSORS = "a safetensors file"
    CHECKPOINT = "a checkpoint"
    TORCHSCRIPT = "a TorchScript file"
    EXPORTED = "a model from torch.export.save"
    ONNX = "an ONNX file"


_BY_ENTRY = {
    "archive_format": FileKind.EXPORTED,
    "constants.pkl": FileKind.TORCHSCRIPT,
    "data.pkl": FileKind.CHECKPOINT,
}


def kind_of(path: Path) -> FileKind | None:
    with path.open("rb") as file:
        start = file.read(9)
    if start[5:] == b"\0\0\0{":  # the end of a 64-bit length, and then JSON
        return FileKind.SAFETENSORS
    if start.startswith(b"\x80"):
        return FileKind.CHECKPOINT
    if start.startswith(b"\x08"):  # protobuf's first field, the IR version
        return FileKind.ONNX
    try:
        with zipfile.ZipFile(path) as archive:
            entries = {name.partition("/")[2] for name in archive.namelist()}
    except zipfile.BadZipFile:
        return None
    return next((kind for entry, kind in _BY_ENTRY.items() if entry in entries), None)
