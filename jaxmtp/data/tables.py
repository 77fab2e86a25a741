"""Reads CSV and TSV files as spreadsheets save them."""

import collections
import csv
import itertools
import logging
from collections.abc import Collection, Iterator

from jaxmtp.data.sources import SourceFile
from jaxmtp.errors import UserError, require

logger = logging.getLogger(__name__)

MAX_CELL_CHARACTERS = 2**28
_MAX_PREAMBLE_LINES = 16
# Spreadsheets save "CSV" with semicolons in much of the world.
_DELIMITERS = ",;\t|"


def read_rows(file: SourceFile, field_names: Collection[str]) -> Iterator[tuple[str, dict]]:
    """Yields each row's position and its cells by column name."""
    csv.field_size_limit(MAX_CELL_CHARACTERS)
    with file.open() as stream:
        first_lines = list(itertools.islice(stream, _MAX_PREAMBLE_LINES))
        header_index, delimiter = _find_header(first_lines, file.format, field_names)
        if title := " ".join("".join(first_lines[:header_index]).replace(delimiter, " ").split()):
            logger.info(f"{file.path}: skipping the text above the header: {title[:60]!r}.")
        lines = itertools.chain(first_lines[header_index:], stream)
        is_spaced = _has_space_after_delimiters(first_lines[header_index:], delimiter)
        rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
        try:
            header = next(filter(_has_text, rows), [])
            names = _parse_header(header, field_names)
            # Concatenated files repeat their header.
            for row in (row for row in rows if _has_text(row) and (row != header or len(row) == 1)):
                position = f"line {header_index + rows.line_num}"
                _check_row(row, names, delimiter, position)
                yield position, dict(itertools.zip_longest(names, row[: len(names)]))
        except csv.Error as error:
            line = header_index + rows.line_num
            raise UserError(f"line {line} is not quoted as in CSV: {error}.") from error


def _find_header(lines: list[str], extension: str, names: Collection[str]) -> tuple[int, str]:
    """Returns the header's line index and the delimiter. A title may precede the header."""
    candidates = []
    for index, line in enumerate(lines):
        delimiter = "\t" if extension == ".tsv" else max(_DELIMITERS, key=line.count)
        if any(cell.strip().strip('"').strip().lower() in names for cell in line.split(delimiter)):
            return index, delimiter
        if line.strip(f"{_DELIMITERS} \n"):
            candidates.append((index, delimiter))
    return candidates[0] if candidates else (0, ",")


def _has_space_after_delimiters(lines: list[str], delimiter: str) -> bool:
    """Whether each delimiter has a trailing space ("a, b"). Otherwise leading spaces are data."""
    header, first_row, *_ = [line.rstrip("\n") for line in lines if line.strip()] + ["", ""]
    names = [name.strip() for name in header.split(delimiter)]
    separator = f"{delimiter} "
    return len(names) > 1 and header == separator.join(names) and separator in first_row


def _parse_header(header: list[str], field_names: Collection[str]) -> list[str]:
    # After a padded delimiter, the csv module leaves a cell's quotes in place.
    names = [cell.strip().strip('"') for cell in header]
    counts = collections.Counter(name.lower() for name in names if name.lower() in field_names)
    for name, count in counts.items():
        require(count == 1, f"its header has {count} columns named {name!r}. Rename all but one.")
    while names and not names[-1]:
        names.pop()
    return names


def _check_row(row: list[str], names: list[str], delimiter: str, position: str) -> None:
    if _has_text(row[len(names) :]):
        raise UserError(
            f"{position} has more cells than the header has names. Quote text that contains "
            f"{delimiter!r}, or name every column."
        )
    if delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in row):
        raise UserError(f"{position} ends a quoted cell that appears to contain several rows.")


def _has_text(cells: list[str]) -> bool:
    return any(cell.strip() for cell in cells)
