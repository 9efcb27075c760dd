"""Images that show nothing, on which engines are verified, so that a bundle need hold none of its user's.

Random pixels would drive a net far from the values that its INT8 ranges were made for. These are "dead
leaves": overlapping discs of all sizes, which have a photo's edges and flat areas. All that they take from
real images is a pooled mix of colours, and one figure for sharpness.
"""

import math

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from rac_runtime.pixels.images import Pixels

_LEAVES = (6, 120)
_RADII = (0.02, 0.5)  # of the image's longer side
_BLURS = (0, 0.4, 0.6, 0.9, 1.4, 2, 3, 5)
_TONES = 0.3


def made_up_images(photos: Pixels, count: int) -> Pixels:
    random, (height, width) = np.random.default_rng(0), photos.shape[1:3]
    palette = random.choice(photos.reshape(-1, 3), 4096)
    palette = palette[np.argsort(palette.sum(1), kind="stable")]
    images, (smallest, largest) = [], map(math.log, _RADII)
    for leaves in np.geomspace(*_LEAVES, count).astype(int)[random.permutation(count)]:
        # Large leaves lie underneath. Each image has tones of its own, as each photo has.
        radii = np.exp(np.sort(random.uniform(smallest, largest, leaves))[::-1]) * max(height, width)
        tones = random.normal(random.random(), _TONES, leaves + 1) % 1
        ground, *colours = map(tuple, palette[(tones * (len(palette) - 1)).astype(int)].tolist())
        image = Image.new("RGB", (width, height), ground)
        centres = random.random((leaves, 2)) * (width, height)
        for (x, y), radius, colour in zip(centres, radii, colours, strict=True):
            ImageDraw.Draw(image).ellipse((x - radius, y - radius, x + radius, y + radius), colour)
        images.append(image)
    blurred = (
        np.stack([np.asarray(image.filter(ImageFilter.GaussianBlur(blur))) for image in images])
        for blur in _BLURS
    )
    wanted = _sharpness(photos)
    return min(blurred, key=lambda tried: abs(_sharpness(tried) - wanted))


def _sharpness(images: Pixels) -> float:
    steps = np.diff(images[:16].astype(np.float32), axis=2, prepend=images[:16, :, :1])
    return float(np.sqrt(np.square(steps).mean()))
