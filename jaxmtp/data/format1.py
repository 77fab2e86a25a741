"""Rebuilds the tokens of a run or an unfinished store that was started in format 1.

A resume needs the run's original batches, and its cached store may be deleted. These are format
1's rules for records, loss masks and the split, including those that format 2 corrects. They
must not change, and nothing new is built with them.
"""

import csv
import itertools
import os
from collections.abc import Collection, Iterator

import numpy as np
from jaxtyping import Bool, Int

from jaxmtp.config.schema import DataConfig
from jaxmtp.data import examples, reading, records
from jaxmtp.data.chat import ChatEncoder
from jaxmtp.data.conversations import Conversation
from jaxmtp.data.examples import Example, TextChunk, TokenSequence
from jaxmtp.data.sources import SourceFile
from jaxmtp.data.templates import Span
from jaxmtp.data.tokenizer import Tokenizer

_RECORD_EXTENSIONS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")


def read_examples(file: SourceFile, data: DataConfig) -> Iterator[Example]:
    if file.extension not in _RECORD_EXTENSIONS:
        yield from reading.read_text_chunks(file)
        return
    text_field = data.text_field or "text"
    kinds = ["messages", data.completion_field, text_field, "input_ids"]
    if data.text_field or data.completion_field != DataConfig.completion_field:
        kinds = [data.text_field or data.completion_field]
    names = [name.lower() for name in (*kinds, data.prompt_field, "labels", "tools")]
    reader = _read_table if file.extension in (".csv", ".tsv") else None
    for record in records.read_records(file, names, reader):
        fields = record.fields
        present = [name for name in kinds if name in fields] or ["input_ids"]
        kind = min(present, key=lambda name: fields.get(name) is None)
        if kind == text_field:
            yield from examples.split_text(record.get_text(kind))
        elif kind == data.completion_field:
            prompt = data.prompt_template.replace("{prompt}", record.get_text(data.prompt_field))
            yield TextChunk(record.get_text(kind), prompt=prompt)
        elif kind == "messages":
            messages = [
                {**m, "content": records.clean_text(m.get("content") or "", record.location)}
                for m in fields[kind] or []
            ]
            size = sum(len(message["content"]) for message in messages)
            tools = fields.get("tools") or None
            yield Conversation(record.location, messages, tools, character_count=size)
        else:
            labels = fields.get("labels")
            is_target = None if labels is None else np.array(labels) != examples.IGNORED_LABEL
            yield TokenSequence(record.location, np.array(fields.get(kind) or [], int), is_target)


def encode_chats(tokenizer: Tokenizer, conversations: list[Conversation]) -> list[tuple]:
    chat = tokenizer.default_chat
    turns = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "Ω"}]
    probe = chat.render(Conversation("", turns)).text
    end_of_turn = chat.special_pattern.search(probe.rpartition("Ω")[2])
    escaped = list(map(chat.escape, conversations))
    texts = [chat.render(conversation).text for conversation in escaped]
    spans = [
        [
            _find_reply(chat, c, i, text, end_of_turn and end_of_turn[0])
            for i in c.target_indices
            if i
        ]
        for c, text in zip(escaped, texts, strict=True)
    ]
    return chat.encode_texts(texts, spans)


def select_held_out(
    document_numbers: Int[np.ndarray, " n"], holdout: float
) -> Bool[np.ndarray, " n"]:
    """Evenly spaced documents, which are numbered from 1."""
    return np.floor(document_numbers * holdout) > np.floor((document_numbers - 1) * holdout)


def _find_reply(
    chat: ChatEncoder, conversation: Conversation, index: int, text: str, end_of_turn: str | None
) -> Span:
    prompt = chat.render(conversation, index, add_generation_prompt=True).text
    start = len(os.path.commonprefix([prompt, text]))  # noqa: RUF071
    if end_of_turn and (stop := text.find(end_of_turn, start)) >= 0:
        return Span(start, stop + len(end_of_turn), index)
    return Span(start, len(chat.render(conversation, index + 1).text), index)


def _read_table(file: SourceFile, _: Collection[str]) -> Iterator[tuple[str, dict]]:
    csv.field_size_limit(records.MAX_RECORD_CHARACTERS)
    with file.open() as stream:
        header = next((line for line in stream if line.strip()), "")
        delimiter = "\t" if file.extension == ".tsv" else max(",;\t", key=header.count)
        rows = csv.DictReader(itertools.chain([header], stream), delimiter=delimiter)
        for row in rows:
            if any(isinstance(cell, str) and cell.strip() for cell in row.values()):
                yield f"line {rows.line_num}", row
