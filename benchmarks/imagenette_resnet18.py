"""The Imagenette workload's model: timm's resnet18.a1_in1k with ten of its classes, without torchvision."""

from collections import OrderedDict

import safetensors.torch
from torch import Tensor, nn

# ImageNet's labels for English springer, French horn, cassette player, chain saw, church, garbage truck,
# gas pump, golf ball, parachute and tench: the order of the sorted folders.
_LABELS = [217, 566, 482, 491, 497, 569, 571, 574, 701, 0]


class Block(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        stride = after // before
        self.conv1, self.bn1 = nn.Conv2d(before, after, 3, stride, 1, bias=False), nn.BatchNorm2d(after)
        self.conv2, self.bn2 = nn.Conv2d(after, after, 3, 1, 1, bias=False), nn.BatchNorm2d(after)
        projection = nn.Conv2d(before, after, 1, stride, bias=False), nn.BatchNorm2d(after)
        self.downsample = nn.Sequential(*(projection if stride > 1 else ()))

    def forward(self, x: Tensor) -> Tensor:
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()


def untrained() -> nn.Module:
    layers: OrderedDict[str, nn.Module] = OrderedDict(
        conv1=nn.Conv2d(3, 64, 7, 2, 3, bias=False),
        bn1=nn.BatchNorm2d(64),
        relu=nn.ReLU(),
        pool=nn.MaxPool2d(3, 2, 1),
    )
    for group, (before, after) in enumerate(((64, 64), (64, 128), (128, 256), (256, 512)), start=1):
        layers[f"layer{group}"] = nn.Sequential(Block(before, after), Block(after, after))
    layers.update(mean=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), fc=nn.Linear(512, len(_LABELS)))
    return nn.Sequential(layers)


def pretrained() -> nn.Module:
    from huggingface_hub import hf_hub_download

    state = safetensors.torch.load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    model = untrained()
    model.load_state_dict(state | {name: state[name][_LABELS] for name in ("fc.weight", "fc.bias")})
    return model
