"""The base class of config sections, which validate themselves. Imports no JAX."""

import math
import typing
from typing import ClassVar, Literal

from jaxmtp.config.option_names import get_option_name
from jaxmtp.config.user_code import is_reference
from jaxmtp.errors import require


class ConfigBase:
    """A group of config fields. `prefix` is its dotted path, so that errors name fields in full."""

    prefix: ClassVar[str] = ""

    def __post_init__(self) -> None:
        for name, hint in typing.get_type_hints(type(self)).items():
            if typing.get_origin(hint) is Literal:
                choices = typing.get_args(hint)
                self.check_field(
                    name, getattr(self, name) in choices, f"one of {', '.join(choices)}"
                )
        self.check()

    def check(self) -> None:
        """Raises `UserError` for invalid values."""

    def check_field(self, name: str, condition: bool, expected: str) -> None:
        option = get_option_name(self.prefix + name)
        require(condition, f"{option} must be {expected}, not {getattr(self, name)!r}.")

    def check_minimum(self, minimum: float, *names: str) -> None:
        for name in names:
            self.check_field(name, minimum <= getattr(self, name) < math.inf, f"at least {minimum}")

    def check_reference(self, name: str) -> None:
        value = getattr(self, name)
        self.check_field(
            name, not value or is_reference(value), "MODULE:NAME, such as my_file:my_function"
        )

    def check_multiple(self, name: str, divisor: int, source: str) -> None:
        self.check_field(
            name, getattr(self, name) % divisor == 0, f"a multiple of {source} ({divisor})"
        )
