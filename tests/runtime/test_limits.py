"""Input past a limit is refused with a second of processor time, and little memory, to do it in."""

import json
import os
import shutil
import struct
import subprocess
import sys
import zipfile
import zlib

import pytest

from tests.support import STORED, rewrite

BUNDLE = STORED / "version4" / "bundle"
# The caps start from what the imports took. Processor time does not depend on how busy the machine is.
CAPPED = """
import resource, signal, sys
import bs4, onnxruntime
from rac_benchmarks.bench.cli import main as bench
from rac_runtime.cli import main as run
used = int(open("/proc/self/statm").read().split()[5]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_DATA, (used + (256 << 20),) * 2)
signal.setitimer(signal.ITIMER_PROF, 1)
{"run": run, "bench": bench}[sys.argv.pop(1)]()
"""


def huge_photo(folder):
    def chunk(kind, content):
        return (
            struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))
        )

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 17_000, 17_000, 8, 2, 0, 0, 0))
    (folder / "huge.png").write_bytes(
        b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(bytes(999)))
    )
    return "run", BUNDLE, folder / "huge.png", "--threads", 1


def huge_file(name):
    def make(folder):
        os.truncate(shutil.copytree(BUNDLE, folder / "bundle") / name, 4 << 30)
        return "run", folder / "bundle", folder

    return make


def changed_manifest(change):
    def make(folder):
        manifest = json.loads((shutil.copytree(BUNDLE, folder / "bundle") / "manifest.json").read_text())
        change(manifest)
        rewrite(folder / "bundle", "manifest.json", json.dumps(manifest).encode())
        return "run", folder / "bundle", folder

    return make


def huge_tensor(manifest):
    tensors = manifest["plan"]["tensors"]
    tensors[next(name for name in tensors if name.endswith("_logits"))]["shape"] = [1 << 40]


def many_folders(folder):
    for number in range(10_001):
        (folder / str(number)).mkdir()
    return "bench", BUNDLE, "--data", folder


def huge_table(folder):
    (folder / "t.csv").touch()
    os.truncate(folder / "t.csv", 4 << 30)
    return "bench", BUNDLE, "--data", folder / "t.csv"


def huge_arrays(folder):
    with zipfile.ZipFile(folder / "a.npz", "w") as archive:
        archive.writestr("images.npy", b"")
        archive.getinfo("images.npy").file_size = 1 << 40
    return "bench", BUNDLE, "--data", folder / "a.npz"


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (huge_photo, "limit of 256 megapixels"),
        (lambda folder: ("run", BUNDLE, folder, "--batch", 4097), "1<=x<=4096"),
        (huge_file("manifest.json"), "manifest.json is over the limit of 16 MB"),
        (huge_file("index.json"), "index.json is over the limit of 16 MB"),
        (changed_manifest(lambda m: m.update(classes=["a"] * 10_001)), "length <= 10000"),
        (changed_manifest(huge_tensor), "the limit is 64 GB"),
        (many_folders, "10,001 classes, and the limit is 10,000"),
        (huge_table, "limit of 512 MB"),
        (huge_arrays, "over 16 GB"),
    ],
)
def test_input_past_a_limit_is_refused_at_once(tmp_path, make, cause):
    line = [sys.executable, "-c", CAPPED, *map(str, make(tmp_path))]
    result = subprocess.run(
        line, capture_output=True, text=True, env=os.environ | {"ORT_DISABLE_TELEMETRY": "1"}
    )
    assert result.returncode in (1, 2), result.stderr
    (message,) = result.stderr.splitlines()
    assert cause in message
