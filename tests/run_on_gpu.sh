#!/usr/bin/env bash
# Runs the GPU tests and benchmarks/gpu_checks.py with this machine's own Python, torch and cuda-bindings.
# Usage: tests/run_on_gpu.sh OUTPUT_FOLDER [--data FOLDER --models FOLDER --work FOLDER] [--also RUN IMAGES]...
set -euo pipefail
mkdir -p "${1:?give an output folder}"
output=$(realpath "$1")
shift
cd "$(dirname "$0")/.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# A .pth file, because --system-site-packages would not see into another virtual environment.
python3 -m venv "$work/venv"
python3 -c 'import site; print("\n".join(site.getsitepackages()))' \
    >"$("$work/venv/bin/python" -c 'import site; print(site.getsitepackages()[0])')/machine.pth"
export PATH="$work/venv/bin:$PATH"
if [ -d wheelhouse ]; then export PIP_NO_INDEX=1 PIP_FIND_LINKS=$PWD/wheelhouse; fi
extras=$(python -c 'import onnxruntime' 2>/dev/null && echo toolkit || echo cpu)
pip install --quiet --editable ".[$extras]" pytest hypothesis nvidia-ml-py

status=0
pytest -m gpu 2>&1 | tee "$output/gpu-tests.txt" || status=1
rac-demo -o "$work/demo" --epochs 3 >/dev/null
# The stored run has the rac policy, whose parts overlap.
python benchmarks/gpu_checks.py -o "$output" "$@" \
    --also "$work/demo/run" "$work/demo/test" --also tests/stored/version1/run "$work/demo/test" || status=1
exit $status
