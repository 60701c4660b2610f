"""Shared type aliases."""

from typing import Any

Params = dict[str, Any]  # A nested dict of parameter arrays, as in Flax.
