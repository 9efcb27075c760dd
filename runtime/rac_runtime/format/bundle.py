"""The files of a bundle, and those that it shares with a run."""

import io
import math
import os
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from rac_runtime.errors import RacError
from rac_runtime.format.manifest import Manifest
from rac_runtime.format.migrations import Arrays, current_arrays, current_manifest
from rac_runtime.format.plan import IMAGES, Part
from rac_runtime.format.storage import MAX_JSON_BYTES, Kind, StoredFolder
from rac_runtime.format.verdicts import Result
from rac_runtime.pixels.images import Pixels

MANIFEST = "manifest.json"
REFERENCE = "reference.npz"
REFERENCE_SCORES = "reference-scores.npz"
REFERENCE_EXITS = "reference-exits.npz"
EVIDENCE = "evidence.npz"
SEEN = "seen.npz"
ON_CPU = "cpu.onnx"
"""The suffix of a part's form for CPU engines, where it has one."""
KERNEL_SOURCE = "cu"
"""The suffix of a gate's form for GPUs."""
MAX_BATCH = 4096
DEFAULT_BATCH = 64
# How ONNX spells the key of a tensor that lies in another file, which an engine would open.
_EXTERNAL_DATA = b"\n\x08location\x12"
_RELEVANCE = "relevance_"


def part_file(part: Part, suffix: str) -> str:
    return f"parts/{part.name}.{suffix}"


def as_evidence(relevance: Mapping[int, Any]) -> dict[str, NDArray[Any]]:
    return {f"{_RELEVANCE}{layer}": np.asarray(matrix) for layer, matrix in relevance.items()}


def relevance_in(evidence: Mapping[str, NDArray[Any]], manifest: Manifest) -> dict[int, NDArray[Any]]:
    """The matrices of the layers that the plan reads or, if it reads none, of the deepest that was tried."""
    found = {int(key[len(_RELEVANCE) :]): evidence[key] for key in evidence if key.startswith(_RELEVANCE)}
    layers = [layer for layer in manifest.calibration.layers if layer in found]
    return {layer: found[layer] for layer in layers or sorted(found)[-1:]}


def pack_arrays(**arrays: Any) -> bytes:
    stream = io.BytesIO()
    np.savez_compressed(stream, **arrays)
    return stream.getvalue()


class DescribedFolder(StoredFolder):
    """A run or bundle with its manifest read."""

    def __init__(self, path: str | os.PathLike[str], kind: Kind) -> None:
        super().__init__(path, kind)
        content = self.read(MANIFEST, MAX_JSON_BYTES)
        try:
            fields = msgspec.json.decode(content)
            self.manifest = msgspec.convert(fields if self.is_current else current_manifest(fields), Manifest)
        except (msgspec.DecodeError, RacError, RecursionError, ValueError) as error:
            raise self.damaged(f"{MANIFEST}: {error}") from error
        except (AttributeError, LookupError, TypeError) as error:  # a migration found another shape
            raise self.damaged(f"{MANIFEST}: a field is missing or of the wrong type ({error})") from error

    def arrays(self, name: str) -> Arrays:
        present = self.is_current or name in self.checksums
        stored = dict(np.load(io.BytesIO(self.read(name)))) if present else {}
        return stored if self.is_current else current_arrays(name, stored, self.manifest)


class Bundle(DescribedFolder):
    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__(path, "bundle")

    def read(self, name: str, limit: float = math.inf) -> bytes:
        content = super().read(name, limit)
        if name.endswith(".onnx") and _EXTERNAL_DATA in content:
            raise self.damaged(f"{name} points outside the folder, for its weights")
        return content

    def read_for_cpu(self, part: Part) -> bytes:
        return self.read(part_file(part, ON_CPU if part_file(part, ON_CPU) in self.checksums else "onnx"))

    def reference(self) -> tuple[Pixels, Result]:
        """A few images, and the decisions on them."""
        arrays = self.arrays(REFERENCE)
        return arrays[IMAGES], Result._make(arrays[field] for field in Result._fields)
