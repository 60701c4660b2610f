"""The Adam loop that inversion and mask editing have in common."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np
import optax
from jaxtyping import Array

MAX_STEPS = 100_000

_ADAM = optax.scale_by_adam(b1=0.9, b2=0.99)
_WARMUP_STEPS = 8
_GOLDEN_RATIO_CONJUGATE = 0.6180339887  # Its multiples modulo 1 cover [0, 1) evenly.


def get_backward_fraction(samples: int) -> float:
    """Returns the fraction of an image's `samples` to differentiate, about as in training."""
    return min(0.25, 32 / samples**0.5)


def run_optimization(
    step: Callable[..., tuple[Any, Any]], variables: Any, steps: int
) -> Iterator[Any]:
    """Yields the variables after each step.

    The learning rate warms up, stays constant, and decays linearly over the last two thirds.

    Args:
        step: Takes (learning_rate_scale, sampling_offset, variables, optimizer_state) and returns
            the last two, updated by `apply_adam_step`.
        variables: The pytree of initial values.
    """
    # NumPy zeros, because calling `_ADAM.init` would compile a program for each shape.
    state_shapes = jax.eval_shape(_ADAM.init, variables)
    optimizer_state = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), state_shapes)
    for index in range(steps):
        learning_rate_scale = min((index + 1) / _WARMUP_STEPS, 1, 1.5 * (1 - index / steps))
        sampling_offset = index * _GOLDEN_RATIO_CONJUGATE % 1
        variables, optimizer_state = step(
            np.float32(learning_rate_scale), np.float32(sampling_offset), variables, optimizer_state
        )
        yield variables


def run_to_completion[T](results: Iterable[T], progress: Callable[[T], None] | None) -> T:
    """Returns the last of `results`, which must not be empty, and calls `progress` on each."""
    for result in results:
        if progress:
            progress(result)
    return result


def apply_adam_step(
    compute_loss: Callable[[Any], Array],
    learning_rates: Any,
    learning_rate_scale: Array,
    variables: Any,
    optimizer_state: Any,
) -> tuple[Any, Any]:
    """Returns (variables, optimizer_state) after one step of Adam.

    Args:
        learning_rates: A pytree prefix of `variables`.
    """
    updates, optimizer_state = _ADAM.update(jax.grad(compute_loss)(variables), optimizer_state)

    def apply_update(learning_rate: Any, subtree: Any, update: Any) -> Any:
        return optax.tree.add_scale(subtree, -learning_rate_scale * learning_rate, update)

    return jax.tree.map(apply_update, learning_rates, variables, updates), optimizer_state
