"""Uniform paths and errors for local disks and cloud storage buckets."""

import contextlib
import os
from collections.abc import Iterator

import fsspec
from etils import epath

# These packages are optional, so their exceptions are matched by module name.
_CLIENT_PACKAGES = ("aiohttp", "gcsfs", "google")


def make_path(path: os.PathLike[str] | str) -> epath.Path:
    """Returns an `epath.Path` whose bucket listings are not cached.

    Always use this constructor: epath reuses the first file system that it opens.
    """
    # gcsfs would cache listings, and so miss what Orbax or another job has written since.
    fsspec.config.conf.setdefault("gcs", {}).setdefault("use_listings_cache", False)
    return epath.Path(path)


@contextlib.contextmanager
def translate_storage_errors() -> Iterator[None]:
    """Re-raises the errors of bucket clients, such as gcsfs's HttpError, as OSError."""
    try:
        yield
    except OSError:
        raise
    except Exception as error:
        if type(error).__module__.partition(".")[0] not in _CLIENT_PACKAGES:
            raise
        raise OSError(f"{type(error).__name__}: {error}") from error
