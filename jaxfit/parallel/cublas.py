"""NVIDIA's library of matrix products, made ready before JAX needs it.

It takes a tenth of a second to load. Its first product of each type then loads that type's kernels, which
takes a quarter of a second in all, and so longer than a small search. The whole process shares those kernels.
"""

import ctypes
import os
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from jaxfit.parallel import gpus

IN_WHEELS = "*/lib/libcublas.so.1[23]"  # for the versions of CUDA that JAX looks for
SIDE = 1024  # of the matrices; large enough to be given the kernels that a search gets
MATRIX_BYTES = 4 * SIDE**2

# The numbers by which CUDA's library_types.h and cublas_api.h know these.
FLOAT32, FLOAT16, BFLOAT16 = 0, 2, 14
IN_FLOAT32, IN_TENSOR_FLOAT32 = 68, 77
NOT_TRANSPOSED, ANY_ALGORITHM = 0, -1


class ProductType(NamedTuple):
    factors: int
    result: int
    arithmetic: int


PRODUCT_TYPES = (
    ProductType(FLOAT32, FLOAT32, IN_TENSOR_FLOAT32),  # the coefficients of `lowrank`
    ProductType(BFLOAT16, FLOAT32, IN_FLOAT32),  # its features
    ProductType(FLOAT16, FLOAT16, IN_FLOAT32),  # its numerators
    ProductType(FLOAT16, FLOAT32, IN_FLOAT32),  # its denominators
    ProductType(FLOAT32, FLOAT32, IN_FLOAT32),  # the refinement
)


def load() -> ctypes.CDLL | None:
    """The copy that JAX is going to take, if it is one from NVIDIA's wheels."""
    if (wheels := find_spec("nvidia")) and wheels.submodule_search_locations:
        for path in Path(wheels.submodule_search_locations[0]).glob(IN_WHEELS):
            ctypes.CDLL(None).dlopen(os.fsencode(path), os.RTLD_NOW)  # `CDLL` holds the interpreter's lock
            return ctypes.CDLL(str(path))
    return None


def warm_up(library: ctypes.CDLL) -> None:
    """Make one product of each type on the first GPU. A type that the card lacks only returns an error.

    The few megabytes are never freed, since freeing them would wait for all else that the GPU is doing.
    """
    handle = ctypes.c_void_p()
    if library.cublasCreate_v2(ctypes.byref(handle)):  # which also gives this thread the GPU's context
        return
    factor, result = gpus.allocate(MATRIX_BYTES), gpus.allocate(MATRIX_BYTES)
    if not (factor and result):
        return
    one, zero = (ctypes.byref(ctypes.c_float(value)) for value in (1, 0))
    for types in PRODUCT_TYPES:
        shapes = NOT_TRANSPOSED, NOT_TRANSPOSED, SIDE, SIDE, SIDE
        a, c = (factor, types.factors, SIDE), (result, types.result, SIDE)
        library.cublasGemmEx(handle, *shapes, one, *a, *a, zero, *c, types.arithmetic, ANY_ALGORITHM)
