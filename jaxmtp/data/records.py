"""Reads JSON, JSON Lines, CSV, Parquet and Arrow files, one record at a time."""

import functools
import itertools
import json
import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from jaxmtp.data import arrow, tables
from jaxmtp.data.sources import SourceFile, add_file_context
from jaxmtp.errors import UserError, require

MAX_RECORD_CHARACTERS = tables.MAX_CELL_CHARACTERS
_BATCH_BYTES = 2**24
# pandas represents a missing value as NaN.
_DECODER = json.JSONDecoder(parse_constant=lambda name: None if name == "NaN" else float(name))
_WHITESPACE = re.compile(r"\s*")

# Takes a file and the lowercase names of the expected fields. Yields positions with their records.
type Reader = Callable[[SourceFile, Collection[str]], Iterator[tuple[str, Any]]]


class Record(NamedTuple):
    location: str  # Its file and its line or row, for errors.
    fields: Mapping[str, Any]

    def get_text(self, name: str) -> str:
        """A null or absent field is empty."""
        text = self.fields.get(name)
        if not isinstance(text, str | None):
            raise UserError(f"{self.location}: the field {name!r} is not text.")
        return clean_text(text or "", self.location)


def clean_text(text: str, location: str) -> str:
    """Converts Windows line endings, as reading a text file does."""
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError as error:
        raise UserError(f"{location} contains an unpaired surrogate.") from error
    return text.replace("\r\n", "\n")


def has_records(file: SourceFile) -> bool:
    return file.format in READERS


def starts_with_record(text: str, field_names: Collection[str]) -> bool:
    """Whether a file that starts with `text` is JSON Lines, regardless of its extension."""
    if not text.startswith("{"):
        return False
    try:
        record = json.loads(text.partition("\n")[0])
    except (ValueError, RecursionError):
        return False
    return any(name.lower() in field_names for name in record)


def read_records(
    file: SourceFile, field_names: Collection[str], reader: Reader | None = None
) -> Iterator[Record]:
    """Yields the file's records. Fields that are not in `field_names` may be omitted."""
    with add_file_context(file):
        for position, fields in (reader or READERS.get(file.format, _read_json))(file, field_names):
            if not isinstance(fields, dict):
                raise UserError(f"{position} is not a JSON object.")
            yield Record(f"{file.path}, {position}", fields)


def read_complete_records(file: SourceFile, field_names: Collection[str]) -> Iterator[Record]:
    """Like `read_records`, but omits no field."""
    columnar_reader = _COLUMNAR_READERS.get(file.format)
    reader = functools.partial(columnar_reader, reads_all_columns=True) if columnar_reader else None
    return read_records(file, field_names, reader)


def _read_json(file: SourceFile, _: Collection[str]) -> Iterator[tuple[str, Any]]:
    """Accepts JSON Lines, a list of records, and records that are indented over several lines."""
    with file.open() as stream:
        lines = enumerate(iter(lambda: stream.readline(MAX_RECORD_CHARACTERS), ""), 1)
        first = next((entry for entry in lines if not entry[1].isspace()), None)
        if first and (first[1].lstrip().startswith("[") or first[1].strip() == "{"):
            yield from _parse_document(first[1] + stream.read(MAX_RECORD_CHARACTERS), first[0])
            return
        for number, line in itertools.chain([first] if first else [], lines):
            if len(line) >= MAX_RECORD_CHARACTERS:
                raise UserError(f"line {number} is over 256 Mi characters long.")
            try:
                if not line.isspace():
                    yield f"line {number}", _DECODER.decode(line)
            except json.JSONDecodeError as error:
                raise UserError(f"line {number} is not one JSON object: {error.msg}.") from error
            except RecursionError as error:
                raise UserError(f"line {number} is nested too deeply to parse.") from error


def _parse_document(text: str, first_line: int) -> Iterator[tuple[str, Any]]:
    require(len(text) < MAX_RECORD_CHARACTERS, "it is over 256 Mi characters long. Use JSON Lines.")
    record_numbers = itertools.count(1)
    position = 0
    while (position := _WHITESPACE.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        try:
            value, position = _DECODER.raw_decode(text, position)
        except json.JSONDecodeError as error:
            line = first_line + error.lineno - 1
            raise UserError(f"line {line} is not valid JSON: {error.msg}.") from error
        except RecursionError as error:
            raise UserError("it is nested too deeply to parse.") from error
        for record in value if isinstance(value, list) else [value]:
            yield f"record {next(record_numbers)}", record


def _read_parquet(
    file: SourceFile, field_names: Collection[str], reads_all_columns: bool = False
) -> Iterator[tuple[str, Any]]:
    import pyarrow.parquet

    with file.open("rb") as stream:
        # By default pyarrow buffers every row group that it has read until the file is closed.
        table = pyarrow.parquet.ParquetFile(stream, pre_buffer=False, buffer_size=2**22)
        metadata = table.metadata
        names = table.schema_arrow.names
        columns = _select_columns(names, field_names, reads_all_columns)
        size = sum(metadata.row_group(i).total_byte_size for i in range(metadata.num_row_groups))
        batch_size = _get_batch_size(metadata.num_rows, size)
        batches = table.iter_batches(batch_size, columns=columns or None, use_threads=False)
        yield from _convert_rows((names, batch) for batch in batches)


def _read_arrow(
    file: SourceFile, field_names: Collection[str], reads_all_columns: bool = False
) -> Iterator[tuple[str, Any]]:
    def slice_batch(batch: Any) -> Iterator[tuple[list[str], Any]]:
        names = batch.schema.names
        selected = batch.select(_select_columns(names, field_names, reads_all_columns) or names)
        batch_size = _get_batch_size(len(selected), selected.nbytes)
        for start in range(0, len(selected), batch_size):
            yield names, selected.slice(start, batch_size)

    with file.open("rb") as stream:
        slices = map(slice_batch, arrow.read_batches(stream))
        yield from _convert_rows(itertools.chain.from_iterable(slices))


def _select_columns(names: list[str], field_names: Collection[str], selects_all: bool) -> list[str]:
    return [name for name in names if selects_all or name.strip().lower() in field_names]


def _get_batch_size(row_count: int, byte_count: int) -> int:
    """Bounds the rows that are Python objects at one time."""
    return min(1024, 1 + _BATCH_BYTES * row_count // max(byte_count, 1))


def _convert_rows(batches: Iterable[tuple[list[str], Any]]) -> Iterator[tuple[str, Any]]:
    """Takes the names of all of a file's columns with each batch of its selected columns."""
    row_numbers = itertools.count(1)
    for names, batch in batches:
        # The other columns' names stay, because an error about a missing field lists them.
        null_columns = dict.fromkeys(names)
        for row in batch.to_pylist():
            fields = {name: _drop_nulls(value) for name, value in row.items()}
            yield f"row {next(row_numbers)}", null_columns | fields


def _drop_nulls(value: Any) -> Any:
    """Parquet gives each nested object the fields of all the others in its column, as nulls."""
    if isinstance(value, dict):
        return {name: _drop_nulls(item) for name, item in value.items() if item is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return list(map(_drop_nulls, value))
    return None if isinstance(value, float) and math.isnan(value) else value


_COLUMNAR_READERS = {".parquet": _read_parquet, ".arrow": _read_arrow}
READERS: dict[str, Reader] = {
    ".jsonl": _read_json,
    ".json": _read_json,
    ".csv": tables.read_rows,
    ".tsv": tables.read_rows,
    **_COLUMNAR_READERS,
}
