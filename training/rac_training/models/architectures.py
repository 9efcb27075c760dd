"""VGG16, ResNet-18 and ResNet-34 for small images: a 3x3 stem and one linear layer on top."""

from collections.abc import Callable
from functools import partial

from torch import Tensor, nn


def _conv_norm(before: int, after: int, kernel: int = 3, stride: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(before, after, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(after)]


def _head(channels: int, classes: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes)]


def vgg16(classes: int, width: int = 64, channels: int = 3) -> nn.Module:
    layers: list[nn.Module] = []
    for group, (multiple, depth) in enumerate(((1, 2), (2, 2), (4, 3), (8, 3), (8, 3))):
        if group:
            layers.append(nn.MaxPool2d(2))
        for _ in range(depth):
            layers += [*_conv_norm(channels, width * multiple), nn.ReLU(inplace=True)]
            channels = width * multiple
    return nn.Sequential(*layers, *_head(channels, classes))


class _Residual(nn.Module):
    def __init__(self, before: int, after: int, stride: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            *_conv_norm(before, after, stride=stride), nn.ReLU(inplace=True), *_conv_norm(after, after)
        )
        self.shortcut = nn.Sequential(*(_conv_norm(before, after, 1, stride) if stride > 1 else []))

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.relu(self.branch(x) + self.shortcut(x))


def _resnet(depths: tuple[int, ...], classes: int, width: int = 64, channels: int = 3) -> nn.Module:
    layers = [*_conv_norm(channels, width), nn.ReLU(inplace=True)]
    channels = width
    for group, depth in enumerate(depths):
        for block in range(depth):
            layers.append(_Residual(channels, width << group, stride=2 if group and not block else 1))
            channels = width << group
    return nn.Sequential(*layers, *_head(channels, classes))


ARCHITECTURES: dict[str, Callable[..., nn.Module]] = {
    "vgg16": vgg16,
    "resnet18": partial(_resnet, (2, 2, 2, 2)),
    "resnet34": partial(_resnet, (3, 4, 6, 3)),
}
