#!/usr/bin/env bash
# Cross-compiles the loops, which need no torch headers.
set -euo pipefail
for source in csrc/cpu/*.cpp; do
  aarch64-linux-gnu-g++ -std=c++17 -O2 -Wall -Wextra -Werror -c "$source" -o /dev/null
done
