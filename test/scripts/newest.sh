#!/usr/bin/env bash
# Runs the tests of `capture` on the newest torch that PyG imports on, with the library as built.
set -euo pipefail
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

python -m venv "$work"
"$work/bin/pip" install --quiet --disable-pip-version-check \
  'torch<2.16' torch_geometric expecttest hypothesis pytest pytest-xdist
"$work/bin/python" -c 'import torch; print("== torch", torch.__version__)'
OMP_NUM_THREADS=1 "$work/bin/python" -m pytest -q -n auto --maxprocesses 8 --dist worksteal \
  test/replay test/test_private_*.py
