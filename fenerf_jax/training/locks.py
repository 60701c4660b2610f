"""An exclusive lock on a run directory, which a killed job never leaves held."""

import contextlib
import fcntl
import threading
import time
import uuid
from collections.abc import Callable, Iterator

from etils import epath

from fenerf_jax.errors import UserError
from fenerf_jax.io.paths import is_remote
from fenerf_jax.utils.console import print_message
from fenerf_jax.utils.storage import translate_storage_errors

HEARTBEAT_SECONDS = 15.0
_RETRY_COUNT = 3


def lock_run_directory(
    directory: epath.Path,
) -> contextlib.AbstractContextManager[Callable[[], None]]:
    """Holds the lock. It yields a function that raises if the lock has since been lost."""
    return (_hold_lease if is_remote(directory) else _hold_flock)(directory / ".lock")


def _make_locked_error(lock_path: epath.Path) -> UserError:
    return UserError(
        f"Another job is writing to {lock_path.parent}; stop it, or use another --workdir."
    )


@contextlib.contextmanager
def _hold_flock(lock_path: epath.Path) -> Iterator[Callable[[], None]]:
    with open(lock_path, "a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise _make_locked_error(lock_path) from None
        yield lambda: None  # The kernel holds it until this process exits.


def _call_with_retries[Result](request: Callable[[], Result]) -> Result:
    """Raises OSError if the bucket fails the request and every retry."""
    request = translate_storage_errors()(request)
    for _ in range(_RETRY_COUNT):
        with contextlib.suppress(OSError):
            return request()
        time.sleep(HEARTBEAT_SECONDS / 15)
    return request()


def _read_lease(lock_path: epath.Path) -> str:
    try:  # Not `exists`, which fsspec answers with False after any error.
        return lock_path.read_text()
    except FileNotFoundError:
        return ""


@contextlib.contextmanager
def _hold_lease(lock_path: epath.Path) -> Iterator[Callable[[], None]]:
    """A bucket has no locks, so the holder rewrites an object as a heartbeat."""
    owner, is_released = uuid.uuid4().hex, threading.Event()

    def read_lease() -> str:
        return _call_with_retries(lambda: _read_lease(lock_path))

    def renew_lease() -> None:
        _call_with_retries(lambda: lock_path.write_text(f"{owner} {time.time()}"))

    def check_ownership() -> None:
        if not read_lease().startswith(owner):
            raise _make_locked_error(lock_path)

    def send_heartbeats() -> None:
        while not is_released.wait(HEARTBEAT_SECONDS):
            with contextlib.suppress(Exception):  # Whatever failed, the next heartbeat tries again.
                if read_lease().startswith(owner):
                    renew_lease()

    if previous_lease := read_lease():
        print_message(
            f"Waiting {3 * HEARTBEAT_SECONDS:.0f} s to see whether the last job here still runs."
        )
        time.sleep(3 * HEARTBEAT_SECONDS)
        if read_lease() not in (previous_lease, ""):
            raise _make_locked_error(lock_path)
    renew_lease()
    time.sleep(HEARTBEAT_SECONDS / 5)  # Of two jobs that start together, the later writer wins.
    check_ownership()
    heartbeat_thread = threading.Thread(target=send_heartbeats, daemon=True)
    heartbeat_thread.start()
    try:
        yield check_ownership
    finally:
        is_released.set()
        heartbeat_thread.join()
        with contextlib.suppress(OSError):  # A stale lease only delays the next job.
            if read_lease().startswith(owner):
                _call_with_retries(lock_path.unlink)
