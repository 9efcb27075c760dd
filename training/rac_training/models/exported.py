"""A .pt2 file from `torch.export.save`, as a module that takes any batch."""

import io
import json
import logging
import re
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx, nn

from rac_runtime import RacError
from rac_runtime.errors import summary
from rac_training.models.zoos import CARRIED

_DATA = re.compile(
    r"[^/]+/(archive_format|archive_version|byteorder|\.data/\w+|models/model\.json"
    r"|data/(weights|constants)/(weight_\d+|tensor_\d+|model_\w+_config\.json))"
)
_RESHAPES = ("view", "_unsafe_view", "reshape")


def load_exported(path: Path) -> nn.Module:
    if not path.is_file():
        raise RacError(f"there is no model file {path}")
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)  # torch logs a traceback before it raises
    try:
        program = torch.export.load(_without_pickles(path))
        module: fx.GraphModule = program.module(check_guards=False)
    except (RacError, OSError):
        raise
    except Exception as error:  # the reader raises whatever a damaged file leads it to
        raise RacError(f"{path} is not a model from torch.export.save: {summary(error)}") from error
    finally:
        logging.disable(level)
    inputs = [node for node in module.graph.find_nodes(op="placeholder") if node.users]
    example = inputs[0].meta.get("val") if len(inputs) == 1 else None
    if not isinstance(example, Tensor) or example.ndim != 4:
        raise RacError(f"the model in {path} must take one NCHW tensor of images")
    network = fx.GraphModule(module, _for_any_batch(module.graph, inputs[0], path))
    if all(isinstance(size, int) for size in example.shape[1:]):
        setattr(network, CARRIED, {"input_size": tuple(example.shape[1:])})
    return network


def _without_pickles(path: Path) -> io.BytesIO:
    """The graph and raw tensors alone. torch would unpickle the rest of the archive, or load it as code."""
    kept = io.BytesIO()
    with zipfile.ZipFile(path) as archive, zipfile.ZipFile(kept, "w") as copy:
        names = [name for name in archive.namelist() if _DATA.fullmatch(name)]
        if not any(name.endswith("_weights_config.json") for name in names):
            raise RacError(f"{path} has no graph with raw weights: save it again with this torch.export.save")
        for name in names:
            content = archive.read(name)
            entries = json.loads(content)["config"].values() if name.endswith("_config.json") else ()
            if any(entry["use_pickle"] for entry in entries):
                raise RacError(f"{path} holds pickled objects, which are never loaded: give file.py:builder")
            copy.writestr(name, content)
        copy.writestr(f"{names[0].partition('/')[0]}/data/sample_inputs/model.pt", b"")
    kept.seek(0)
    return kept


def _for_any_batch(exported: fx.Graph, images: fx.Node, path: Path) -> fx.Graph:
    """Most files are exported for one batch size, which their reshapes then spell out."""
    graph, batch = fx.Graph(), images.meta["val"].shape[0]
    copies: dict[fx.Node, Any] = {images: graph.placeholder("images")}
    for node in exported.nodes:
        kind = getattr(node.target, "__name__", "").partition(".")[0]
        if node.op == "output":
            graph.output(fx.map_arg(node.args[0], copies.__getitem__))
        elif node.op != "placeholder" and not kind.startswith("_assert"):
            if _is_training(node):
                raise RacError(
                    f"{path} was exported in training mode: call model.eval(), and export it again"
                )
            size = graph.call_method("size", (copies[images], 0)) if kind == "expand" else -1
            copy = copies[node] = graph.node_copy(node, copies.__getitem__)
            if isinstance(batch, int) and kind in (*_RESHAPES, "expand"):
                shape = list(node.meta["val"].shape)
                if shape[:1] == [batch]:
                    copy.update_arg(1, [size, *shape[1:]])
    return graph


def _is_training(node: fx.Node) -> bool:
    schema = getattr(node.target, "_schema", None)
    names = [argument.name for argument in schema.arguments] if schema else []
    given = dict(zip(names, node.args, strict=False))
    mode = given.get("training", given.get("train"))
    return bool(mode and given.get("p") != 0 and given.get("running_mean", True) is not None)
