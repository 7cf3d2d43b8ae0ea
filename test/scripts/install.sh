#!/usr/bin/env bash
# Installs the package into new environments outside the checkout, and uses it there.
#   dist: the wheel and the sdist.
#   ends: the wheel, a git URL and a clone, on the oldest torch and the newest that PyG imports on.
set -euo pipefail
root=$PWD
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
usual=$(python -c 'import torch; print(torch.__version__.split("+")[0])')

environment() {
  rm -rf "$work/env"
  python -m venv "$work/env"
  install "torch${1:+==$1}" 'setuptools>=77' ninja
}
install() { PATH="$work/env/bin:$PATH" pip install --quiet --disable-pip-version-check "$@"; }
use() { (cd "$work" && env/bin/python -I "$root/test/scripts/use_installed.py" "$@"); }
check() {
  echo "== pip install $*"
  install "$@"
  use
  "$work/env/bin/pip" uninstall --quiet --yes fused_ops
}

# The wheel is built from the sdist, so that it holds nothing that the sdist lacks.
python -m build --no-isolation --outdir "$work" > "$work/build.log" 2>&1 || { cat "$work/build.log"; exit 1; }
wheel=$(echo "$work"/*-abi3-*.whl)

if [ "$1" = dist ]; then
  environment "$usual"
  install "$wheel"
  use --without-extras
  install torch_geometric
  check "$wheel"
  check --no-build-isolation "$work"/*.tar.gz
  exit
fi

# The first builds against the environment's torch, and the second against one that pip fetches.
check_sources() {
  check --no-build-isolation "git+file://$root"
  rm -rf "$work/clone"
  git clone --quiet "$root" "$work/clone"
  check "$work/clone"
}

environment 2.11.0
check "$wheel" torch_geometric==2.5.3
check_sources

# The newest torch, which PyG may not support yet; then the extra must find a pair that works.
environment ''
echo "== the newest torch"
install "$wheel"
use --without-extras
check "${wheel}[pyg]"
check_sources
