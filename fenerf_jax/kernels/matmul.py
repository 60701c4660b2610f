"""Matrix products with a stated operand precision and float32 results."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


def matmul(
    x: Float[Array, "rows inner"], kernel: Float[Array, "inner out"], precision: str = "float32"
) -> Float[Array, "rows out"]:
    """Returns `x @ kernel`. With "float32" nothing is rounded, even on a GPU or TPU."""
    if precision == "float32":
        return jnp.matmul(x, kernel, precision="highest")

    @jax.custom_vjp
    def multiply(x: Array, kernel: Array) -> Array:
        return _matmul_rounded(x, kernel, precision)

    def pull_back(operands: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
        # Cotangents would underflow in float16. bfloat16 has the range, so no loss scaling.
        x, kernel = operands
        x_cotangent = _matmul_rounded(cotangent, kernel.T, "bfloat16")
        return x_cotangent, _matmul_rounded(x.T, cotangent, "bfloat16")

    multiply.defvjp(lambda x, kernel: (multiply(x, kernel), (x, kernel)), pull_back)
    return multiply(x, kernel)


def _matmul_rounded(a: Array, b: Array, dtype: str) -> Array:
    return jnp.matmul(a.astype(dtype), b.astype(dtype), preferred_element_type=jnp.float32)
