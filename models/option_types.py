"""The ranges of numeric options, for parsing them and for validating them in Python."""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any


@dataclass(frozen=True)
class NumberRange:
    """A parser that accepts the numbers for which `contains` is true."""

    number_type: type[float]
    description: str
    contains: Callable[[float], bool]

    def __call__(self, text: str) -> float:
        try:
            if self.contains(value := self.number_type(text)):
                return value
        except ValueError:
            pass
        raise ValueError(f"expected {self.description}, got {text!r}")


COUNT = NumberRange(int, "an integer of at least 1", lambda value: value >= 1)
DEPTH = NumberRange(int, "an integer of at least 1 and at most 10,000", lambda value: 1 <= value <= 10_000)
FANOUT = NumberRange(int, "an integer of at least 1, or -1 for all", lambda value: value >= 1 or value == -1)
FRACTION = NumberRange(float, "a number of at least 0 and below 1", lambda value: 0 <= value < 1)
POSITIVE = NumberRange(float, "a number above 0", lambda value: 0 < value < math.inf)
NON_NEGATIVE = NumberRange(float, "a number of at least 0", lambda value: 0 <= value < math.inf)


def format_flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def validate_fields(options: Any) -> None:
    """Raise ValueError if a field of the dataclass instance `options` is outside its declared range or choices."""
    for option in fields(options):
        if (value := getattr(options, option.name)) is None:
            continue
        value_range, choices = option.metadata.get("type"), option.metadata.get("choices")
        if choices and value not in choices:
            raise ValueError(f"{option.name} must be one of {', '.join(choices)}; got {value!r}")
        items = value if "nargs" in option.metadata else [value]
        if isinstance(value_range, NumberRange) and not all(map(value_range.contains, items)):
            raise ValueError(f"{option.name} must be {value_range.description}; got {value!r}")
