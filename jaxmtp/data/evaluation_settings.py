"""Resolves the data settings for an evaluation file, inheriting the run's where they apply."""

import dataclasses
from collections.abc import Mapping

from jaxmtp.config.schema import PLACEHOLDER, DataConfig
from jaxmtp.data import reading, records
from jaxmtp.data.normalization import Normalizer
from jaxmtp.data.sources import SourceFile
from jaxmtp.data.token_formats import is_token_file

_FIELD_SETTINGS = ("text_field", "prompt_field", "completion_field")


def resolve_data_settings(
    run_data: DataConfig, file: SourceFile, overrides: Mapping[str, str]
) -> DataConfig:
    """Returns the run's settings for the fields that `file` has, and the defaults for the rest.

    Args:
      run_data: The data config that the model was trained with.
      file: Its first record shows which fields it has.
      overrides: The user's values for fields of `DataConfig`. Empty ones are ignored.
    """
    if is_token_file(file):
        return DataConfig(token_dtype=run_data.token_dtype)
    overrides = {name: value for name, value in overrides.items() if value}
    normalizer = Normalizer(run_data)
    present_fields = {"prompt"}
    if reading.is_record_file(file, normalizer):
        first_record = next(records.read_records(file, normalizer.field_names), None)
        present_fields |= (
            {name.strip().lower() for name in first_record.fields} if first_record else set()
        )
    inherited = {
        name: value
        for name in _FIELD_SETTINGS
        if (value := getattr(run_data, name)).lower() in present_fields
    }
    if overrides.keys() & _FIELD_SETTINGS:
        inherited.pop("text_field", None)  # It would take precedence over the user's fields.
    placeholders = {m[2].lower() for m in PLACEHOLDER.finditer(run_data.prompt_template) if m[2]}
    # An Alpaca record may lack an input.
    if placeholders <= present_fields | (
        {"input", "system"} if "instruction" in present_fields else set()
    ):
        inherited["prompt_template"] = run_data.prompt_template
    return dataclasses.replace(DataConfig(), **inherited | overrides)  # type: ignore[arg-type]
