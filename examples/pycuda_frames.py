"""Classifies frames that a PyCUDA program holds on the GPU, in turn with that program's own stream.

Usage: python examples/pycuda_frames.py BUNDLE PHOTO...
"""

import sys

import numpy as np
import pycuda.autoprimaryctx  # noqa: F401  (pycuda.autoinit would make a context that TensorRT does not share)
from pycuda import driver, gpuarray

from rac_runtime import Classifier, RacError


def main(bundle: str, *photos: str) -> None:
    stream = driver.Stream()
    with Classifier(bundle, device="cuda") as classifier:
        host = driver.pagelocked_empty((len(photos), *classifier.preprocessing.shape), np.uint8)
        host[:] = [classifier.preprocessing.prepare(photo) for photo in photos]
        # Your own kernels would fill these frames. There is no need to wait for them.
        frames = gpuarray.to_gpu_async(host, stream=stream)
        result = classifier.classify(frames, prepared=True, stream=stream)
        for photo, label, decided in zip(photos, result.label, result.decided, strict=True):
            print(photo, classifier.classes[label] if decided else "no decision", sep="\t")


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit("Usage: python pycuda_frames.py BUNDLE PHOTO...")
    try:
        main(*sys.argv[1:])
    except RacError as error:
        sys.exit(f"Error: {error}")
