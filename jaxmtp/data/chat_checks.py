"""Checks that a chat template's output includes all of a conversation's content."""

import heapq
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from jaxmtp.config.option_names import get_option_name
from jaxmtp.data.conversations import Conversation, Message
from jaxmtp.data.templates import Rendering
from jaxmtp.errors import UserError

_WORD = re.compile(r"\w+|[^\w\s\"\\]")
_SAMPLE_LENGTH = 256


def contains_text(output: str, text: str) -> bool:
    """Whether `output` has `text`, which a template may have trimmed, split or JSON-encoded."""
    if text in output:
        return True
    words = heapq.nlargest(2, _WORD.findall(text.rstrip()[-_SAMPLE_LENGTH:]), key=len)
    return not words or any(word in output or json.dumps(word)[1:-1] in output for word in words)


def find_omitted_tool_call(conversation: Conversation, rendering: Rendering) -> UserError | None:
    for index, message, output in _iterate_outputs(conversation, rendering):
        for call in message.get("tool_calls", ()):
            if call["function"]["name"] not in output:
                return _make_omission_error(index, "tool_calls")
    return None


def has_malformed_tool_call(conversation: Conversation, rendering: Rendering) -> bool:
    """Whether the template expected another type for a call's `arguments` or an absent content."""
    for _, message, output in _iterate_outputs(conversation, rendering):
        calls = message.get("tool_calls", ())
        if any(_is_malformed(call["function"]["arguments"], output) for call in calls):
            return True
        if (
            calls
            and "content" in message
            and "None" in output
            and "None" not in json.dumps(message)
        ):
            return True
    return False


def find_omissions(conversation: Conversation, rendering: Rendering) -> set[str]:
    """Returns the kinds of content that the template omitted. An omitted reply is an error."""
    omissions = set()
    targets = set(conversation.target_indices)
    for index, message, output in _iterate_outputs(conversation, rendering):
        if message["role"] != "assistant":
            content = message.get("content") or ""
            if not contains_text(output, content) and content.strip() not in rendering.text:
                omissions.add(f"{message['role']} messages")
            continue
        inline_reasoning, _, answer = (message.get("content") or "").rpartition("</think>")
        reasoning = message.get("reasoning_content") or inline_reasoning.replace("<think>", "")
        parts = {"reasoning": reasoning, "assistant text": answer}
        present = {name for name, text in parts.items() if text.strip()}
        omitted = {name for name in present if not contains_text(output, parts[name])}
        if omitted and omitted == present and index in targets and "tool_calls" not in message:
            raise _make_omission_error(index, "content")
        omissions |= omitted
    names = (tool.get("function", tool).get("name") for tool in conversation.tools or ())
    if any(isinstance(name, str) and name not in rendering.text for name in names):
        omissions.add("tools")
    return omissions


def _iterate_outputs(
    conversation: Conversation, rendering: Rendering
) -> Iterator[tuple[int, Message, str]]:
    """Each message with the text written for it, or with the untraced text if there is none."""
    outputs: dict[int | None, str] = {}
    stop = 0
    for span in rendering.message_spans:
        outputs[None] = outputs.get(None, "") + rendering.text[stop : span.start]
        stop = span.stop
        text = rendering.text[span.start : stop]
        outputs[span.message_index] = outputs.get(span.message_index, "") + text
    untraced = outputs.get(None, "") + rendering.text[stop:]
    for index, message in enumerate(conversation.messages):
        yield index, message, outputs.get(index, untraced)


def _is_malformed(arguments: Any, output: str) -> bool:
    if isinstance(arguments, str):
        return arguments not in output or json.dumps(arguments, ensure_ascii=False) in output
    return isinstance(arguments, Mapping) and bool(arguments) and repr(arguments) in output


def _make_omission_error(index: int, field: str) -> UserError:
    return UserError(
        f"The chat template omits the {field} of message {index + 1}. Remove such records, or set "
        f"{get_option_name('data.chat_template')} to a template that writes {field}."
    )
