"""Trilinear rotation by a GPU's texture units, callable inside jit. The package's only use of CuPy."""

from collections.abc import Sequence
from functools import cache
from types import ModuleType
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

from jaxfit.errors import InputError
from jaxfit.runtime import devices, threads

if TYPE_CHECKING:
    import cupy
    from jax.experimental.buffer_callback import Buffer, ExecutionContext

THREADS = 256
_SOURCE = """
extern "C" __global__ void rotate(
    const cudaTextureObject_t* texture, const float* rotations, int side, int count, float* turned
) {
    int voxels = side * side * side, index = blockIdx.x * blockDim.x + threadIdx.x;
    if (index >= voxels) return;
    float half = (side - 1) / 2.0f;
    float x = index % side - half, y = index / side % side - half, z = index / (side * side) - half;
    float centre = half + 0.5f;  // a texel's value lies at its middle
    for (int n = blockIdx.y; n < count; n += gridDim.y) {
        const float* r = rotations + 9 * n;
        turned[(size_t)n * voxels + index] = tex3D<float>(
            *texture,
            r[0] * x + r[3] * y + r[6] * z + centre,
            r[1] * x + r[4] * y + r[7] * z + centre,
            r[2] * x + r[5] * y + r[8] * z + centre);
    }
}
"""


def require_cupy() -> ModuleType:
    if not devices.on_gpu():
        raise InputError(
            "texture rotation needs an NVIDIA GPU and JAX sees none; use --rotation texture-model"
        )
    try:
        with threads.importing:
            import cupy
    except ImportError:
        raise InputError(
            "texture rotation needs CuPy; install jaxfit-em[texture-cuda13] or [texture-cuda12]"
        ) from None
    return cupy


class Textures:
    """Cubes bound to textures on every local GPU. `handles` is valid for as long as this object lives."""

    def __init__(self, cubes: Sequence[np.ndarray]) -> None:
        cupy = require_cupy()
        ordinals = [device.local_hardware_id for device in jax.local_devices()]
        self._objects = []
        handles = np.zeros((max(ordinals) + 1, len(cubes)), np.uint64)
        for ordinal in ordinals:
            with cupy.cuda.Device(ordinal):
                for index, cube in enumerate(cubes):
                    self._objects.append(_bind(cupy.cuda, cube))
                    handles[ordinal, index] = self._objects[-1].ptr
        # Handles travel as data, so one compiled program serves every template.
        self.handles = handles[..., None].view(np.uint32)


def _bind(cuda: ModuleType, cube_zyx: np.ndarray) -> "cupy.cuda.texture.TextureObject":
    channel = cuda.texture.ChannelFormatDescriptor(32, 0, 0, 0, cuda.runtime.cudaChannelFormatKindFloat)
    array = cuda.texture.CUDAarray(channel, *cube_zyx.shape[::-1])
    array.copy_from(np.ascontiguousarray(cube_zyx, np.float32))
    return cuda.texture.TextureObject(
        cuda.texture.ResourceDescriptor(cuda.runtime.cudaResourceTypeArray, cuArr=array),
        cuda.texture.TextureDescriptor(
            (cuda.runtime.cudaAddressModeBorder,) * 3,
            cuda.runtime.cudaFilterModeLinear,
            cuda.runtime.cudaReadModeElementType,
        ),
    )


def rotate_cubes(handles: jax.Array, rotations: jax.Array, side: int) -> tuple[jax.Array, ...]:
    """Each cube under each rotation (..., 3, 3), flat: one (..., side³) array a cube.

    Under `vmap` it is still one launch for each cube. It has no gradient.
    """
    from jax.experimental.buffer_callback import buffer_callback

    turned = jax.ShapeDtypeStruct((*rotations.shape[:-2], side**3), jnp.float32)
    return buffer_callback(_launch, (turned,) * handles.shape[1], vmap_method="expand_dims")(
        handles, rotations
    )


class _ForeignStream:
    def __init__(self, pointer: int) -> None:
        self.pointer = pointer

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.pointer


def _launch(context: "ExecutionContext", outputs: Sequence["Buffer"], *inputs: "Buffer") -> None:
    import cupy

    handles, rotations = map(cupy.asarray, inputs)
    with rotations.device as device, cupy.cuda.Stream.from_external(_ForeignStream(context.stream)):
        own_handles = handles.reshape(handles.shape[-3:])[device.id]  # vmap adds an axis of length 1
        for handle, output in zip(own_handles, map(cupy.asarray, outputs), strict=True):
            count, voxels = rotations.size // 9, output.shape[-1]
            arguments = handle, rotations, np.int32(round(voxels ** (1 / 3))), np.int32(count), output
            _kernel()((-(-voxels // THREADS), min(count, 65535)), (THREADS,), arguments)


@cache
def _kernel() -> "cupy.RawKernel":
    import cupy

    return cupy.RawKernel(_SOURCE, "rotate")
