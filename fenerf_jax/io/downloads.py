"""Downloads and caches pretrained weights. A cached file needs no network access."""

import logging
import shutil
import urllib.request
from pathlib import Path

from fenerf_jax.errors import UserError
from fenerf_jax.io.atomic import open_atomic
from fenerf_jax.io.paths import get_cache_directory
from fenerf_jax.utils.console import print_message


def download_from_hub(name: str, hint: str) -> Path:
    """Returns the local path of a Hugging Face repository's model.safetensors.

    Args:
        name: The repository, as "owner/model".
        hint: How to supply the file instead. It ends the error message: "... and {hint}."
    """
    import huggingface_hub  # slow to import

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        cached = huggingface_hub.try_to_load_from_cache(name, "model.safetensors")
        if isinstance(cached, str):  # Checking for updates would add a request to every start.
            return Path(cached)
        return Path(huggingface_hub.hf_hub_download(name, "model.safetensors"))
    except Exception as error:  # The client propagates its transport's exceptions.
        raise UserError(
            f"Cannot download {name} from Hugging Face ({type(error).__name__}). "
            f"Download its model.safetensors on another machine and {hint}."
        ) from error


def download_from_url(url: str, hint: str) -> Path:
    """Returns the local path of the file at `url`. `hint` is as in `download_from_hub`."""
    path = get_cache_directory() / "weights" / url.rpartition("/")[2]
    if not path.exists():
        try:
            with urllib.request.urlopen(url, timeout=30) as response, open_atomic(path) as file:
                print_message(f"Downloading {url}", to_stderr=True)
                shutil.copyfileobj(response, file)
                if response.length:  # the part of Content-Length that is still unread
                    raise ConnectionError(f"truncated by {response.length} bytes")
        except OSError as error:
            raise UserError(
                f"Cannot download {url} ({error}). Download it on another machine and {hint}."
            ) from error
    return path
