"""Reads records as jobs: the turns to regenerate, with their context and settings."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from jaxmtp.config.schema import DataConfig
from jaxmtp.data import examples, reading
from jaxmtp.data.conversations import Conversation, Message
from jaxmtp.data.examples import Example
from jaxmtp.data.normalization import Normalizer
from jaxmtp.data.prompts import extract_prompt
from jaxmtp.data.sources import SourceFile
from jaxmtp.data.tokenizer import Tokenizer
from jaxmtp.errors import UserError
from jaxmtp.language_model import check_token_ids
from jaxmtp.training.regeneration.settings import Settings

_DOCUMENT_PROMPT_TOKENS = 32  # The length of the prefix that is a plain document's prompt.


@dataclasses.dataclass(frozen=True)
class Job:
    location: str
    example: Example  # The first of the record's document.
    fields: Mapping[str, Any]  # Those that are copied to the output.
    settings: Settings


def create_normalizer(data: DataConfig, tokenizer: Tokenizer) -> Normalizer:
    has_template = bool(tokenizer.chat_templates)
    return Normalizer(data, has_template, accepts_prompts=True, has_chat_prompts=has_template)


def read_jobs(
    files: Iterable[SourceFile], normalizer: Normalizer, settings: Settings, splits_lines: bool
) -> Iterator[Job]:
    for file in files:
        for record, example in reading.read_document_starts(file, normalizer, splits_lines):
            fields = normalizer.get_other_fields(record)
            yield Job(
                record.location, example, fields, settings.apply_record(fields, record.location)
            )


def plan_turns(conversation: Conversation) -> tuple[Conversation, list[int]]:
    """Returns the chat with a placeholder in each turn to regenerate, and those turns' indices.

    A chat that does not end with a reply gets one. An assistant's greeting answers no prompt, so
    it stays, without a loss. No turn is regenerated if none would have a loss, or if every
    prompt is blank, as that of a table's empty cell is.
    """
    messages: list[Message] = list(conversation.messages)
    if messages and messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant"})
    roles = [message["role"] for message in messages]
    first_prompt = roles.index("user") if "user" in roles else 0
    replies = [index for index, role in enumerate(roles) if role == "assistant"]
    turns = [index for index in replies if index > first_prompt]
    has_prompt = any(m.get("content", "").strip() for m in messages if m["role"] != "assistant")
    for index in turns:  # Some templates reject an empty content.
        messages[index] = {"role": "assistant", "content": "Reply"}
    masked = conversation.masked_indices.union(replies[: len(replies) - len(turns)])
    planned = dataclasses.replace(conversation, messages=messages, masked_indices=masked)
    return planned, turns if has_prompt and not masked.issuperset(turns) else []


def get_prefix(conversation: Conversation, message_count: int) -> Conversation:
    return dataclasses.replace(conversation, messages=conversation.messages[:message_count])


def encode_text_prompt(job: Job, tokenizer: Tokenizer) -> list[int]:
    """The prompt of a record that is not a chat. Empty if it has nothing to continue."""
    prompt = extract_prompt(job.example)
    if isinstance(prompt, str):
        return tokenizer.prefix + tokenizer.encode(prompt)
    if isinstance(prompt, list):
        return prompt
    if job.example.is_empty:
        return []
    length = min(_DOCUMENT_PROMPT_TOKENS, job.settings.max_length // 2)
    return examples.encode_examples([job.example], tokenizer)[0].ids[:-1][:length]


def check_job(job: Job, tokenizer: Tokenizer, vocab_size: int) -> None:
    """Raises the errors that the job's prompts would, without the cost of tokenizing them."""
    example = job.example
    try:
        chat = tokenizer.chat if isinstance(example, Conversation) else None
        if isinstance(example, examples.TokenSequence):
            check_token_ids(example.ids, vocab_size)
    except UserError as error:
        raise UserError(f"{job.location}: {error}") from error
    if chat and isinstance(example, Conversation):
        conversation, turns = plan_turns(example)
        if turns:
            chat.render_prompt(get_prefix(conversation, turns[-1]), is_training=True)
