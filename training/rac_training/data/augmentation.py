"""The changes that every net trains with."""

import torch
from torch import Tensor


def augment(images: Tensor, flip: bool) -> Tensor:
    """Shifts each NHWC image by up to a sixteenth of its size, and mirrors half of them."""
    count, height, width, _ = images.shape

    def shifted(size: int) -> Tensor:
        reach = max(1, size // 16)
        return (torch.arange(size) + torch.randint(-reach, reach + 1, (count, 1))).clamp(0, size - 1)

    rows, columns = shifted(height), shifted(width)
    if flip:
        columns = torch.where(torch.rand(count, 1) < 0.5, columns.flip(1), columns)
    return images[torch.arange(count)[:, None, None], rows[:, :, None], columns[:, None, :]]
