"""How many images a target would take."""

import math

import numpy as np

from rac_calibration.proof.bounds import Floats

SIZES = np.geomspace(20, 1e6, 330).round()
_LIKELY = 1.28  # passes nine times in ten
_CLEARLY_MORE = 1.25
_TUNING_SHARE = 0.2
_MAX_TUNING_IMAGES = 5000


def tuning_images(validation_images: int) -> int:
    """How many validation images, from the first, the auto policy may fit on. The rest certify."""
    return min(math.ceil(_TUNING_SHARE * validation_images), _MAX_TUNING_IMAGES)


def images_needed(
    odds: Floats, have: int, labelled: bool, otherwise: str = "more images than could be collected"
) -> str:
    """`odds` is the test's assurance at each of `SIZES`, and `have` the number that it failed on."""
    enough = SIZES[(odds >= _LIKELY) & (have * _CLEARLY_MORE < SIZES)]
    if not len(enough):
        return otherwise
    count = with_tuning(enough[0]) if labelled else enough[0] - have
    kind = "validation images" if labelled else "more unlabelled images"
    return f"about {float(f'{count:.2g}'):,.0f} {kind}"


def with_tuning(certifying: float) -> int:
    """How many validation images leave this many to certify on."""
    total = math.ceil(certifying)
    while total - tuning_images(total) < certifying:
        total = math.ceil(certifying) + tuning_images(total)
    return total
