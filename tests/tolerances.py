"""The relative errors that the golden tests, and the accelerator check, accept."""

_FLOAT32 = 1e-4
_FLOAT16 = 1e-2
_BFLOAT16 = 3e-2  # The discriminators use it under both 16-bit precisions.
_GENERATOR_GRADIENT = 1e-2
# Pixels amplify the field's error. In a discriminator's gradient, a few of millions of units lie
# within rounding of LeakyReLU's kink, and take the other slope under another summation order.
_AMPLIFICATION = 10


def get_tolerance(name: str, precision: str) -> float:
    """Returns the limit for the error of this name from `benchmarks.parity`."""
    if "generator gradient" in name:
        return _GENERATOR_GRADIENT
    if precision == "float32" or name.startswith(("mapping", "generator")):
        tolerance = _FLOAT32
    elif precision == "float16" and name.startswith(("field", "pixels")):
        tolerance = _FLOAT16
    else:
        tolerance = _BFLOAT16
    return tolerance * (_AMPLIFICATION if "pixels" in name or "gradient" in name else 1)
