"""Rebuilds the demo's slice of Fashion-MNIST from the data set's four .gz files.

Usage: python benchmarks/make_demo_data.py FOLDER
"""

import gzip
import sys
from pathlib import Path

import numpy as np

from rac_benchmarks.demo import DATA

_SPLITS = {"train": ("train", 550), "test": ("t10k", 100)}


def main(folder: Path) -> None:
    arrays = {}
    for split, (prefix, per_class) in _SPLITS.items():
        images = gzip.decompress((folder / f"{prefix}-images-idx3-ubyte.gz").read_bytes())
        labels = gzip.decompress((folder / f"{prefix}-labels-idx1-ubyte.gz").read_bytes())
        pixels = np.frombuffer(images, np.uint8, offset=16).reshape(-1, 28, 28)
        classes = np.frombuffer(labels, np.uint8, offset=8)
        arrays[split] = np.stack([pixels[classes == label][:per_class] for label in range(10)])
    np.savez_compressed(DATA, train=arrays["train"], test=arrays["test"])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
