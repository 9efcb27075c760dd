"""The step from uint8 pixels to what a model was trained on."""

import torch
from torch import Tensor, nn

from rac_runtime import Preprocessing

_LUMA = (0.299, 0.587, 0.114)  # as Pillow converts to grey


class Normalise(nn.Module):
    """NHWC uint8 RGB to NCHW float. One mean and std make one grey channel."""

    scale: Tensor
    shift: Tensor
    luma: Tensor

    def __init__(self, preprocessing: Preprocessing) -> None:
        super().__init__()
        mean, std = (torch.tensor(v).view(1, -1, 1, 1) for v in (preprocessing.mean, preprocessing.std))
        self.grey, self.bgr = len(preprocessing.mean) == 1, preprocessing.bgr
        self.register_buffer("scale", 1 / (255 * std))
        self.register_buffer("shift", -mean / std)
        self.register_buffer("luma", torch.tensor(_LUMA).view(1, 3, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        x = images.float().permute(0, 3, 1, 2)  # TensorRT transposes floats but not uint8
        if self.grey:
            x = (x * self.luma).sum(1, keepdim=True)
        elif self.bgr:
            x = torch.cat([x[:, 2:], x[:, 1:2], x[:, :1]], 1)
        return (x * self.scale + self.shift).contiguous()  # models that call view() count on it
