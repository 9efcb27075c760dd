"""Classifies a video's frames while OpenCV decodes the next, and says how they compare with calibration.

Usage: python examples/video.py BUNDLE VIDEO
"""

import sys
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import cv2

from rac_runtime import Classifier, RacError


def frames(path: str) -> Iterator[Any]:
    video = cv2.VideoCapture(path)
    if not video.isOpened():
        sys.exit(f"Error: cannot open the video {path}")
    try:
        while (frame := video.read()[1]) is not None:
            yield frame
    finally:
        video.release()


def main(bundle: str, path: str) -> None:
    with (
        Classifier(bundle) as classifier,
        closing(classifier.stream(frames(path), format="bgr", prepared=False)) as decisions,
    ):
        for decision in decisions:
            answer = classifier.classes[decision.label] if decision.decided else "no decision"
            print(decision.position, answer, sep="\t")
        counters = classifier.counters()
    expected = f"{counters.calibrated.no_decision:.1%}" if counters.calibrated else "unknown"
    print(
        f"No decision on {counters.shares.no_decision:.1%} of the frames; calibrated: {expected}",
        file=sys.stderr,
    )


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit("Usage: python video.py BUNDLE VIDEO")
    try:
        main(*sys.argv[1:])
    except RacError as error:
        sys.exit(f"Error: {error}")
