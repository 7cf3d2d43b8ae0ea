#!/usr/bin/env bash
# Installs the package into new environments outside the checkout, and uses it there.
#   dist: the wheel and the sdist.
#   all:  also from git, with build isolation, and the one wheel on the oldest and newest torch.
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

environment "$usual"
install "$wheel"
use --without-extras
install torch_geometric
check "$wheel"
check --no-build-isolation "$work"/*.tar.gz
[ "$1" = all ] || exit 0

check --no-build-isolation "git+file://$root"
git clone --quiet "$root" "$work/clone"
check "$work/clone"
environment 2.11.0
check "$wheel" torch_geometric==2.5.3

# The newest torch, which PyG may not support yet; then the extra must find a pair that works.
environment ''
echo "== the newest torch"
install "$wheel"
use --without-extras
check "${wheel}[pyg]"
