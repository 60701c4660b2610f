"""Runs the `fenerf` command as `python -m fenerf_jax`."""

import sys

from fenerf_jax.cli.main import main

sys.exit(main())
