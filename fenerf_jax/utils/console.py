"""Console messages and progress bars."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any


def print_message(message: str, to_stderr: bool = False) -> None:
    """Prints `message` above any progress bar. `to_stderr` keeps it out of JSON on stdout."""
    from tqdm import tqdm  # Imported here to keep `fenerf --help` fast.

    stream = sys.stderr if to_stderr else sys.stdout
    tqdm.write(message, stream)
    stream.flush()


@contextlib.contextmanager
def show_progress(title: str, steps: int | None) -> Iterator[Callable[[Any], Any]]:
    """Shows a progress bar, and yields a callback that advances it and ignores its argument."""
    from tqdm import tqdm

    with tqdm(desc=title, total=steps, unit="step", mininterval=1, leave=False, delay=0.1) as bar:
        yield lambda _: bar.update()
