"""Convolutions of an odd size, with symmetric zero padding, natively and as matrix products.

XLA's CPU convolution is slow to differentiate twice and inside loops, so a CPU uses the products.
A 1x1 convolution is a product on every platform.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float


def _make_vandermonde(count: int) -> np.ndarray:
    """Returns the matrix that evaluates a polynomial of `count` terms at 5 points and infinity."""
    points = [0, 2 / 3, -2 / 3, 3 / 2, -3 / 2]  # These lose less precision than the usual 1 and 2.
    return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])


# Winograd's F(4x4, 3x3): a correlation is the transpose of a product of polynomials.
_INPUT_TRANSFORM = np.linalg.inv(_make_vandermonde(6)).T
_KERNEL_TRANSFORM = _make_vandermonde(3)
_OUTPUT_TRANSFORM = _make_vandermonde(4).T

# With fewer channels or pixels, the transforms cost more than they save.
_MIN_WINOGRAD_CHANNELS, _MIN_WINOGRAD_PIXELS = 32, 256


def convolve(
    x: Float[Array, "B res res inner"],
    kernel: Float[Array, "size size inner out"],
    stride: int,
    native: bool,
) -> Float[Array, "B new new out"]:
    """Returns the correlation of `x` with `kernel`. `native` selects XLA's own convolution."""
    size = len(kernel)
    precision = "highest" if x.dtype == jnp.float32 else None
    if size == 1:
        x = x[:, ::stride, ::stride]
        if native and stride > 1:  # XLA's GPU compiler aborts on a strided slice in a matmul.
            x = jax.lax.optimization_barrier(x)
        return jnp.matmul(x, kernel[0, 0], precision=precision)
    if native:
        strides, padding = (stride, stride), [(size // 2,) * 2] * 2
        layout = ("NHWC", "HWIO", "NHWC")
        return jax.lax.conv_general_dilated(
            x, kernel, strides, padding, dimension_numbers=layout, precision=precision
        )
    batch, resolution, _, channels = x.shape
    padded = jnp.pad(x, ((0, 0), (size // 2,) * 2, (size // 2,) * 2, (0, 0)))
    is_large = channels >= _MIN_WINOGRAD_CHANNELS and batch * resolution**2 >= _MIN_WINOGRAD_PIXELS
    if (size, stride) == (3, 1) and resolution % 4 == 0 and is_large and x.dtype == jnp.float32:
        return _convolve_winograd(padded, kernel)
    patches = jnp.concatenate(extract_windows(padded, size, stride), -1)
    out = patches.reshape(-1, patches.shape[-1]) @ kernel.reshape(patches.shape[-1], -1)
    return out.reshape(*patches.shape[:3], -1)


def extract_windows(padded: Array, size: int, stride: int) -> list[Array]:
    """Returns one shifted, strided view of the image for each position in a square window."""
    batch, padded_size, _, channels = padded.shape
    resolution = padded_size - size + 1
    return [
        jax.lax.slice(
            padded,
            (0, i, j, 0),
            (batch, i + resolution, j + resolution, channels),
            (1, stride, stride, 1),
        )
        for i, j in np.ndindex(size, size)
    ]


def _convolve_winograd(padded: Array, kernel: Array) -> Array:
    """Takes 36 multiplications for each 4x4 tile instead of 144, in the gradients too."""

    def apply_transform(matrix: np.ndarray, x: Array) -> Array:
        both_axes = jnp.asarray(np.kron(matrix, matrix), x.dtype)
        return both_axes @ x.reshape(both_axes.shape[1], -1)

    batch, padded_size, _, channels = padded.shape
    tiles = (padded_size - 2) // 4
    i, j, image, row, column = jnp.indices((6, 6, batch, tiles, tiles), sparse=True)
    pixel = (image * padded_size + 4 * row + i) * padded_size + 4 * column + j
    patches = padded.reshape(-1, channels).at[pixel.ravel()].get(mode="promise_in_bounds")
    input_tiles = apply_transform(_INPUT_TRANSFORM, patches).reshape(36, -1, channels)
    kernel_tiles = apply_transform(_KERNEL_TRANSFORM, kernel).reshape(36, channels, -1)
    out = apply_transform(_OUTPUT_TRANSFORM, input_tiles @ kernel_tiles).reshape(
        4, 4, batch, tiles, tiles, -1
    )
    return out.transpose(2, 3, 0, 4, 1, 5).reshape(batch, 4 * tiles, 4 * tiles, -1)
