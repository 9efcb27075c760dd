#!/usr/bin/env bash
# Runs the runtime's tests on Python 3.10 with NumPy 1 and no torch, and resolves the Jetson extras for Arm.
# Usage: tests/run_as_jetpack.sh PYTHON_WITH_THE_TOOLKIT
set -euo pipefail
toolkit=${1:?give the development environment\'s python}
cd "$(dirname "$0")/.."
export OMP_NUM_THREADS=1
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

PYENV_VERSION=3.10 python3.10 -m venv "$work/venv"
"$work/venv/bin/pip" install --quiet --no-compile --editable ".[jetpack6,onnxruntime]" "numpy<2" \
    tensorrt-cu12-bindings==10.3.0 hypothesis pytest

for target in jetpack6:3.10 jetpack7:3.12; do
    "$toolkit" -m pip download --quiet --dest "$work/wheels" --only-binary :all: --python-version "${target#*:}" \
        --platform manylinux2014_aarch64 --platform manylinux_2_24_aarch64 --platform manylinux_2_28_aarch64 \
        ".[${target%:*}]"
done
ls "$work"/wheels/cuda_bindings-12*cp310*aarch64* "$work"/wheels/cuda_bindings-13*cp312*aarch64*

# The toolkit trains the model and exports the bundle that the tests then reuse.
export RAC_TEST_WORK=${RAC_TEST_WORK:-$work/shared}
"$toolkit" -m pytest --quiet tests/runtime/test_classifier.py -k pytorch_s
"$work/venv/bin/pytest" --quiet tests/runtime -m "not gpu" -k "not (memory_stays_flat or cpp_example or mutated)"
