"""The functions and classes that a config names as "module:name", and their settings."""

import contextlib
import importlib
import inspect
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from jaxmtp.errors import UserError, require
from jaxmtp.utils import files

_REFERENCE_PATTERN = re.compile(r"([\w.]+):([\w.]+)")


class CustomSettings(dict[str, Any]):
    """The `custom.*` fields, as items or attributes. It is hashable, so do not modify it."""

    def __init__(self, values: Any = ()):
        super().__init__({name: _freeze(value) for name, value in dict(values).items()})

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(
                f"The config has no custom.{name}. Add --config.custom.{name}=VALUE."
            )
        return self[name]


def _freeze(value: Any) -> Any:
    return tuple(map(_freeze, value)) if isinstance(value, list | tuple) else value


def is_reference(text: str) -> bool:
    return bool(_REFERENCE_PATTERN.fullmatch(text))


def find_loaded(reference: str) -> Any:
    """The object that `reference` names if its module is already imported, and otherwise None."""
    module_name, _, attribute_path = reference.partition(":")
    value: Any = sys.modules.get(module_name)
    for name in attribute_path.split("."):
        value = getattr(value, name, None)
    return value


def import_reference(reference: str, field: str) -> Any:
    """Searches the current directory too, as `python -m` does. An installed script does not."""
    module_name, _, attribute_path = reference.partition(":")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    importlib.invalidate_caches()  # A notebook may have just written the file.
    with translate_errors(f"{field}={reference} cannot be imported"):
        value = importlib.import_module(module_name)
        for name in attribute_path.split("."):
            value = getattr(value, name)
    require(callable(value), f"{field}={reference} is a {type(value).__name__}, and not callable.")
    return value


def digest_source(reference: str, field: str) -> str:
    """A digest of the file that defines `reference`, or "" if it has none."""
    module = inspect.getmodule(import_reference(reference, field))
    file = Path(getattr(module, "__file__", None) or "")
    return files.compute_digest(file.read_bytes())[:12] if file.is_file() else ""


def select_keywords(
    function: Callable[..., Any], standard: Mapping[str, Any], optional: Mapping[str, Any]
) -> dict[str, Any]:
    """The keywords that `function` accepts. `**kwargs` receives only the `standard` ones."""
    parameters = inspect.signature(function).parameters
    accepts_all = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
    named = {name: value for name, value in {**standard, **optional}.items() if name in parameters}
    return {**standard, **named} if accepts_all else named


@contextlib.contextmanager
def translate_errors(context: str) -> Iterator[None]:
    """Reports an exception from user code as a `UserError`, with the line that raised it."""
    try:
        yield
    except Exception as error:  # User code can raise anything.
        package = str(Path(__file__).parent.parent)
        locations = [
            f" ({frame.filename}, line {frame.lineno})"
            for frame in traceback.extract_tb(error.__traceback__)
            if not frame.filename.startswith((package, "<frozen", sys.prefix, sys.base_prefix))
        ]
        summary = str(error).strip().partition("\n")[0]
        kind = "" if isinstance(error, UserError) else f"{type(error).__name__}: "
        raise UserError(f"{context}: {kind}{summary}{''.join(locations[-1:])}") from error
