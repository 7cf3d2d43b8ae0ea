"""Builds csrc/ against the LibTorch stable ABI: one binary serves every supported torch."""

import os
import shlex
from pathlib import Path

from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CppExtension

COMPILE_FLAGS = [
    "-std=c++17",
    "-O3",
    "-g0",
    "-fvisibility=hidden",
    "-ffp-contract=off",  # a multiply-add is fused only where the source says so
    "-DTORCH_TARGET_VERSION=0x020b000000000000",  # 2.11
]
# For warnings and sanitizers; given to the compiler and the linker, after the flags above.
EXTRA_FLAGS = shlex.split(os.environ.get("FUSED_OPS_BUILD_FLAGS", ""))


def files(pattern: str) -> list[str]:
    return sorted(str(path) for path in Path("csrc").rglob(pattern))


setup(
    ext_modules=[
        CppExtension(
            "fused_ops._C",
            sources=files("*.cpp"),
            depends=files("*.h"),
            extra_compile_args=COMPILE_FLAGS + EXTRA_FLAGS,
            libraries=["dl"],
            extra_link_args=EXTRA_FLAGS,
            py_limited_api=True,
        )
    ],
    cmdclass={"build_ext": BuildExtension.with_options(use_ninja=True)},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
