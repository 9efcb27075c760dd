"""Small models that several test files share."""

import torch
import torch.nn.functional as F
from torch import nn

from rac_calibration.graph.trunk import capture_trunk
from rac_runtime import Preprocessing

PIXELS = Preprocessing(8, 8, (0.5, 0.4, 0.3), (0.2, 0.3, 0.25))


class Block(nn.Module):
    def __init__(self, before, after):
        super().__init__()
        stride = after // before
        self.first = nn.Sequential(nn.Conv2d(before, after, 3, stride, 1, bias=False), nn.BatchNorm2d(after))
        self.second = nn.Sequential(nn.Conv2d(after, after, 3, padding=1), nn.BatchNorm2d(after))
        self.shortcut = nn.Conv2d(before, after, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        skipped = self.shortcut(x)
        y = self.second(F.relu(self.first(x), inplace=True))
        y += skipped
        return F.relu(y)


class SmallNet(nn.Module):
    """Seven layers, with pooling, residual sums, a projection and a concatenation."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)
        )
        self.blocks = nn.Sequential(Block(8, 8), Block(8, 16))
        self.grow = nn.Conv2d(16, 8, 3, padding="same")
        self.last = nn.Sequential(nn.BatchNorm2d(24), nn.Conv2d(24, 24, 3, padding=1), nn.ReLU())
        self.head = nn.Sequential(nn.Dropout(0.1), nn.Linear(24 * 4, 10))

    def forward(self, x):
        x = self.blocks(self.stem(x))
        x = self.last(torch.cat([x, F.relu(self.grow(x))], 1))
        return self.head(F.adaptive_avg_pool2d(x, 2).view(x.size(0), -1))


def random_images(count, seed=0, preprocessing=PIXELS):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(256, (count, *preprocessing.shape), generator=generator, dtype=torch.uint8)


def scrambled(model, seed=0):
    """Gives BatchNorm statistics, and gains of both signs, that folding has to get right."""
    torch.manual_seed(seed)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.running_mean.normal_(0, 0.2)
            module.running_var.uniform_(0.5, 2)
            if module.affine:
                module.weight.data.normal_()
                module.bias.data.normal_(0.2, 0.2)
    return model.eval()


def trunk_of(model, classes=10, preprocessing=PIXELS):
    return capture_trunk(model, preprocessing, classes, random_images(3, preprocessing=preprocessing))
