"""Parses config files and `--config.name=value` flags into a `Config`. Imports no JAX."""

import ast
import dataclasses
import difflib
import json
import os
import runpy
import traceback
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import msgspec
from ml_collections import ConfigDict

from jaxmtp.config.base import ConfigBase
from jaxmtp.config.schema import Config, flatten_config
from jaxmtp.config.user_code import CustomSettings, find_loaded
from jaxmtp.errors import UserError, require

type ConfigSource = Config | ConfigDict | str | os.PathLike[str]

_CUSTOM_PREFIX = "custom."
_PACKAGE = Path(__file__).parent.parent
# A wheel includes the repository's configs/ inside the package.
PRESETS = _PACKAGE / "presets" if (_PACKAGE / "presets").is_dir() else _PACKAGE.parent / "configs"


def list_presets() -> list[str]:
    return sorted(file.stem for file in PRESETS.glob("*.py"))


def default_config() -> ConfigDict:
    """Returns a mutable `ConfigDict` with every field at its default."""
    return ConfigDict(dataclasses.asdict(Config()), type_safe=False)


def load_config(source: str | os.PathLike[str]) -> ConfigDict:
    """Returns the result of `get_config()` in a config file.

    Args:
      source: The file's path, or the name of a preset.
    """
    file = Path(source).expanduser()
    if os.fspath(source) in list_presets():
        file = PRESETS / f"{source}.py"
    require(
        file.is_file(),
        f"The config {source} is neither a file nor a preset ({', '.join(list_presets())}).",
    )
    try:
        namespace = runpy.run_path(str(file))
        require("get_config" in namespace, f"{file} must define get_config().")
        config_dict = namespace["get_config"]()
    except UserError:
        raise
    except Exception as error:  # The file is user code, which can raise anything.
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", line {frame.lineno}" for frame in frames if frame.filename == str(file)]
        raise UserError(f"{file}{''.join(lines[-1:])}: {type(error).__name__}: {error}") from error
    require(
        isinstance(config_dict, ConfigDict), f"get_config() in {file} must return a ConfigDict."
    )
    return config_dict


def resolve_config(source: ConfigSource, flags: Mapping[str, str] | None = None) -> Config:
    """Returns `source` as a validated `Config`. `flags` maps dotted names to unparsed values."""
    if isinstance(source, str | os.PathLike):
        source = load_config(source)
    values = flatten_config(
        dataclasses.asdict(source) if isinstance(source, Config) else source.to_dict()
    )
    hints = _get_type_hints(Config)
    del hints["custom"]
    hints |= {name: Any for name in (*values, *(flags or {})) if name.startswith(_CUSTOM_PREFIX)}
    for name in (*values, *(flags or {})):
        if name not in hints:
            raise UserError(_describe_unknown_field(name, list(hints)))
    values |= {name: _parse_flag_value(text, hints[name]) for name, text in (flags or {}).items()}
    return _build_section(
        Config, {name: _convert_value(name, v, hints[name]) for name, v in values.items()}
    )


def _get_fields(section: type[ConfigBase]) -> dict[str, Any]:
    hints = typing.get_type_hints(section)
    return {name: hint for name, hint in hints.items() if name != "prefix"}


def _is_section(hint: Any) -> bool:
    return isinstance(hint, type) and issubclass(hint, ConfigBase)


def _get_type_hints(section: type[ConfigBase]) -> dict[str, Any]:
    """The type of every field, by its dotted name."""
    hints: dict[str, Any] = {}
    for name, hint in _get_fields(section).items():
        hints |= _get_type_hints(hint) if _is_section(hint) else {section.prefix + name: hint}
    return hints


def _build_section[S: ConfigBase](section: type[S], values: Mapping[str, Any]) -> S:
    arguments = {}
    for name, hint in _get_fields(section).items():
        if _is_section(hint):
            arguments[name] = _build_section(hint, values)
        elif section.prefix + name == "custom":
            custom_names = filter(lambda key: key.startswith(_CUSTOM_PREFIX), values)
            arguments[name] = {
                key.removeprefix(_CUSTOM_PREFIX): values[key] for key in custom_names
            }
        elif section.prefix + name in values:
            arguments[name] = values[section.prefix + name]
    return section(**arguments)


def _describe_unknown_field(name: str, known_names: list[str]) -> str:
    related_names = [k for k in known_names if k.startswith(f"{name}.") or k.endswith(f".{name}")]
    suggestions = related_names or difflib.get_close_matches(name, known_names)
    hint = (
        f"Did you mean {' or '.join(suggestions)}?"
        if suggestions
        else _describe_nearest_section(name, known_names)
    )
    return f"There is no config field named {name}. {hint}"


def _describe_nearest_section(name: str, known_names: list[str]) -> str:
    """Lists the fields and subsections of the deepest section that `name` starts with."""
    section = name.rpartition(".")[0]
    prefix = f"{section}." if section else ""
    children = [k.removeprefix(prefix).split(".")[0] for k in known_names if k.startswith(prefix)]
    if not children:
        return _describe_nearest_section(section, known_names)
    return f"The fields of {section or 'the config'} are {', '.join(dict.fromkeys(children))}."


def _parse_flag_value(text: str, hint: Any) -> Any:
    """Parses a list as comma-separated values, and any other non-string as a Python literal."""
    if hint is str or typing.get_origin(hint) is Literal:
        return text
    if hint is Any and text.lower() in ("true", "false"):
        return text.lower() == "true"
    is_string_list = hint == tuple[str, ...]
    if is_string_list and os.path.exists(text):
        return text
    try:
        literal = ast.literal_eval(text)
    except (ValueError, SyntaxError):
        literal = text
    is_quoted = isinstance(literal, list | tuple) and all(isinstance(x, str) for x in literal)
    if is_string_list and not is_quoted:
        return [part.strip() for part in text.split(",") if part.strip()]
    return literal if text or hint is Any else ()


def _convert_value(name: str, value: Any, hint: Any) -> Any:
    if typing.get_origin(hint) is Literal:
        return value  # The dataclass validates it, with an error that lists the choices.
    if typing.get_origin(hint) is tuple and not isinstance(value, list | tuple):
        value = () if value in ("", None) else (value,)
    try:
        value = msgspec.to_builtins(value, enc_hook=_to_builtin)
        if hint is Any:  # It must be hashable, and equal itself after a round trip through JSON.
            hash(CustomSettings({name: json.loads(json.dumps(value, allow_nan=False))}))
        return msgspec.convert(value, hint, strict=False)
    except (ValueError, TypeError, msgspec.ValidationError) as error:
        raise UserError(f"{name} cannot be {value!r}. {error}.") from error


def _to_builtin(value: Any) -> Any:
    """Converts paths, NumPy scalars and functions, which config files often contain."""
    if callable(value):
        reference = f"{getattr(value, '__module__', '')}:{getattr(value, '__qualname__', '')}"
        if find_loaded(reference) is not value:  # A wrapper often copies its function's name.
            raise TypeError("A function must be defined at the top level of an importable module")
        return reference
    return value.tolist() if hasattr(value, "tolist") else os.fspath(value)
