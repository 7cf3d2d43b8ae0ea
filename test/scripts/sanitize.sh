#!/usr/bin/env bash
# Runs the kernels' tests under AddressSanitizer and UBSan, on each instruction set, in a copy of
# the tree. EXAMPLES is the budget of each property test.
set -euo pipefail
mkdir -p build/sanitize
cp -pR csrc fused_ops triton_ops test setup.py pyproject.toml README.md build/sanitize
cd build/sanitize
rm -f fused_ops/*.so
FUSED_OPS_BUILD_FLAGS='-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all' \
  python setup.py --quiet build_ext --inplace

# ASan must come first, and must find the C++ library to intercept exceptions.
runtime="$(c++ -print-file-name=libasan.so) $(c++ -print-file-name=libstdc++.so)"
# With use-after-return checks, GCC misaligns AVX-512 locals in ASan's own stack frames.
options=detect_leaks=0:detect_stack_use_after_return=0
sanitized() { LD_PRELOAD=$runtime ASAN_OPTIONS=$options PYTHONPATH=test python "$@"; }
available=$(sanitized -c '
import fused_ops, samples
assert "build/sanitize" in fused_ops.library_path()
print(*samples.CAPABILITIES)')
for capability in $available; do
  FUSED_OPS_CPU_CAPABILITY=$capability FUSED_OPS_TEST_EXAMPLES=${EXAMPLES:-40} \
    sanitized -m pytest -q --capture=sys -m 'kernel and not cuda'
done
