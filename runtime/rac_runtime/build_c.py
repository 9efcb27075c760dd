"""rac-build-c"""

import os
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from importlib.metadata import distributions
from pathlib import Path

import click

from rac_runtime.commands.base import PATH, command
from rac_runtime.embedding import ABI
from rac_runtime.errors import RacError
from rac_runtime.format.storage import check_place, write_file

_SOURCES = Path(__file__).parent / "c"
_HEADER, _LIBRARY = "include/rac.h", "lib/librac.so"
_PKG_CONFIG_FILE, _CMAKE_FILE = "lib/pkgconfig/rac.pc", "lib/cmake/rac/rac-config.cmake"
_MARK = b"The C API of rac-edge"
_MARKS = {_HEADER: _MARK, _LIBRARY: b"rac-edge does not load", _PKG_CONFIG_FILE: _MARK, _CMAKE_FILE: _MARK}
# Both find the library from their own place, so the folder may move.
_PKG_CONFIG = """\
prefix=${{pcfiledir}}/../..

Name: rac
Description: The C API of rac-edge
Version: {version}
Cflags: -I${{prefix}}/include
Libs: -L${{prefix}}/lib -Wl,-rpath,${{prefix}}/lib -lrac
"""
_CMAKE = """\
# The C API of rac-edge {version}.
if(NOT TARGET rac::rac)
  get_filename_component(_rac_prefix "${{CMAKE_CURRENT_LIST_DIR}}/../../.." ABSOLUTE)
  add_library(rac::rac SHARED IMPORTED)
  set_target_properties(rac::rac PROPERTIES
    IMPORTED_LOCATION "${{_rac_prefix}}/lib/librac.so"
    INTERFACE_INCLUDE_DIRECTORIES "${{_rac_prefix}}/include")
endif()
"""


@command
@click.option("-o", "--output", type=PATH, required=True, help="The prefix, which gets include/ and lib/.")
def main(output: Path) -> None:
    """Build the C library for this Python environment, with files for CMake and pkg-config.

    CC and CFLAGS choose the compiler and its options.
    """
    for name, mark in _MARKS.items():
        check_place(path := output / name)
        if path.exists() and not (path.is_file() and mark in path.read_bytes()):
            raise RacError(
                f"{path} exists and rac-build-c did not write it: choose another output, or remove it"
            )
    # A checkout on the path has metadata too, but no RECORD.
    installed = max(distributions(name="rac-edge"), key=lambda found: bool(found.read_text("RECORD")))
    files = {
        _HEADER: (_SOURCES / "rac.h").read_bytes(),
        _LIBRARY: _compiled(Path(str(installed.locate_file(""))).resolve()),
        _PKG_CONFIG_FILE: _PKG_CONFIG.format(version=installed.version).encode(),
        _CMAKE_FILE: _CMAKE.format(version=installed.version).encode(),
    }
    for name, content in files.items():
        write_file(output / name, content)
    prefix = shlex.quote(str(output.resolve()))
    click.echo(f"Wrote {output}")
    click.echo(f"CMake:       -DCMAKE_PREFIX_PATH={prefix}, then find_package(rac) and rac::rac")
    click.echo(f"pkg-config:  PKG_CONFIG_PATH={prefix}/lib/pkgconfig pkg-config --cflags --libs rac")


def _compiled(site: Path) -> bytes:
    if sys.platform != "linux":
        raise RacError("the C library builds on Linux only")
    headers = Path(sysconfig.get_path("include"))
    library = Path(
        sysconfig.get_config_var("LIBDIR"), f"libpython{sysconfig.get_config_var('LDVERSION')}.so.1.0"
    )
    for needed in (headers / "Python.h", library):
        if not needed.is_file():
            raise RacError(
                f"there is no {needed}: install python3-dev, or use a Python with a shared library"
            )
    texts = {"RAC_PYTHON": sys.executable, "RAC_LIBPYTHON": str(library), "RAC_SITE": str(site)}
    with tempfile.TemporaryDirectory() as folder:
        line = [
            *shlex.split(os.environ.get("CC", "cc")),
            *("-O2", "-shared", "-fPIC", "-pthread", f"-I{headers}", f"-DRAC_ABI={ABI}"),
            *(f"-D{name}={_c_string(value)}" for name, value in texts.items()),
            *shlex.split(os.environ.get("CFLAGS", "")),
            *(str(_SOURCES / "rac.c"), str(library), "-ldl", "-o", f"{folder}/librac.so"),
            *("-Wl,-soname,librac.so", "-Wl,-z,nodelete", "-Xlinker", f"-rpath={library.parent}"),
        ]
        try:
            built = subprocess.run(line, capture_output=True, text=True, errors="replace")
        except FileNotFoundError as error:
            raise RacError(f"there is no C compiler {line[0]}: install one, or name it in CC") from error
        if built.returncode:
            causes = (text for text in built.stderr.splitlines() if "error" in text.lower())
            raise RacError(f"{line[0]} cannot build the library: {next(causes, built.stderr.strip())}")
        return Path(folder, "librac.so").read_bytes()


def _c_string(path: str) -> str:
    return '"' + "".join(f"\\{byte:03o}" for byte in os.fsencode(path)) + '"'
