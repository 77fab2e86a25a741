"""Extracts the prompts that regeneration and evaluation give to a model."""

import itertools
from collections.abc import Iterable, Iterator

from jaxmtp.data import reading, records
from jaxmtp.data.conversations import Conversation
from jaxmtp.data.examples import Example, TextChunk
from jaxmtp.data.normalization import Normalizer
from jaxmtp.data.sources import SourceFile
from jaxmtp.errors import require

type DataPrompt = str | list[int] | Conversation


def extract_prompt(example: Example) -> DataPrompt | None:
    """Returns the prompt of the document that `example` starts, or None for plain text."""
    if isinstance(example, Conversation):
        return example.get_prompt()
    if isinstance(example, TextChunk):
        return example.prompt or None
    return example.ids[: example.prompt_length].tolist() or None


def read_prompts(file: SourceFile, normalizer: Normalizer, limit: int | None) -> list[DataPrompt]:
    """One prompt for each record or, in a plain text file, for each line that is not blank."""
    prompts = list(itertools.islice(_iterate_prompts(file, normalizer), limit))
    require(prompts, f"{file.path} contains no prompts.")
    return prompts


def _iterate_prompts(file: SourceFile, normalizer: Normalizer) -> Iterator[DataPrompt]:
    if not reading.is_record_file(file, normalizer):
        yield from (line for _, line in reading.read_lines(file))
        return
    for record in records.read_records(file, normalizer.field_names):
        first, *others = normalizer.normalize(record)
        prompt = extract_prompt(first) or _join_document([first, *others])
        is_present = prompt.messages if isinstance(prompt, Conversation) else prompt
        require(is_present, f"{record.location}: the prompt is empty.")
        yield prompt


def _join_document(parts: Iterable[Example]) -> str | list[int]:
    texts = []
    for part in parts:
        if not isinstance(part, TextChunk | Conversation):
            return part.ids.tolist()
        texts += part.get_texts()
    return "".join(texts)
