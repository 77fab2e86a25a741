"""Converts records to examples, for training, regeneration and evaluation."""

import dataclasses
import functools
import re
from collections.abc import Iterable
from typing import Any, NoReturn

from jaxmtp.config.option_names import get_option_name
from jaxmtp.config.schema import PLACEHOLDER, DataConfig
from jaxmtp.data import conversations, token_records
from jaxmtp.data.conversations import Conversation, decode_json_field, parse_conversation
from jaxmtp.data.examples import Example, TextChunk, split_text
from jaxmtp.data.records import Record
from jaxmtp.errors import UserError, require

_CHAT_FIELDS = ("messages", "conversations", "conversation")
_MEDIA_FIELDS = ("image", "images", "audio", "audios", "video", "videos")
_WEIGHT_FIELDS = ("weight", "loss_weight", "sample_weight")
# They hold replies, or are merged into the prompt.
_REPLACED_FIELDS = (
    *("text", "completion", "output", "history"),
    *_CHAT_FIELDS,
    *conversations.CONTEXT_FIELDS,
    *token_records.FIELDS,
)
_FIXED_FIELDS = (
    *("prompt", "instruction", "input", "label"),
    *_MEDIA_FIELDS,
    *_WEIGHT_FIELDS,
    *_REPLACED_FIELDS,
)
_MESSAGE_LIST_JSON = re.compile(r'\s*\[\s*\{\s*"(role|from|content|value)"\s*:.*\]\s*', re.DOTALL)

# The kinds that a record can be, by precedence, each with its main field.
type Kinds = list[tuple[str, str]]


@dataclasses.dataclass
class Normalizer:
    """A field that would change what is trained is either applied or raises an error.

    Attributes:
      data: Supplies the field names and the prompt template.
      has_chat_template: Whether Alpaca records become conversations.
      accepts_prompts: Whether a record may have a prompt and no reply.
      has_chat_prompts: Whether such a prompt becomes a user's message.
    """

    data: DataConfig
    has_chat_template: bool = False
    accepts_prompts: bool = False
    has_chat_prompts: bool = False

    def __post_init__(self) -> None:
        data = self.data
        self._placeholders = {m[2] for m in PLACEHOLDER.finditer(data.prompt_template) if m[2]}
        self._has_prompt_template = data.prompt_template != DataConfig.prompt_template
        configured_names = (
            data.text_field,
            data.prompt_field,
            data.completion_field,
            *self._placeholders,
        )
        self.field_names = {
            name.lower(): name for name in (*_FIXED_FIELDS, *configured_names) if name
        }
        # An object with any of these keys is a record.
        self.content_field_names = {
            name.lower()
            for name in (*configured_names[:3], *_CHAT_FIELDS, "text", "instruction", "input_ids")
            if name
        }
        # A file has few distinct sets of keys, so the schema is cached for each set.
        self._get_schema = functools.lru_cache(maxsize=256)(self._resolve_schema)

    def normalize(self, record: Record) -> Iterable[Example]:
        """Returns one document, in several chunks if it is long."""
        renames, kinds = self._get_schema(tuple(record.fields))
        record = _rename_fields(record, renames)
        kind, name = self._select_kind(record, kinds)
        if kind == "text" and not _is_message_list(record.fields[name]):
            return split_text(record.get_text(name))
        if kind == "tokens":
            return [token_records.parse_token_record(record)]
        if not _has_loss(record):
            return [TextChunk("")]
        if kind in ("text", "chat"):
            return [self._parse_chat(record, name)]
        if kind == "prompt":
            return self._parse_pair(record, name, None)
        is_alpaca = name == "output" and "instruction" in record.fields
        candidates = [self.data.prompt_field, *["instruction"] * is_alpaca]
        prompt_name = next((n for n in candidates if n in record.fields), None)
        if prompt_name is None and "prompt" in self._placeholders:
            _raise_missing_field(record, candidates[:1], "data.prompt_field")
        return self._parse_pair(record, prompt_name or "", name)

    def get_other_fields(self, record: Record) -> dict[str, Any]:
        """The fields that remain valid when the record's messages or reply are replaced."""
        replaced = (*_REPLACED_FIELDS, self.data.text_field, self.data.completion_field)
        fields = _rename_fields(record, self._get_schema(tuple(record.fields))[0]).fields
        return {name: value for name, value in fields.items() if name not in replaced}

    def _resolve_schema(self, keys: tuple[str, ...]) -> tuple[dict[str, str], Kinds]:
        """Renames keys that differ from an expected name only in case or surrounding spaces."""
        expected = {key: self.field_names.get(key.strip().lower(), key) for key in keys}
        renames = {key: name for key, name in expected.items() if name not in keys}
        return renames, self._find_kinds({renames.get(key, key) for key in keys})

    def _select_kind(self, record: Record, kinds: Kinds) -> tuple[str, str]:
        """Merged tables give every record every field, so the first that is not empty decides."""
        fields = record.fields
        for kind, name in kinds:
            if kind == "masked tokens":
                if fields[name] and any(map(fields.get, token_records.LOSS_FIELDS)):
                    return "tokens", name
            elif fields[name]:
                return kind, name
        if not kinds:
            self._raise_unknown_kind(record)
        return next((entry for entry in kinds if fields[entry[1]] is not None), kinds[-1])

    def _find_kinds(self, keys: set[str]) -> Kinds:
        data = self.data
        kinds = [("masked tokens", "input_ids"), *(("chat", name) for name in _CHAT_FIELDS)]
        prompts = [("prompt", data.prompt_field)] if self.accepts_prompts else []
        kinds += [("pair", "completion"), *prompts, ("text", "text")]
        if "instruction" in keys:
            kinds += [("pair", "output")] + [("prompt", "instruction")] * self.accepts_prompts
        kinds += [("tokens", "input_ids")]
        if keys == {"input_ids", "labels"}:  # Regenerated text, whatever the corpus's fields.
            return [("tokens", "input_ids")]
        if data.text_field:
            is_prompt = prompts and data.text_field == data.prompt_field
            kinds = prompts if is_prompt else [("text", data.text_field)]
        elif data.completion_field != DataConfig.completion_field:
            kinds = [("pair", data.completion_field), *prompts]
        return [(kind, name) for kind, name in kinds if name in keys]

    def _raise_unknown_kind(self, record: Record) -> NoReturn:
        data = self.data
        fields = record.fields
        for name, value in fields.items():
            is_list = isinstance(value, list) and value and isinstance(value[0], dict)
            require(
                not is_list
                or _is_message_list(value)
                or self.field_names.keys().isdisjoint(value[0]),
                f"{record.location} is one object that wraps a list of records in {name!r}. Save "
                "that list alone, or one record on each line.",
            )
        if data.text_field:
            _raise_missing_field(record, [data.text_field], "data.text_field")
        if data.completion_field != DataConfig.completion_field:
            _raise_missing_field(record, [data.completion_field], "data.completion_field")
        text, prompt, completion = (
            get_option_name(f"data.{name}_field") for name in ("text", "prompt", "completion")
        )
        if self.accepts_prompts:
            suggestion = f"{prompt} to the field that holds a prompt"
        elif data.prompt_field in fields:
            suggestion = f"{completion} to the field that holds the reply to the prompt"
        else:
            suggestion = (
                f"{text} to the field that holds a document, or {prompt} and {completion} to those "
                "of a prompt and its reply"
            )
        expected = ["text", "messages", "prompt" if self.accepts_prompts else "completion"]
        raise UserError(
            f"{record.location} has no field {' or '.join(map(repr, expected))}, only "
            f"{list(fields)}. Set {suggestion}."
        )

    def _parse_chat(self, record: Record, name: str) -> Conversation:
        messages = decode_json_field(record.fields[name] or [], name, record.location)
        completion = record.fields.get(self.data.completion_field)
        if completion and isinstance(messages, list) and name != self.data.completion_field:
            conversation = parse_conversation(messages, record.fields, record.location)
            if conversation.messages and conversation.messages[-1]["role"] != "assistant":
                return _join_messages(record, messages, completion)
        return parse_conversation(messages, record.fields, record.location)

    def _parse_pair(self, record: Record, prompt_name: str, name: str | None) -> Iterable[Example]:
        """A prompt with the completion in the field `name`, or with none."""
        fields = record.fields
        prompt = fields.get(prompt_name)
        completion = fields[name] if name else None
        is_configured_field = prompt_name == self.data.prompt_field
        is_chat = (self.has_chat_template and not is_configured_field) or (
            self.has_chat_prompts and not name
        )
        is_chat &= not self._has_prompt_template
        history = decode_json_field(fields.get("history") or [], "history", record.location)
        if _is_message_list(prompt):
            require(
                not self._has_prompt_template,
                f"{record.location}: {get_option_name('data.prompt_template')} cannot be applied "
                "to a prompt that is a list of messages. Remove it.",
            )
            messages = decode_json_field(prompt, prompt_name, record.location)
            return [_join_messages(record, messages, completion)]
        text = self._format_prompt(record, prompt_name, name)
        if is_chat or history or _is_message_list(completion) or fields.get("tools"):
            messages = _parse_history(history, record.location)
            return [_join_messages(record, [*messages, _make_message("user", text)], completion)]
        if "system" not in self._placeholders:
            system = record.get_text("system") or record.get_text("system_prompt")
            text = "\n\n".join(filter(None, (system, text)))
        if not (is_configured_field or self._has_prompt_template):
            text += "\n\n"  # An Alpaca instruction has no separator of its own.
        require(
            len(text) <= conversations.MAX_CHARACTERS,
            f"{record.location} has a prompt of over {conversations.MAX_CHARACTERS:,} characters, "
            "which is the limit.",
        )
        return split_text(_get_scalar_text(record, name) if name else "", text)

    def _format_prompt(self, record: Record, prompt_name: str, completion_name: str | None) -> str:
        prompt = _get_scalar_text(record, prompt_name)
        is_alpaca = prompt_name == "instruction" and completion_name != "input"
        if is_alpaca and "input" not in self._placeholders:
            prompt = "\n\n".join(filter(None, (prompt, _get_scalar_text(record, "input"))))

        def substitute(match: re.Match[str]) -> str:
            escaped, name = match.groups()
            if escaped or name == "prompt":
                return escaped or prompt
            option = get_option_name("data.prompt_template")
            require(
                name in record.fields or (is_alpaca and name in ("input", "system")),
                f"{record.location} has no field {name!r}, which {option} names, only "
                f"{list(record.fields)}. For literal braces, write {{{{{name}}}}}.",
            )
            require(
                name != completion_name,
                f"{option} names {name!r}, so each prompt would contain its own completion. For "
                f"literal braces, write {{{{{name}}}}}.",
            )
            return _get_scalar_text(record, name)

        return PLACEHOLDER.sub(substitute, self.data.prompt_template)


def _rename_fields(record: Record, renames: dict[str, str]) -> Record:
    if not renames:
        return record
    return record._replace(fields={renames.get(k, k): v for k, v in record.fields.items()})


def _has_loss(record: Record) -> bool:
    """False for a weight of 0 and for KTO's undesirable completions."""
    fields = record.fields
    location = record.location
    for name in _MEDIA_FIELDS:
        require(not fields.get(name), f"{location}: `{name}` is not supported, only text.")
    for name in token_records.LOSS_FIELDS[1:]:
        require(not fields.get(name), f"{location}: `{name}` needs input_ids to apply to.")
    has_loss = str(fields.get("label")).lower() != "false"
    for name in (name for name in _WEIGHT_FIELDS if fields.get(name) not in (None, "")):
        has_loss &= conversations.parse_flag(fields[name], name, location)
    return has_loss


def _join_messages(record: Record, prompt: list[Any], completion: Any) -> Conversation:
    """Only the completion has a loss, as in TRL."""
    if _is_message_list(completion):
        replies = decode_json_field(completion, "completion", record.location)
        # Preference datasets often repeat the prompt in each completion.
        replies = replies[len(prompt) :] if replies[: len(prompt)] == prompt else replies
    else:
        is_blank = completion in (None, []) or not str(completion).strip()
        text = str(completion) if isinstance(completion, int | float) else completion
        replies = [] if is_blank else [_make_message("assistant", text)]
    return parse_conversation([*prompt, *replies], record.fields, record.location, len(prompt))


def _parse_history(history: Any, location: str) -> list[Any]:
    """Alpaca's earlier turns, as pairs of a prompt and its reply."""
    if _is_message_list(history):
        return history
    require(
        isinstance(history, list) and all(isinstance(p, list) and len(p) == 2 for p in history),
        f"{location}: history must be a list of [prompt, reply] pairs.",
    )
    roles = ("user", "assistant")
    return [_make_message(r, text) for pair in history for r, text in zip(roles, pair, strict=True)]


def _make_message(role: str, content: Any) -> dict[str, Any]:
    return {"role": role, "content": content}


def _is_message_list(value: Any) -> bool:
    if isinstance(value, str):
        return value[:1] == "[" and bool(_MESSAGE_LIST_JSON.fullmatch(value))
    is_list = isinstance(value, list) and bool(value) and isinstance(value[0], dict)
    return is_list and ("role" in value[0] or "from" in value[0])


def _get_scalar_text(record: Record, name: str) -> str:
    """Exports store an answer such as 42 as a number."""
    value = record.fields.get(name)
    return str(value) if type(value) in (int, float) else record.get_text(name)


def _raise_missing_field(record: Record, names: list[str], field: str) -> NoReturn:
    raise UserError(
        f"{record.location} has no field {' or '.join(map(repr, names))}, only "
        f"{list(record.fields)}. Set {get_option_name(field)} to one of them."
    )
