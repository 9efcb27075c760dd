from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from rac_calibration.parts.augmentation import blurred, faded, mirrored, tolerated, worn
from rac_training.data.datasets import Labelled
from rac_training.data.stored_images import StoredImages
from tests.models import PIXELS, random_images, trunk_of


@given(st.integers(1, 20), st.integers(1, 9), st.integers(1, 9))
def test_most_of_a_batch_stays_as_it_was(count, height, width):
    torch.manual_seed(0)
    images = torch.randint(256, (count, height, width, 3), dtype=torch.uint8)
    changed = (worn(images.clone(), [blurred, faded]) != images).flatten(1).any(1)
    assert not changed[torch.arange(count) % 6 > 1].any()
    assert (blurred(torch.full_like(images, 77)) == 77).all()


class Judge(nn.Module):
    """Calls an image sharp where neighbouring pixels differ by more than a threshold."""

    def __init__(self, threshold):
        super().__init__()
        self.measure, self.threshold = nn.Conv2d(3, 1, (1, 2), bias=False), threshold
        self.measure.weight.data[:] = torch.tensor([1.0, -1.0]) / 3

    def forward(self, x):
        level = self.measure(x).abs().mean((2, 3)) - self.threshold
        return torch.cat([-level, level], 1)


@pytest.mark.parametrize(("threshold", "kept"), [(0.6, [mirrored]), (0.01, [mirrored, blurred, faded])])
def test_a_change_that_alters_the_class_is_not_taught(tmp_path, threshold, kept):
    samples = [(image.numpy() * (row % 2), row % 2) for row, image in enumerate(random_images(200))]
    images = StoredImages.decode(Labelled(samples, ["flat", "sharp"]), PIXELS, tmp_path / "images")
    job = SimpleNamespace(training=images, trunk=trunk_of(Judge(threshold), 2))
    assert tolerated(job, mirrored, blurred, faded) == kept
