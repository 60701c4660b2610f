"""FENeRF (Face Editing in Neural Radiance Fields) in JAX and Flax."""

import lazy_loader

# The names in __init__.pyi are imported on first use, so `fenerf --help` does not load JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
