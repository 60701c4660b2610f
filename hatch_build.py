"""Tells a user on another Python what to do. pip itself would name only the version conflict."""

import sys
from pathlib import Path
from typing import Any

from hatchling.metadata.plugin.interface import MetadataHookInterface


class PythonVersionCheck(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        expected = Path(self.root, ".python-version").read_text().strip()
        actual = f"{sys.version_info.major}.{sys.version_info.minor}"
        if actual != expected:
            sys.exit(
                f"fenerf_jax needs Python {expected}, and this is Python {actual}.\n"
                f"In a clone, delete any older .venv and run `make install`, which finds or "
                f"downloads {expected}.\n"
                f"Elsewhere, repeat the command in a new environment:\n"
                f"    pip install uv && uv venv --seed --python {expected} fenerf-venv\n"
                f"    source fenerf-venv/bin/activate"
            )
