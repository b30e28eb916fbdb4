"""LAPACK's two-stage solver, which NumPy's own OpenBLAS has but NumPy does not call."""

import ctypes
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController

WIDE = 2048  # below this it gains nothing
COLUMN_MAJOR = 102
# As NumPy's wheels name it. The suffix says that its integers have 64 bits.
SYMBOLS = ("scipy_LAPACKE_dsyevd_2stage64_", "LAPACKE_dsyevd_2stage64_")


@cache
def _solver() -> Any:
    for library in ThreadpoolController().select(user_api="blas").lib_controllers:
        for symbol in SYMBOLS:
            if solver := getattr(library.dynlib, symbol, None):
                size, letter, pointer = ctypes.c_int64, ctypes.c_char, ctypes.c_void_p
                solver.argtypes = ctypes.c_int, letter, letter, size, pointer, size, pointer
                solver.restype = size
                return solver
    return None


def solve_wide(gram: NDArray[np.float64]) -> NDArray[np.float64] | None:
    """The ascending eigenvalues, or None where this solver is absent or would not be faster."""
    width = len(gram)
    if width < WIDE or not (solver := _solver()):
        return None
    work, values = np.array(gram, dtype=np.float64, order="C"), np.empty(width)
    failed = solver(COLUMN_MAJOR, b"N", b"L", width, work.ctypes.data, width, values.ctypes.data)
    return None if failed else values
