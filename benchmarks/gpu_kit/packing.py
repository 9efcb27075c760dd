"""Bundles for the torch engine, with each weight stored once however many parts and bundles use it."""

import hashlib
import json
import zipfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from rac_calibration.graph.operations import Graph
from rac_calibration.run import Run
from rac_runtime.format.bundle import Bundle
from rac_runtime.format.storage import writing_folder
from rac_training.models.weights import tensor_bytes

_WEIGHTS = "weights.safetensors"
_FEWEST_HALVED = 1024


def halved(run: Run) -> Run:
    """With its large tensors rounded to FP16's values, so that `pack` can store them in half the size."""

    def rounded(tensor: Tensor) -> Tensor:
        large = tensor.is_floating_point() and tensor.numel() >= _FEWEST_HALVED
        return tensor.half().float() if large and tensor.half().isfinite().all() else tensor

    graphs = {
        name: Graph(graph.structure, {key: rounded(tensor) for key, tensor in graph.constants.items()})
        for name, graph in run.graphs.items()
    }
    return replace(run, graphs=graphs)


def key_of(tensor: Tensor) -> str:
    return hashlib.sha256(tensor_bytes({"tensor": tensor})).hexdigest()


def pack(bundles: Mapping[str, Path], target: Path) -> None:
    """Loses nothing but the ONNX files, which would hold the weights again."""
    weights: dict[str, Tensor] = {}
    with zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, path in bundles.items():
            bundle = Bundle(path)
            for file in (file for file in bundle.checksums if not file.endswith(".onnx")):
                content = bundle.read(file)
                if file.endswith(".safetensors"):
                    tensors = safetensors.torch.load(content)
                    keys = {role: key_of(tensor) for role, tensor in tensors.items()}
                    weights |= {keys[role]: _narrowest(tensor) for role, tensor in tensors.items()}
                    content = json.dumps(keys).encode()
                archive.writestr(f"{name}/{file}", content)
        archive.writestr(_WEIGHTS, tensor_bytes(weights))


def unpack(source: Path, folder: Path) -> None:
    with zipfile.ZipFile(source) as archive:
        stored = safetensors.torch.load(archive.read(_WEIGHTS))
        weights = {key: w.float() if w.dtype == torch.float16 else w for key, w in stored.items()}
        files = [name.partition("/") for name in archive.namelist() if name != _WEIGHTS]
        for name in dict.fromkeys(name for name, _, _ in files):
            with writing_folder(folder / name, "bundle") as draft:
                for file in (file for owner, _, file in files if owner == name):
                    content = archive.read(f"{name}/{file}")
                    if file.endswith(".safetensors"):
                        content = tensor_bytes({r: weights[key] for r, key in json.loads(content).items()})
                    draft.write(file, content)


def _narrowest(tensor: Tensor) -> Tensor:
    return tensor.half() if tensor.dtype == torch.float32 and tensor.half().float().equal(tensor) else tensor
