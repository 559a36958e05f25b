"""Builds the CPU kernels: a plain C library that ctypes loads, so it needs no Python or torch headers."""

import platform
from pathlib import Path

from setuptools import Extension, setup

SOURCES = Path("src/gateway/kernels/cpu/csrc")

kernels = Extension(
    "gateway.kernels.cpu._native",
    sources=sorted(map(str, SOURCES.glob("*.c"))),
    depends=sorted(map(str, SOURCES.glob("*.h"))),
    extra_compile_args=["-std=gnu11", "-O3", "-g0", "-fopenmp", "-fno-math-errno", "-fno-wrapv", "-fvisibility=hidden"],
    extra_link_args=["-fopenmp"],
    libraries=["m"],
    py_limited_api=True,
    optional=True,  # without a compiler, the package installs and serves on the torch reference
)

setup(ext_modules=[kernels] if platform.machine().lower() in ("x86_64", "amd64") else [])
