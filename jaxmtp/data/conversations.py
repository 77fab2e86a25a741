"""Parses the supported chat formats into one `Conversation` of OpenAI-style messages."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any

from jaxmtp.data.records import clean_text
from jaxmtp.errors import UserError, require

type Message = Mapping[str, Any]

ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
# The tokenizer needs about 150 bytes per character to report token offsets.
MAX_CHARACTERS = 2**22
# The fields of a record that accompany its messages.
CONTEXT_FIELDS = (
    "system",
    "system_prompt",
    "tools",
    "functions",
    "documents",
    "chat_template_kwargs",
)
# The `finish_reason` of a reply that reached its token limit, as in OpenAI's API.
TRUNCATED = "length"
_MAX_NESTING_DEPTH = 64
_ROLE_ALIASES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "model": "assistant",
    "bot": "assistant",
    "observation": "tool",
    "function_response": "tool",
    "function-response": "tool",
}
_TOOL_CALL_ROLES = ("function_call", "function-call", "tool_call")
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
# Each trainer's key for one message's loss, with the value that means "train on it".
_LOSS_KEYS = {"weight": 1, "train": 1, "training": 1, "loss": 1, "masked": 0}
_FLAG_VALUES = dict.fromkeys(("0", "0.0", "false"), False) | dict.fromkeys(
    ("1", "1.0", "true"), True
)
_UNSUPPORTED_KEYS = ("train_detail", "training_detail", "loss_scale", "images", "audio")
_TEXT_PART_TYPES = ("text", "input_text", "output_text")


@dataclasses.dataclass(frozen=True)
class Conversation:
    """`content` is a string, or absent from a message that only calls tools."""

    location: str  # Its file and line, for errors.
    messages: Sequence[Message]
    tools: Sequence[Mapping[str, Any]] | None = None
    variables: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # For the template.
    masked_indices: frozenset[int] = frozenset()  # Assistant messages that have no loss.
    character_count: int = 0

    starts_document = ends_document = True

    @property
    def target_indices(self) -> list[int]:
        replies = (i for i, message in enumerate(self.messages) if message["role"] == "assistant")
        return [index for index in replies if index not in self.masked_indices]

    @property
    def is_empty(self) -> bool:
        """Whether no reply to a prompt has a loss."""
        return not any(index > 0 for index in self.target_indices)

    def get_texts(self) -> list[str]:
        return [message.get("content", "") for message in self.messages]

    def get_prompt(self) -> "Conversation":
        """The messages before the first reply to a user that has a loss."""
        roles = [message["role"] for message in self.messages]
        replies = (index for index in self.target_indices if "user" in roles[:index])
        default = max((i + 1 for i, role in enumerate(roles) if role != "assistant"), default=0)
        return dataclasses.replace(self, messages=self.messages[: next(replies, default)])


def parse_conversation(
    messages: Any, fields: Mapping[str, Any], location: str, prompt_length: int = 0
) -> Conversation:
    """Validates and normalizes a chat.

    Args:
      messages: OpenAI or ShareGPT messages, as a list or as its JSON text.
      fields: The record, of which `CONTEXT_FIELDS` are read.
      location: Names the record in errors.
      prompt_length: How many of the first `messages` have no loss.
    """
    context = {name: fields[name] for name in CONTEXT_FIELDS if fields.get(name)}
    for name in context.keys() - {"system", "system_prompt"}:
        context[name] = decode_json_field(context[name], name, location)
    cleaner = _Cleaner(location)
    messages, context = cleaner.clean([decode_json_field(messages, "messages", location), context])
    require(
        isinstance(messages, list) and all(isinstance(message, dict) for message in messages),
        f"{location}: messages must be a list of objects, each with a role and a content.",
    )
    parsed = []
    masked_indices = set()
    if system := context.get("system") or context.get("system_prompt"):
        system = _join_text_parts(system, f"{location}: system")
        parsed.append({"role": "system", "content": system})
    for index, source in enumerate(messages):
        message, has_loss = _parse_message(source, f"{location}: message {index + 1}")
        if system and index == 0 and message["role"] == "system":
            require(
                message["content"].strip() in (system.strip(), ""),
                f"{location} has both a `system` field and a different system message. Keep one.",
            )
            continue
        if not has_loss or index < prompt_length:
            masked_indices.add(len(parsed))
        parsed.append(message)

    variables = context.get("chat_template_kwargs", {})
    require(isinstance(variables, dict), f"{location}: chat_template_kwargs must be an object.")
    if documents := context.get("documents"):
        variables["documents"] = documents
    tools = _parse_tools(context, variables.pop("tools", None), location)
    return Conversation(
        location, parsed, tools, variables, frozenset(masked_indices), cleaner.character_count
    )


def decode_json_field(value: Any, name: str, location: str) -> Any:
    """CSV files, and many Parquet files, store a nested field as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise UserError(f"{location}: {name} is text, but not valid JSON: {error}.") from error


def parse_flag(value: Any, name: str, location: str) -> bool:
    """Accepts 0 and 1 as numbers, booleans or text."""
    text = str(value).strip().lower()
    require(text in _FLAG_VALUES, f"{location}: `{name}` must be 0 or 1, not {value!r}.")
    return _FLAG_VALUES[text]


class _Cleaner:
    """Copies a JSON value with `clean_text` applied, and enforces the size limits."""

    def __init__(self, location: str):
        self._location = location
        self.character_count = 0

    def clean(self, value: Any, depth: int = 0) -> Any:
        if isinstance(value, str):
            self.character_count += len(value)
            if self.character_count > MAX_CHARACTERS:
                raise UserError(
                    f"{self._location} is a conversation of over {MAX_CHARACTERS:,} characters, "
                    "which is the limit. Split it, or store it as `text` or `input_ids`."
                )
            return clean_text(value, self._location)
        if depth > _MAX_NESTING_DEPTH:
            raise UserError(f"{self._location} is nested over {_MAX_NESTING_DEPTH} levels deep.")
        if isinstance(value, Mapping):
            return {key: self.clean(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.clean(item, depth + 1) for item in value]
        return value


def _parse_message(source: dict[str, Any], location: str) -> tuple[dict[str, Any], bool]:
    """Returns the message, and whether it may have a loss."""
    message = {key: value for key, value in source.items() if value is not None}
    role = message.pop("role", None) or message.pop("from", None)
    require(isinstance(role, str), f"{location} has no `role` or `from`, only {list(source)}.")
    role = role.strip().lower()
    content = message.pop("content", None) if "content" in message else message.pop("value", None)
    content = message.pop("refusal", None) if content is None else content
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if role in _TOOL_CALL_ROLES:
        role, content, calls = "assistant", None, content
    role = _ROLE_ALIASES.get(role, role)
    require(role in ROLES, f"{location}: the role {role!r} is not one of {', '.join(ROLES)}.")
    for key in _UNSUPPORTED_KEYS:
        require(not message.get(key), f"{location}: `{key}` is not supported.")

    parsed: dict[str, Any] = {"role": role}
    if role in ("tool", "function", "ipython") and _is_structured_result(content):
        content = json.dumps(content, ensure_ascii=False)
    if content is not None:
        parsed["content"] = _join_text_parts(content, location)
    if calls := decode_json_field(calls or None, "tool_calls", location):
        calls = calls if isinstance(calls, list) else [calls]
        parsed["tool_calls"] = [_parse_tool_call(call, location) for call in calls]
    # Templates disagree on this key's name, so each gets the one that it reads.
    if reasoning := next(filter(None, map(message.get, _REASONING_KEYS)), None):
        require(isinstance(reasoning, str), f"{location}: the reasoning must be text.")
        message = {"thinking": reasoning, **message, "reasoning_content": reasoning}
    require(len(parsed) > 1, f"{location} has neither a content nor tool_calls.")
    has_loss = _pop_loss_flag(message, role, location)
    return parsed | message, has_loss


def _pop_loss_flag(message: dict[str, Any], role: str, location: str) -> bool:
    has_loss = True
    for key in [key for key in _LOSS_KEYS if key in message]:
        value = message.pop(key)
        is_trained = parse_flag(value, key, location) == _LOSS_KEYS[key]
        require(
            role == "assistant" or not is_trained,
            f"{location}: `{key}` is {value!r} for the role {role}, but only the assistant's "
            "messages can have a loss. Remove it.",
        )
        has_loss &= is_trained
    return has_loss


def _is_structured_result(content: Any) -> bool:
    if isinstance(content, list):
        return not content or not all(isinstance(p, dict) and "type" in p for p in content)
    return not isinstance(content, str | None)


def _join_text_parts(content: Any, location: str) -> str:
    if isinstance(content, str):
        return content
    require(isinstance(content, list), f"{location}: the content must be text or a list of parts.")
    texts = []
    for part in content:
        part = {"text": part} if isinstance(part, str) else part
        part_type = part.get("type", "text") if isinstance(part, dict) else type(part).__name__
        require(
            part_type in _TEXT_PART_TYPES and isinstance(part.get("text"), str),
            f"{location} has a content part of type {part_type!r} that is not text.",
        )
        texts.append(part["text"])
    return "".join(texts)


def _parse_tool_call(call: Any, location: str) -> dict[str, Any]:
    require(isinstance(call, dict), f"{location}: each of tool_calls must be an object.")
    if "function" not in call:
        function = {key: call.pop(key) for key in ("name", "arguments") if key in call}
        require(
            not call.keys() - {"id", "type"}, f"{location}: a tool call has the keys {[*call]}."
        )
        call = call | {"function": function}
    function = call["function"]
    require(
        isinstance(function, dict) and isinstance(function.get("name"), str),
        f"{location}: each of tool_calls needs a function name.",
    )
    if function.get("arguments") is None:
        function["arguments"] = {}
    return call if "type" in call else {"type": "function", **call}


def _parse_tools(
    context: Mapping[str, Any], default: Any, location: str
) -> Sequence[Mapping[str, Any]] | None:
    functions = context.get("functions")
    tools = context.get("tools") or functions or default or []
    require(isinstance(tools, list), f"{location}: tools must be a list of objects.")
    tools = [decode_json_field(tool, "tools", location) for tool in tools]
    require(
        all(isinstance(t, dict) for t in tools), f"{location}: tools must be a list of objects."
    )
    return (wrap_tools(tools) if functions else tools) or None


def wrap_tools(tools: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """Converts bare function schemas, as ShareGPT and OpenAI's `functions` have, to tools."""
    return [
        {"type": "function", "function": tool} if "name" in tool and "type" not in tool else tool
        for tool in tools
    ]
