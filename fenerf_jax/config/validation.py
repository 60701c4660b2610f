"""Parses plain values into dataclasses, validating them against the type annotations."""

import dataclasses
import difflib
import typing
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal

from fenerf_jax.errors import UserError

_TYPE_NAMES = {int: "an integer", float: "a number", bool: "True or False", str: "a string"}


@dataclasses.dataclass(frozen=True)
class Range:
    """The valid interval of a number, for use as `Annotated[int, Range(low, high)]`.

    Attributes:
        low: The lower bound.
        high: The upper bound.
        exclusive_low: Whether `low` itself is invalid.
        exclusive_high: Whether `high` itself is invalid.
    """

    low: float
    high: float
    exclusive_low: bool = False
    exclusive_high: bool = False

    def __contains__(self, value: float) -> bool:
        satisfies_low = value > self.low if self.exclusive_low else value >= self.low
        satisfies_high = value < self.high if self.exclusive_high else value <= self.high
        return satisfies_low and satisfies_high

    def __str__(self) -> str:
        return (
            f"{'above' if self.exclusive_low else 'at least'} {self.low:.10g} and "
            f"{'below' if self.exclusive_high else 'at most'} {self.high:.10g}"
        )


def make_unknown_key_error(key: str, known_keys: Iterable[str]) -> UserError:
    """Returns an error for `key` that suggests the most similar of `known_keys`."""
    matches = difflib.get_close_matches(key, list(known_keys), n=1)
    hint = f"Did you mean {matches[0]}?" if matches else "docs/configuration.md lists the keys."
    return UserError(f"Unknown config key {key}. {hint}")


def parse_dataclass[T](cls: type[T], values: Mapping[str, Any], prefix: str = "") -> T:
    """Returns an instance of the dataclass `cls`. Missing keys keep their defaults.

    Args:
        cls: The dataclass to instantiate.
        values: The field values, with a nested mapping for each nested dataclass.
        prefix: Prepended to field names in error messages, such as "train.".

    Raises:
        UserError: A key is unknown or a value is invalid.
    """
    annotations = typing.get_type_hints(cls, include_extras=True)
    for key in values:
        if key not in annotations:
            raise make_unknown_key_error(f"{prefix}{key}", (prefix + name for name in annotations))
    fields = {key: validate_value(annotations[key], values[key], prefix + key) for key in values}
    return cls(**fields)


def validate_value(annotation: Any, value: Any, key: str) -> Any:
    """Returns `value` converted to the type `annotation`, or raises a UserError that names `key`.

    The annotation is a dataclass, a `tuple[T, ...]`, a Literal, a number annotated with a `Range`,
    or one of int, float, bool and str. A single value is accepted as a tuple of length 1.
    """

    def require(condition: bool, expected: str) -> None:
        if not condition:
            raise UserError(f"{key} is {value!r}; expected {expected}.")

    origin, type_args = typing.get_origin(annotation), typing.get_args(annotation)
    if isinstance(annotation, type) and dataclasses.is_dataclass(annotation):
        require(isinstance(value, Mapping), "a mapping of settings")
        return parse_dataclass(annotation, value, f"{key}.")
    if origin is tuple:
        items = value if isinstance(value, tuple | list) else [value]
        require(len(items) > 0, "at least one value")
        return tuple(validate_value(type_args[0], item, key) for item in items)
    if origin is Literal:
        require(value in type_args, " or ".join(map(repr, type_args)))
        return type_args[type_args.index(value)]  # Converts 18.0 to 18.
    if origin is Annotated:
        number_type, valid_range = type_args
        number = validate_value(number_type, value, key)
        require(number in valid_range, f"{_TYPE_NAMES[number_type]} that is {valid_range}")
        return number_type(number)
    is_int_for_float = annotation is float and type(value) is int
    require(type(value) is annotation or is_int_for_float, _TYPE_NAMES[annotation])
    return value
