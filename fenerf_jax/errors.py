"""Exceptions for invalid user input."""

UNREADABLE = "unreadable"  # The only `InvalidFileError.kind` of which a dataset may have a few.


class UserError(Exception):
    """Invalid input. The message gives the cause and a fix, and is shown without a traceback."""


class InvalidFileError(UserError):
    """A photo or mask that cannot be used.

    Attributes:
        kind: The category under which a validation report counts this error.
    """

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(message)
        self.kind = kind


def check_range(name: str, value: float, low: float, high: float) -> None:
    """Raises UserError, naming the parameter `name`, unless low <= value <= high."""
    if not low <= value <= high:
        raise UserError(f"{name} is {value}; expected a value from {low} to {high}.")
