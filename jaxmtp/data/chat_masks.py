"""Finds the characters of a rendered conversation that have a loss: the assistant's replies."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Iterator

from jaxmtp.config.option_names import get_option_name
from jaxmtp.data.chat_checks import contains_text
from jaxmtp.data.conversations import TRUNCATED, Conversation, Message
from jaxmtp.data.templates import Rendering, Span
from jaxmtp.errors import require


@dataclasses.dataclass
class TargetFinder:
    conversation: Conversation
    rendering: Rendering
    # Takes a message count and `add_generation_prompt`, and renders that prefix of the messages.
    render_prefix: Callable[[int, bool], Rendering]
    special_pattern: re.Pattern[str]
    end_of_text: str
    _generation_prompts: dict[str, str] = dataclasses.field(default_factory=dict)

    def find_tagged_spans(self) -> list[Span]:
        """The template's generation blocks, except those of masked or non-assistant messages."""
        messages = self.conversation.messages
        spans = self.rendering.generation_spans
        replies = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
        if self._truncated_indices and spans and spans[0].message_index is not None:
            # A block after the loop closes the last reply.
            spans = list(itertools.accumulate(spans, _inherit_message_index))
        if any(span.message_index is None for span in spans):
            if not (self.conversation.masked_indices or self._truncated_indices):
                return spans
            require(len(spans) == len(replies), _describe_failure("which reply each tag encloses"))
            spans = [s._replace(message_index=i) for s, i in zip(spans, replies, strict=True)]
        targets = set(self.conversation.target_indices)
        selected = []
        for span in spans:
            index = span.message_index or 0
            body = self.rendering.text[span.start : span.stop]
            # A template may close a reply while it writes the next message.
            if index not in replies and not self.special_pattern.sub("", body).strip():
                index -= 1
            if index in targets:
                selected.append(span._replace(message_index=index))
        return selected

    def find_untagged_spans(self) -> list[Span]:
        """Each reply's own text, from the end of the generation prompt through its end of turn."""
        spans = []
        for index in self.conversation.target_indices:
            first, *others = self._get_message_spans(index)
            parts = [first._replace(start=first.start + self._measure_header(first)), *others]
            spans += [*parts[:-1], parts[-1]._replace(stop=self._find_turn_end(parts[-1]))]
        self._check_no_prompt_text(spans)
        return spans

    def trim_truncated_replies(self, spans: list[Span]) -> list[Span]:
        """Ends each truncated reply's spans at its last text, which excludes the terminator."""
        for index in self._truncated_indices:
            reply_spans = [span for span in spans if span.message_index == index]
            if reply_spans:
                stop = self._find_text_end(reply_spans[0]._replace(stop=reply_spans[-1].stop))
                spans = [
                    s._replace(stop=min(s.stop, stop)) if s in reply_spans else s for s in spans
                ]
        return spans

    @functools.cached_property
    def _truncated_indices(self) -> list[int]:
        messages = self.conversation.messages
        targets = self.conversation.target_indices
        return [index for index in targets if messages[index].get("finish_reason") == TRUNCATED]

    def _find_text_end(self, span: Span) -> int:
        message = self.conversation.messages[span.message_index or 0]
        text = self.rendering.text[span.start : span.stop]
        for match in reversed(list(self.special_pattern.finditer(text))):
            if not text[match.end() :].strip():
                text = text[: match.start()]
        if "tool_calls" in message:
            return span.start + len(text)
        content = message.get("content") or ""
        tail = content if content.strip() else message.get("reasoning_content", "")
        # A template may strip the text, or rewrite the tags around inline reasoning.
        untagged = re.split("</?think>", tail)[-1]
        for candidate in (tail, tail.strip(), untagged.strip()):
            if candidate.strip() and (start := text.rfind(candidate)) >= 0:
                return span.start + start + len(candidate)
        return span.start

    def _get_message_spans(self, index: int) -> list[Span]:
        if spans := self._traced_spans.get(index):
            return spans
        # The template wrote this message outside a loop, or inside a macro.
        prefix_before, prefix_after = (
            self.render_prefix(n, False).text if n else "" for n in (index, index + 1)
        )
        start = self._measure_common_prefix(prefix_before, self.rendering.text)
        stop = self._measure_common_prefix(prefix_after, self.rendering.text)
        require(
            not self.special_pattern.sub("", prefix_before[start:] + prefix_after[stop:]).strip()
            and start < stop,
            _describe_failure(f"where message {index + 1} is"),
        )
        return [Span(start, stop, index)]

    @functools.cached_property
    def _traced_spans(self) -> dict[int | None, list[Span]]:
        spans: dict[int | None, list[Span]] = {}
        for span in self.rendering.message_spans:
            spans.setdefault(span.message_index, []).append(span)
        return spans

    def _measure_header(self, span: Span) -> int:
        """The length of the part of a reply that a prompt supplies, such as the role's name."""
        index = span.message_index or 0
        text = self.rendering.text[span.start : span.stop]
        length = self._measure_common_prefix(self._get_generation_prompt(index), text)
        # Content that repeats the generation prompt's suffix, such as <think>, is not header text.
        content = (self.conversation.messages[index].get("content") or "").strip()
        content_start = text.rfind(content) if content else -1
        is_in_role_header = self.special_pattern.search(text, max(content_start, 0), length)
        return length if content_start < 0 or is_in_role_header else min(length, content_start)

    def _get_generation_prompt(self, index: int) -> str:
        """Returns the generation prompt after message `index - 1`, which depends on its role."""
        messages = self.conversation.messages
        if index == 0 or messages[index - 1]["role"] in ("system", "developer", "assistant"):
            # No prompt ends with such a message, so use the header of a reply to a user.
            roles = [message["role"] for message in messages]
            index = roles.index("user") + 1 if "user" in roles else max(index, 1)
        role = messages[index - 1]["role"]
        if role not in self._generation_prompts:
            self._generation_prompts[role] = self._render_generation_prompt(index)
        return self._generation_prompts[role]

    def _render_generation_prompt(self, index: int) -> str:
        prompt = self.render_prefix(index, True)
        last = next(
            (s for s in reversed(prompt.message_spans) if s.message_index == index - 1), None
        )
        if last is None:
            history = self.render_prefix(index, False).text
            return prompt.text[self._measure_common_prefix(history, prompt.text) :]
        # The template may write the generation prompt inside its loop, as part of that message.
        previous = self.rendering.get_message_text(index - 1)
        is_same = previous and prompt.text.startswith(previous, last.start)
        return prompt.text[last.start + len(previous) if is_same else last.stop :]

    def _find_turn_end(self, span: Span) -> int:
        text = self.rendering.text
        message = self.conversation.messages[span.message_index or 0]
        special_matches = list(self.special_pattern.finditer(text, span.start, span.stop))
        terminators = [
            match for match in special_matches if match[0] == self.end_of_text
        ] or special_matches
        if terminators and not _has_message_text(text[terminators[-1].end() : span.stop], message):
            return terminators[-1].end()
        # The turn has no terminator of its own, so the token that opens the next turn ends it.
        next_special = self.special_pattern.search(text, span.stop)
        is_adjacent = next_special and not text[span.stop : next_special.start()].strip()
        return next_special.end() if next_special and is_adjacent else span.stop

    def _check_no_prompt_text(self, spans: list[Span]) -> None:
        """Guards against a template that writes other messages while it writes a reply."""
        text = self.rendering.text
        for index, message in enumerate(self.conversation.messages):
            content = (message.get("content") or "").strip()
            if message["role"] == "assistant" or not content or index in self._traced_spans:
                continue
            in_replies = sum(text.count(content, span.start, span.stop) for span in spans)
            require(
                not in_replies or text.count(content) > in_replies,
                _describe_failure(f"whether message {index + 1} is part of a reply"),
            )

    def _measure_common_prefix(self, left: str, right: str) -> int:
        """Compares whole tags and words, so that <think> and <tool_call> have no common prefix."""
        pairs = zip(self._split_atoms(left), self._split_atoms(right), strict=False)
        return sum(len(atom) for atom, _ in itertools.takewhile(lambda p: p[0] == p[1], pairs))

    def _split_atoms(self, text: str) -> Iterator[str]:
        return (match[0] for match in _compile_atom_pattern(self.special_pattern).finditer(text))


@functools.lru_cache(maxsize=16)
def _compile_atom_pattern(special_pattern: re.Pattern[str]) -> re.Pattern[str]:
    return re.compile(rf"{special_pattern.pattern}|</?\w+>|.", re.DOTALL)


def _inherit_message_index(previous: Span, span: Span) -> Span:
    is_unknown = span.message_index is None
    return span._replace(message_index=previous.message_index) if is_unknown else span


def _has_message_text(text: str, message: Message) -> bool:
    if not text.strip():
        return False
    content = message.get("content") or ""
    return "tool_calls" in message or (bool(content.strip()) and contains_text(text, content))


def _describe_failure(question: str) -> str:
    return (
        f"The chat template does not show {question}, so the loss mask cannot be computed. Set "
        f"{get_option_name('data.chat_template')} to a copy of it that encloses each reply in "
        "{% generation %} and {% endgeneration %}."
    )
