"""Keeps numerical libraries to the calling thread. No fork handler told them that the others are gone."""

from __future__ import annotations

import ctypes
import os
import re
import sys
from typing import Any

POOLED = re.compile(rb"/\S*lib[^/\s]*(?:omp|openblas|mkl_rt|torch_cpu)[^/\s]*\.so\S*$", re.MULTILINE)
# Wheels rename OpenBLAS's symbols.
SETTERS = (
    "omp_set_num_threads",
    "MKL_Set_Num_Threads",
    "openblas_set_num_threads",
    "openblas_set_num_threads64_",
    "scipy_openblas_set_num_threads",
    "scipy_openblas_set_num_threads64_",
)


def use_one_thread() -> None:
    torch: Any = sys.modules["torch"]
    # It applies its own count at its first use. `set_num_threads` would join threads that are gone.
    torch.get_num_threads()
    with open("/proc/self/maps", "rb") as table:
        paths = set(POOLED.findall(table.read()))
    for path in paths:
        try:
            library = ctypes.CDLL(os.fsdecode(path), os.RTLD_NOLOAD)
        except OSError:
            continue
        for name in SETTERS:
            if setter := getattr(library, name, None):
                setter(1)
