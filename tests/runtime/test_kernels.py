import runpy
import shutil
import subprocess
from importlib.metadata import distributions
from pathlib import Path

import pytest

from rac_runtime.execute.gpu import kernels

SOURCES = sorted(Path(kernels.__file__).parent.glob("*.cu"))
NAMES = [source.stem for source in SOURCES]


@pytest.mark.parametrize("source", SOURCES, ids=NAMES)
def test_the_ptx_that_ships_is_what_the_source_compiles_to(source, request):
    if not any(d.version == "12.0.140" for d in distributions(name="nvidia-cuda-nvrtc-cu12")):
        pytest.skip("NVRTC 12.0 is not installed")
    to_ptx = runpy.run_path(str(request.config.rootpath / "runtime" / "compile_kernels.py"))["to_ptx"]
    assert to_ptx(source) == source.with_suffix(".ptx").read_bytes(), "run `make kernels`"


@pytest.mark.skipif(not shutil.which("ptxas"), reason="the CUDA toolkit is not installed")
@pytest.mark.parametrize("source", SOURCES, ids=NAMES)
@pytest.mark.parametrize("gpu", ["sm_75", "sm_87", "sm_90"])
def test_nvidia_s_assembler_takes_the_ptx(source, gpu, tmp_path):
    subprocess.run(["ptxas", "-arch", gpu, source.with_suffix(".ptx"), "-o", tmp_path / "cubin"], check=True)
    assert (tmp_path / "cubin").read_bytes().startswith(b"\x7fELF")
