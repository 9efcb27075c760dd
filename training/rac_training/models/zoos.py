"""Models from timm and torchvision, and the preprocessing that a model carries."""

from collections.abc import Callable, Mapping
from contextlib import redirect_stdout
from difflib import get_close_matches
from io import StringIO
from typing import Any

import torch
from torch import Tensor, nn

from rac_runtime import RacError
from rac_runtime.errors import log, require
from rac_training.models.weights import load_state

CARRIED = "pretrained_cfg"
"""The attribute in which timm keeps a model's preprocessing. We give other models the same."""
_RESCALING = ("googlenet", "inception_v3")


def carried_preprocessing(model: nn.Module) -> dict[str, Any]:
    """As many of the fields of `Preprocessing` as the model knows."""
    config = getattr(model, CARRIED, None)
    if not isinstance(config, Mapping):
        return {}
    fields = {key: tuple(config[key]) for key in ("mean", "std") if key in config}
    return fields | {
        **dict(zip(("height", "width"), config.get("input_size", ())[1:], strict=False)),
        "crop": min(1.0, config.get("crop_pct", 1.0)),
        "interpolation": config.get("interpolation", "bilinear"),
        "squash": config.get("crop_mode") == "squash",
    }


def _unknown(zoo: str, name: str, known: list[str]) -> RacError:
    near = get_close_matches(name, known, 3)
    return RacError(f"{zoo} has no model {name}" + (f": the nearest are {', '.join(near)}" if near else ""))


def _timm(name: str, classes: int | None, channels: int, pretrained: bool) -> nn.Module:
    timm = require("timm")
    if ":" not in name and not timm.is_model(name := name.lower()):
        raise _unknown("timm", name, timm.list_models())
    model: nn.Module = timm.create_model(name, pretrained, num_classes=classes, in_chans=channels)
    return model


def _torchvision(name: str, classes: int | None, _channels: int, pretrained: bool) -> nn.Module:
    """`name` may end in that of its weights, as in resnet50.IMAGENET1K_V1."""
    models = require("torchvision").models
    name, _, version = name.lower().partition(".")
    if name not in (known := models.list_models(models)):
        raise _unknown("torchvision", name, known)
    weights = models.get_model_weights(name)[version.upper() or "DEFAULT"]
    # As their pretrained forms run. Their auxiliary heads serve only training.
    options = (
        {"transform_input": True, "aux_logits": False, "init_weights": False} if name in _RESCALING else {}
    )
    model: nn.Module = models.get_model(
        name, num_classes=classes or len(weights.meta["categories"]), **options
    )
    if pretrained:
        with redirect_stdout(StringIO()):  # it names the download there
            source = models.get_model(name, weights=weights)
        load_state(model, source.state_dict(), f"torchvision's {name}", new_head=True)
    recipe = weights.transforms()
    config = {
        "input_size": (3, recipe.crop_size[0], recipe.crop_size[-1]),
        "crop_pct": recipe.crop_size[0] / recipe.resize_size[0],
        "interpolation": recipe.interpolation.value,
        "mean": recipe.mean,
        "std": recipe.std,
    }
    setattr(model, CARRIED, config)
    return model


def may_rescale_input(name: str) -> bool:
    """These do if they were built with pretrained weights, which a state_dict does not record."""
    return name.lower().removeprefix("torchvision:").strip() in _RESCALING


def settle_input_rescaling(model: Any, images: Tensor) -> None:
    """Sets `transform_input` as in training, by the variance that the first BatchNorm recorded.

    The two settings differ fivefold in it. `images` are normalised training images.
    """
    stem, misfit = next(model.children()), {}
    for setting in (True, False):
        model.transform_input = setting
        with torch.no_grad():
            variance = stem.conv(model._transform_input(images)).var((0, 2, 3))
        misfit[setting] = float((variance / stem.bn.running_var).log().nanmedian().abs())
    model.transform_input = min(misfit, key=misfit.__getitem__)
    log.info("By its first BatchNorm, the model was trained with transform_input=%s", model.transform_input)


ZOOS: dict[str, Callable[[str, int | None, int, bool], nn.Module]] = {
    "timm": _timm,
    "torchvision": _torchvision,
}
