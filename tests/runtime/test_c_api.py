"""The library as `rac-build-c` builds it, called from C and C++ programs and from a host that runs Python."""

import ctypes
import io
import json
import os
import shlex
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from rac_benchmarks.bench.machine import installed_cpu_engines
from rac_runtime import Classifier, Result
from rac_runtime.build_c import main as build
from tests.support import STORED, error_of, rewrite, succeeds

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and cc"
)

EXAMPLES = Path(__file__).parents[2] / "examples"
STRICT = ["-Wall", "-Wextra", "-Werror"]
SANITIZERS = ["-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
BUNDLE = STORED / "version4" / "bundle"
# Nothing points to the virtual environment. Python and its libraries keep memory until the process ends.
BARE = {
    "PYTHONPATH": "/nowhere",
    "PYTHONHOME": "/nowhere",
    "LANG": "C.UTF-8",
    "ASAN_OPTIONS": "detect_leaks=0",
}


def built(prefix, flags):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CFLAGS", shlex.join(STRICT + flags))
        succeeds(build, "-o", prefix)
    return prefix


def compiled(prefix, source, flags=()):
    found = subprocess.check_output(
        ["pkg-config", "--cflags", "--libs", prefix / "lib/pkgconfig/rac.pc"], text=True
    )
    program = prefix / source.stem
    subprocess.run(
        ["cc", *STRICT, "-pthread", source, *shlex.split(found), *flags, "-o", program], check=True
    )
    return program


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    return built(tmp_path_factory.mktemp("c"), [])


@pytest.fixture(scope="module")
def hosts(prefix, tmp_path_factory):
    source, sanitized = Path(__file__).with_name("host.c"), built(tmp_path_factory.mktemp("c"), SANITIZERS)
    # The sanitizer must find C++'s exceptions at start-up, and engines bring them in only later.
    flags = [*SANITIZERS, "-Wl,--no-as-needed", "-lstdc++"]
    return {"plain": compiled(prefix, source), "sanitized": compiled(sanitized, source, flags)}


@pytest.fixture
def host(hosts, images, tmp_path):
    images.tofile(tmp_path / "images.rgb")

    def run(mode, *more, bundle=BUNDLE, kind="sanitized"):
        line = [hosts[kind], mode, bundle, tmp_path / "images.rgb", *map(str, (16, *more))]
        # The sanitizer's dlopen forgets where ONNX Runtime keeps its own libraries.
        engine = {"LD_LIBRARY_PATH": str(Path(find_spec("onnxruntime").origin).with_name("capi"))}
        result = subprocess.run(
            line,
            capture_output=True,
            text=True,
            env=BARE | engine if kind == "sanitized" else BARE,
            cwd=tmp_path,
            timeout=300,
        )
        assert (result.returncode, result.stderr) == (0, ""), result.stdout
        return result.stdout

    return run


def one_by_one(classifier, images, **options):
    return Result.join([classifier.classify(image, **options) for image in images])


def with_engine(engine, folder):
    manifest = json.loads((shutil.copytree(BUNDLE, folder) / "manifest.json").read_text())
    rewrite(folder, "manifest.json", json.dumps(manifest | {"engine": engine}).encode())
    return folder


@pytest.mark.parametrize("engine", installed_cpu_engines())
@pytest.mark.parametrize("mode", ["single", "batch", "threads"])
def test_c_gives_python_s_results_exactly(host, images, tmp_path, mode, engine):
    bundle = with_engine(engine, tmp_path / "пакет")
    with Classifier(bundle, threads=1) as classifier:
        expected = classifier.classify(images) if mode == "batch" else one_by_one(classifier, images)
    # OpenVINO loads its plugins in a way that the sanitizer forbids.
    output = host(mode, bundle=bundle, kind="sanitized" if engine == "onnx" else "plain")
    rows = np.loadtxt(io.StringIO(output), np.float32).reshape(-1, len(images), 4)
    assert len(rows) == (4 if mode == "threads" else 1)
    assert (rows == np.column_stack(expected)).all()


def test_counters_and_names_are_python_s(host, images):
    with Classifier(BUNDLE, threads=1, point="careful") as classifier:
        one_by_one(classifier, images)
        counters = classifier.counters()
    name, *figures = host("counters").split()
    exits = np.column_stack([counters.exits, counters.calibrated.exits]).ravel()
    expected = [
        1000,
        1000,
        counters.no_decisions,
        counters.calibrated.no_decision,
        len(counters.exits),
        *exits,
        1,
        0,
    ]
    assert (name, list(map(float, figures))) == (classifier.classes[-1], pytest.approx(expected))


def test_each_mistake_gives_a_status_and_a_line(host):
    expected = [
        r"3 there is no folder no\nwhere",
        *(
            "1 bundle must not be null",
            "1 handle must not be null",
            "1 the device must",
            "1 the batch size must",
        ),
        *["1 frames and results must not be null"] * 3,
        "1 a frame cannot lie at address 0x0",
        *["1 a frame has from 1 pixel"] * 3,
        "1 this frame takes 47952 bytes, and its buffer has 768",
        *["1 a stride must be"] * 3,
        *(
            "1 the pixel format must",
            "1 these images are on a GPU",
            "1 there is no operating point",
            "1 point must",
        ),
        *(
            "3 there is no folder nowhere",
            "1 the label must be from 0 to 9, not -1",
            "1 name must",
            "1 count must",
        ),
        *("1 counters must", "2 handle 0 is closed", "2 handle 2 is closed", "2 handle 2 is closed"),
    ]
    lines = host("errors").splitlines()
    assert [line[: len(start)] for line, start in zip(lines, expected, strict=True)] == expected


def test_a_warning_is_handed_over_and_not_printed(host, tmp_path):
    manifest = json.loads((shutil.copytree(BUNDLE, tmp_path / "half") / "manifest.json").read_text())
    rewrite(tmp_path / "half", "manifest.json", json.dumps(manifest | {"precision": "fp16"}).encode())
    assert "may compute this fp16 bundle in fp32" in host("warning", bundle=tmp_path / "half")


def test_threads_may_be_cancelled(host):
    assert host("cancel", kind="plain") == "joined\n"


def test_memory_stays_flat_over_calls_opens_and_threads(host):
    kilobytes = list(map(int, host("soak", 30_000, 100, kind="plain").split()))
    assert kilobytes[-1] - kilobytes[4] < 1000


class Frame(ctypes.Structure):
    _fields_ = (("data", ctypes.c_char_p), ("size", ctypes.c_size_t), ("sizes", ctypes.c_int32 * 10))


@pytest.mark.parametrize("loader", [ctypes.CDLL, ctypes.PyDLL])
def test_a_host_that_runs_python_may_hold_the_gil_or_not(prefix, images, loader):
    rac, handle, result = loader(prefix / "lib/librac.so"), ctypes.c_uint64(), (ctypes.c_int32 * 4)()
    assert rac.rac_open(bytes(BUNDLE), None, ctypes.byref(handle)) == 0
    with Classifier(BUNDLE) as classifier:
        for image in images[:20]:
            assert rac.rac_classify(handle, ctypes.byref(Frame(image.tobytes(), 0, (16, 16))), result) == 0
            assert result[0] == classifier.classify(image).label[0]
    assert (rac.rac_close(handle), rac.rac_close(handle)) == (0, 2)


def test_a_host_s_python_without_our_packages_finds_them(prefix):
    script = "import ctypes as c, sys; rac, handle = c.CDLL(sys.argv[1]), c.byref(c.c_uint64())\n"
    script += "sys.exit(rac.rac_open(sys.argv[2].encode(), None, handle))"
    line = [Path(sys.executable).resolve(), "-I", "-c", script, prefix / "lib/librac.so", BUNDLE]
    subprocess.run(line, check=True)


EXITS_ON_A_SIGNAL = """
import ctypes, signal, sys
from rac_runtime import Classifier
signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
Classifier.__init__ = lambda *_, **__: signal.raise_signal(signal.SIGTERM)
ctypes.CDLL(sys.argv[1]).rac_open(b"bundle", None, ctypes.byref(ctypes.c_uint64()))
for _ in range(1000):
    pass
"""


def test_a_python_host_s_signal_handler_still_ends_it(prefix):
    assert subprocess.run([sys.executable, "-c", EXITS_ON_A_SIGNAL, prefix / "lib/librac.so"]).returncode == 7


PLUGIN_HOST = """
#include <dlfcn.h>
#include <stdio.h>
int main(int count, char **words) {
    unsigned long handle;
    void *library = dlopen(words[count - 2], RTLD_NOW | RTLD_LOCAL);
    int (*open)(char *, void *, void *) = dlsym(library, "rac_open");
    char *(*last_error)(void) = dlsym(library, "rac_last_error");
    int status = open(words[count - 1], NULL, &handle);
    printf("%d %s", status, last_error());
}
"""


def test_a_plugin_host_loads_it_locally_and_hears_of_a_lost_environment(prefix, tmp_path, monkeypatch):
    subprocess.run(
        ["cc", "-x", "c", "-", "-ldl", "-o", tmp_path / "host"], input=PLUGIN_HOST, text=True, check=True
    )
    monkeypatch.setattr(sys, "executable", str(tmp_path / 'a "removed" environment/bin/python'))
    for place, expected in (
        (prefix, "0 "),
        (built(tmp_path, []), f"4 Python cannot start: {sys.executable} is gone"),
    ):
        line = [tmp_path / "host", place / "lib/librac.so", BUNDLE]
        assert subprocess.check_output(line, text=True, env=BARE).startswith(expected)


def test_building_replaces_only_its_own_files(prefix, tmp_path, monkeypatch):
    built(shutil.copytree(prefix, tmp_path / "again"), [])
    (tmp_path / "include").mkdir()
    (tmp_path / "include/rac.h").write_text("mine")
    assert "did not write it" in error_of(build, "-o", tmp_path)
    monkeypatch.setenv("CC", "no-such-compiler")
    assert "no C compiler" in error_of(build, "-o", tmp_path / "new")


def answers(images, **options):
    with Classifier(BUNDLE) as classifier:
        result = one_by_one(classifier, images, **options)
        return np.where(result.decided, np.take(classifier.classes, result.label), "no decision").tolist()


@pytest.fixture(scope="module")
def frames(images):
    """Tinted, so that the order of the channels matters."""
    return np.stack([Image.fromarray(image).resize((64, 48)) for image in images[:40]]) // np.uint8([1, 1, 2])


def test_the_c_example(prefix, frames, tmp_path):
    paths = [tmp_path / f"{number}.ppm" for number in range(len(frames))]
    for frame, path in zip(frames, paths, strict=True):
        Image.fromarray(frame).save(path)
    output = subprocess.check_output([compiled(prefix, EXAMPLES / "c/classify.c"), BUNDLE, *paths], text=True)
    assert [line.split("\t")[1] for line in output.splitlines()] == answers(frames)


@pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")
def test_the_cpp_example(prefix, frames, tmp_path):
    settings = [f"-DCMAKE_PREFIX_PATH={prefix}", f"-DCMAKE_CXX_FLAGS={' '.join(STRICT)}"]
    subprocess.run(["cmake", "-S", EXAMPLES / "cpp", "-B", tmp_path, *settings], check=True)
    subprocess.run(["cmake", "--build", tmp_path], check=True)
    cameras = [tmp_path / f"{number}.bgr" for number in range(4)]
    for own, path in zip(np.split(frames, 4), cameras, strict=True):
        own[..., ::-1].tofile(path)
    output = subprocess.check_output([tmp_path / "cameras", BUNDLE, "64", "48", *cameras], text=True)
    assert [line.split("\t")[1] for line in output.splitlines()] == answers(frames)


def test_the_video_example(frames, tmp_path):
    cv2 = pytest.importorskip("cv2")
    video = cv2.VideoWriter(os.fspath(tmp_path / "video.avi"), cv2.VideoWriter_fourcc(*"FFV1"), 30, (64, 48))
    for frame in frames:
        video.write(frame[..., ::-1].copy())
    video.release()
    output = subprocess.check_output(
        [sys.executable, EXAMPLES / "video.py", BUNDLE, tmp_path / "video.avi"], text=True
    )
    assert [line.split("\t")[1] for line in output.splitlines()] == answers(frames)


def test_the_video_example_says_how_it_is_used():
    pytest.importorskip("cv2")
    result = subprocess.run([sys.executable, EXAMPLES / "video.py"], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (1, "Usage: python video.py BUNDLE VIDEO\n")
