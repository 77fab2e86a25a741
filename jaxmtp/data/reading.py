"""Reads a file's documents as examples."""

from collections.abc import Iterator

from jaxmtp.data import examples, records
from jaxmtp.data.examples import Example, TextChunk
from jaxmtp.data.normalization import Normalizer
from jaxmtp.data.records import Record
from jaxmtp.data.sources import SourceFile, add_file_context
from jaxmtp.data.token_formats import is_token_file
from jaxmtp.errors import require
from jaxmtp.utils.retries import retry_iteration

# Preparation can take days, so reads are retried through a long outage of the Hub or a bucket.
_READ_TIMEOUT_SECONDS = 600


def read_examples(file: SourceFile, normalizer: Normalizer) -> Iterator[Example]:
    """A plain text file is one document, and so is a record."""
    return retry_iteration(lambda: _read_examples(file, normalizer), _READ_TIMEOUT_SECONDS)


def _read_examples(file: SourceFile, normalizer: Normalizer) -> Iterator[Example]:
    if not records.has_records(file):
        chunks = read_text_chunks(file)
        first = next(chunks)
        if not records.starts_with_record(first.text, normalizer.content_field_names):
            yield first
            yield from chunks
            return
    for record in records.read_records(file, normalizer.field_names):
        yield from normalizer.normalize(record)


def read_document_starts(
    file: SourceFile, normalizer: Normalizer, splits_lines: bool
) -> Iterator[tuple[Record, Example]]:
    """Yields each record, with all of its fields, and the first example of its document.

    A plain text file is one document or, with `splits_lines`, a prompt on each line.
    """

    def read_starts() -> Iterator[tuple[Record, Example]]:
        if is_record_file(file, normalizer):
            file_records = records.read_complete_records(file, normalizer.field_names)
        elif splits_lines:
            name = normalizer.data.prompt_field
            file_records = (
                Record(f"{file.path}, line {n}", {name: x}) for n, x in read_lines(file)
            )
        else:
            yield Record(file.path, {}), next(read_text_chunks(file))
            return
        for record in file_records:
            yield record, next(iter(normalizer.normalize(record)))

    return retry_iteration(read_starts, _READ_TIMEOUT_SECONDS)


def read_lines(file: SourceFile) -> Iterator[tuple[int, str]]:
    """Yields the lines that are not blank, with their numbers."""
    with add_file_context(file), file.open() as lines:
        for line_number, line in enumerate(lines, 1):
            if line.strip():
                yield line_number, check_text(line).removesuffix("\n")


def is_record_file(file: SourceFile, normalizer: Normalizer) -> bool:
    return records.has_records(file) or records.starts_with_record(
        next(read_text_chunks(file)).text, normalizer.content_field_names
    )


def read_text_chunks(file: SourceFile) -> Iterator[TextChunk]:
    require(
        not is_token_file(file),
        f"{file.path} is a token file, but text or records are required here. Training reads a "
        "token file in place, without `jaxmtp prepare`, if it is on a local or mounted disk.",
    )
    with add_file_context(file), file.open() as stream:
        blocks = iter(lambda: check_text(stream.read(examples.CHUNK_CHARACTERS)), "")
        for chunk in examples.align_chunks(blocks):
            if chunk.ends_document:
                # Editors differ in how many line breaks they leave at the end of a file.
                chunk = chunk._replace(text=chunk.text.rstrip("\n") + "\n")
            yield chunk


def check_text(text: str) -> str:
    require("\0" not in text, "it contains NUL bytes, so it is not UTF-8 text.")
    return text
