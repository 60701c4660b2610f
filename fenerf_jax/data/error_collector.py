"""Collects the errors of a dataset's invalid files, and decides whether the dataset is usable."""

from collections.abc import Callable, Iterator, Sequence

from tqdm import tqdm

from fenerf_jax.errors import UNREADABLE, InvalidFileError, UserError
from fenerf_jax.utils.parallel import map_in_threads

MAX_LISTED_NAMES = 5


def format_name_list(names: Sequence[str], description: str) -> str:
    """Returns the count and the first few names, such as "2 photos: a.png, b.png"."""
    ellipsis = ", ..." if len(names) > MAX_LISTED_NAMES else ""
    return f"{len(names):,} {description}: {', '.join(names[:MAX_LISTED_NAMES])}{ellipsis}"


class ErrorCollector:
    """Reads `count` pairs, and records the message of each `InvalidFileError` by its kind."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.max_unreadable = min(max(count // 100, min(5, count // 2)), 100)
        self.errors_by_kind: dict[str, list[str]] = {}

    def iter_valid[Result](
        self, read: Callable[[int], Result], title: str, fail_fast: bool
    ) -> Iterator[Result]:
        """Yields `read(index)` for each valid pair, in order. Reads in parallel.

        Args:
            title: The label of the progress bar.
            fail_fast: Whether to raise `get_validation_error()` as soon as there is one.
        """

        def try_read(index: int) -> Result | InvalidFileError:
            try:
                return read(index)
            except InvalidFileError as error:
                # Copy the error: its traceback would keep the decoded pixels in memory.
                return InvalidFileError(error.kind, str(error))

        results = map_in_threads(try_read, range(self.count))
        with tqdm(results, title, self.count, unit="face", mininterval=1) as progress_bar:
            for result in progress_bar:
                if not isinstance(result, InvalidFileError):
                    yield result
                    continue
                self.errors_by_kind.setdefault(result.kind, []).append(str(result))
                if fail_fast and (validation_error := self.get_validation_error()):
                    raise validation_error

    def get_messages(self) -> list[str]:
        """Returns every error message, grouped by kind."""
        return [message for messages in self.errors_by_kind.values() for message in messages]

    def get_validation_error(self) -> UserError | None:
        """Returns the error that makes the dataset unusable, if any.

        A few unreadable pairs are tolerated. One invalid mask is not: other masks from the same
        source are likely to be wrong too, in ways that cannot be detected.
        """
        for kind, messages in self.errors_by_kind.items():
            if kind != UNREADABLE:
                return UserError(messages[0])
        if len(unreadable := self.errors_by_kind.get(UNREADABLE, [])) > self.max_unreadable:
            return UserError(
                f"Over {self.max_unreadable} of {self.count:,} pairs are unreadable; "
                f"`fenerf data check` lists them. {unreadable[0]}"
            )
        return None

    def format_skipped(self) -> str:
        """Returns the number of skipped pairs, followed by one line for each."""
        messages = self.get_messages()
        return "\n  ".join([f"Skipped {len(messages):,} of {self.count:,}:", *messages])
