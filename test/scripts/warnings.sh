#!/usr/bin/env bash
# Compiles csrc/ with the given compiler, and fails on any warning.
set -euo pipefail
torch=$(python -c 'from torch.utils.cpp_extension import include_paths; print(include_paths()[0])')
find csrc -name '*.cpp' -print0 | xargs -0 -n 1 -P "$(nproc)" "$1" -std=c++17 -O2 -c -o /dev/null \
  -fvisibility=hidden -Wall -Wextra -Werror -DTORCH_TARGET_VERSION=0x020b000000000000 -isystem "$torch"
