#!/bin/bash
# Runs uv, which finds or downloads the project's Python. Without one on PATH, installs it in .uv/.
set -euo pipefail
if uv --version >/dev/null 2>&1; then
    exec uv --quiet "$@"
fi
uv_directory=$(cd "$(dirname "$0")/.." && pwd)/.uv
if [[ ! -x $uv_directory/bin/uv ]]; then
    # Outside the checkout: pyenv's python3 fails there if it lacks the version in .python-version.
    (cd / && python3 -m pip install \
        -qq --disable-pip-version-check --upgrade --target "$uv_directory" uv)
fi
exec "$uv_directory/bin/uv" --quiet "$@"
