"""Encodes conversations with a tokenizer's chat template."""

import bisect
import contextlib
import dataclasses
import datetime
import itertools
import json
import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tokenizers
from jaxtyping import Bool

from jaxmtp.config.option_names import get_option_name
from jaxmtp.data import chat_checks
from jaxmtp.data.chat_masks import TargetFinder
from jaxmtp.data.conversations import Conversation, Message, wrap_tools
from jaxmtp.data.templates import ChatTemplate, Rendering, Span, compile_template
from jaxmtp.errors import UserError, require

# Some templates write the date, and a corpus's tokens must not depend on the current date.
_TRAINING_DATE = datetime.date(2025, 1, 1)


class EncodedChat(NamedTuple):
    ids: list[int]
    is_target: Bool[np.ndarray, " n"]
    omissions: set[str]  # The kinds of content that the template did not write.


class ChatEncoder:
    """Only the template can emit a special token. The same string in a message is encoded as text.

    Such strings are escaped before rendering. Those that remain afterwards are replaced
    by random aliases, which are the only special tokens that the tokenizer matches.
    """

    def __init__(
        self,
        templates: Mapping[str, str],
        backend: tokenizers.Tokenizer,
        variables: Mapping[str, Any],
    ):
        self._templates = templates
        self._backend = backend
        self._variables = variables
        secret = secrets.token_hex(8)
        self._escape_marker = f"[{secret}]"
        special_tokens = {i: t for i, t in backend.get_added_tokens_decoder().items() if t.special}
        self._aliases = {token.content: f"<{secret}:{i}>" for i, token in special_tokens.items()}
        alternation = "|".join(map(re.escape, sorted(self._aliases, key=len, reverse=True)))
        self.special_pattern = re.compile(alternation)
        self._replaced_pattern = re.compile(f"{alternation}|{re.escape(self._escape_marker)}")
        backend.add_tokens(
            [
                tokenizers.AddedToken(
                    self._aliases[t.content], lstrip=t.lstrip, rstrip=t.rstrip, normalized=False
                )
                for t in special_tokens.values()
            ]
        )
        self._original_ids = {
            backend.token_to_id(self._aliases[t.content]): i for i, t in special_tokens.items()
        }

    def encode_prompt(self, conversation: Conversation, is_training: bool = False) -> list[int]:
        """The conversation, followed by the generation prompt."""
        return self.encode_texts([self.render_prompt(conversation, is_training)], [[]])[0][0]

    def render_prompt(self, conversation: Conversation, is_training: bool) -> str:
        """With `is_training`, the template gets the fixed date of training instead of today's."""
        date = _TRAINING_DATE if is_training else datetime.date.today()
        with _add_location(conversation):
            return self._render_adapted(conversation, True, date)[1].text

    def reads_reasoning(self, conversation: Conversation) -> bool:
        """Whether the template takes a message's reasoning from a field of its own."""
        return "reasoning_content" in self._select_template(conversation).source

    def encode_conversations(self, conversations: Sequence[Conversation]) -> list[EncodedChat]:
        texts = []
        spans = []
        omissions = []
        for conversation in conversations:
            with _add_location(conversation):
                adapted, rendering = self._render_adapted(conversation, False, _TRAINING_DATE)
                omissions.append(chat_checks.find_omissions(adapted, rendering))
                spans.append(self._find_target_spans(adapted, rendering))
            texts.append(rendering.text)
        encoded = zip(self.encode_texts(texts, spans), omissions, strict=True)
        return [EncodedChat(*tokens, omitted) for tokens, omitted in encoded]

    def escape(self, conversation: Conversation) -> Conversation:
        """Escapes every special-token string in the user's data."""
        fields = ("messages", "tools", "variables")
        changes = {name: self._escape_value(getattr(conversation, name)) for name in fields}
        return dataclasses.replace(conversation, **changes)

    def render(
        self,
        escaped: Conversation,
        message_count: int | None = None,
        add_generation_prompt: bool = False,
        date: datetime.date = _TRAINING_DATE,
    ) -> Rendering:
        defaults = {"documents": None, **self._variables, **escaped.variables}
        fixed_variables = {
            "tools": escaped.tools,
            "add_generation_prompt": add_generation_prompt,
            "strftime_now": date.strftime,
        }
        return self._select_template(escaped).render(
            escaped.messages[:message_count], defaults | fixed_variables
        )

    def encode_texts(
        self, texts: Sequence[str], target_spans: Sequence[Sequence[Span]]
    ) -> list[tuple[list[int], Bool[np.ndarray, " n"]]]:
        """Each rendered text's ids, and whether each token overlaps one of its `target_spans`."""
        aliased = list(map(self._apply_aliases, texts, target_spans))
        encodings = self._backend.encode_batch([t for t, _ in aliased], add_special_tokens=False)
        results = []
        for encoding, (_, bounds) in zip(encodings, aliased, strict=True):
            offsets = np.array(encoding.offsets, int).reshape(-1, 2)
            is_target = np.zeros(len(offsets), bool)
            for start, stop in bounds:
                first = offsets[:, 1].searchsorted(start, "right")
                is_target[first : offsets[:, 0].searchsorted(stop)] = True
            results.append(([self._original_ids.get(i, i) for i in encoding.ids], is_target))
        return results

    def _select_template(self, conversation: Conversation) -> ChatTemplate:
        name = "tool_use" if conversation.tools and "tool_use" in self._templates else "default"
        require(
            name in self._templates,
            f"The tokenizer has no default chat template. Set "
            f"{get_option_name('data.chat_template')} to one of {', '.join(self._templates)}.",
        )
        return compile_template(self._templates[name])

    def _render_adapted(
        self, conversation: Conversation, add_generation_prompt: bool, date: datetime.date
    ) -> tuple[Conversation, Rendering]:
        """Renders tool calls in the first representation that the template writes correctly."""
        results = []
        omission_errors = []
        render_errors = []
        for variant in _list_tool_call_variants(conversation):
            escaped = self.escape(variant)
            try:
                rendering = self.render(escaped, None, add_generation_prompt, date)
            except UserError as error:
                render_errors.append(error)
                continue
            if omission := chat_checks.find_omitted_tool_call(escaped, rendering):
                omission_errors.append(omission)
            elif chat_checks.has_malformed_tool_call(escaped, rendering):
                results.append((escaped, rendering))
            else:
                return escaped, rendering
        if not results:
            raise [*omission_errors, *render_errors][0]
        return results[0]

    def _find_target_spans(self, escaped: Conversation, rendering: Rendering) -> list[Span]:
        finder = TargetFinder(
            escaped,
            rendering,
            lambda count, is_prompt: self.render(escaped, count, is_prompt),
            self.special_pattern,
            self._variables["eos_token"],
        )
        has_tags = self._select_template(escaped).has_generation_tags
        spans = finder.find_tagged_spans() if has_tags else finder.find_untagged_spans()
        return finder.trim_truncated_replies(spans)

    def _escape_value(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.special_pattern.sub(lambda match: self._escape_marker.join(match[0]), value)
        if isinstance(value, dict):
            return {self._escape_value(k): self._escape_value(v) for k, v in value.items()}
        return list(map(self._escape_value, value)) if isinstance(value, list) else value

    def _apply_aliases(self, text: str, spans: Sequence[Span]) -> tuple[str, list[tuple[int, int]]]:
        """Aliases the special tokens and removes the escapes. Returns the spans' new bounds too."""
        positions = [0]
        shifts = [0]

        def replace(match: re.Match[str]) -> str:
            replacement = self._aliases.get(match[0], "")
            positions.append(match.end())
            shifts.append(shifts[-1] + len(replacement) - len(match[0]))
            return replacement

        def shift(position: int) -> int:
            return position + shifts[bisect.bisect_right(positions, position) - 1]

        aliased = self._replaced_pattern.sub(replace, text)
        return aliased, [(shift(s.start), shift(s.stop)) for s in spans if s.start < s.stop]


def _list_tool_call_variants(conversation: Conversation) -> Iterator[Conversation]:
    """Templates disagree on the types of `arguments`, of an empty content and of a tool."""
    yield conversation
    previous = [conversation]
    tool_lists = (conversation.tools, conversation.tools and wrap_tools(conversation.tools))
    contents: tuple[dict[str, Any], ...] = ({}, {"content": None}, {"content": ""})
    for tools, content, arguments_type in itertools.product(tool_lists, contents, (dict, str)):
        messages = [_convert_tool_calls(m, content, arguments_type) for m in conversation.messages]
        variant = dataclasses.replace(conversation, messages=messages, tools=tools)
        if variant not in previous:
            previous.append(variant)
            yield variant


def _convert_tool_calls(message: Message, content: Message, arguments_type: type) -> Message:
    if "tool_calls" not in message:
        return message
    calls = []
    for call in message["tool_calls"]:
        arguments = call["function"]["arguments"]
        if arguments_type is str and not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        elif arguments_type is dict and isinstance(arguments, str):
            with contextlib.suppress(ValueError, RecursionError):
                arguments = json.loads(arguments or "{}")
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return {**message, **({} if message.get("content") else content), "tool_calls": calls}


@contextlib.contextmanager
def _add_location(conversation: Conversation) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{conversation.location}: {error}") from error
