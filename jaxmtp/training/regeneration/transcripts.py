"""One job in progress: it supplies each turn's prompt, takes the reply, and formats the record."""

import collections
import dataclasses
import json
from collections.abc import Collection, Sequence
from typing import Any

import msgspec

from jaxmtp.data.conversations import TRUNCATED, Conversation, Message
from jaxmtp.data.examples import IGNORED_LABEL
from jaxmtp.data.tokenizer import Tokenizer
from jaxmtp.errors import UserError
from jaxmtp.training.regeneration import jobs, replies
from jaxmtp.training.regeneration.jobs import Job
from jaxmtp.training.regeneration.results import Result

type OutputRecord = dict[str, Any]


class Transcript:
    """A record with one text prompt. Its output has token ids, since no template delimits it."""

    def __init__(self, job: Job, tokenizer: Tokenizer):
        self.job = job
        self.prompt: list[int] = []  # Of the next reply. Empty once the job is finished.
        self._tokenizer = tokenizer
        self._counts = collections.Counter[str]()
        self._notes: list[str] = []
        self._records: list[OutputRecord] = []
        self.first_prompt = self._encode_first_prompt()
        if not self.first_prompt:
            self._record_skip(
                "empty_records", 1, "skipped: it has no prompt, or no reply with a loss."
            )
        elif reason := self._describe_overflow(self.first_prompt):
            self._record_skip("too_long_records", 1, f"skipped: {reason}")
        else:
            self.prompt = self.first_prompt

    @property
    def reply_count(self) -> int:
        return self._counts["replies"]

    def add_reply(self, tokens: Sequence[int], stop_tokens: Collection[int]) -> None:
        """Takes the reply to `prompt`, with its stop token if it has one."""
        prompt = self.prompt
        self.prompt = []
        is_truncated = tokens[-1] not in stop_tokens
        self._counts.update(replies=1, tokens=len(tokens), truncated_replies=int(is_truncated))
        self._store_reply(prompt, list(tokens), is_truncated)

    def get_result(self) -> Result:
        # Parquet has types that JSON lacks, such as timestamps and bytes.
        lines = (json.dumps(r, default=msgspec.to_builtins) + "\n" for r in self._get_records())
        counts = dict(self._counts, records=min(self.reply_count, 1))
        return Result("".join(lines), counts, self._notes)

    def _encode_first_prompt(self) -> list[int]:
        return jobs.encode_text_prompt(self.job, self._tokenizer)

    def _describe_overflow(self, prompt: list[int]) -> str:
        max_length = self.job.settings.max_length
        if len(prompt) < max_length:
            return ""
        return f"its prompt has {len(prompt):,} tokens, and the length limit is {max_length:,}."

    def _record_skip(self, count_name: str, count: int, note: str) -> None:
        self._counts[count_name] += count
        self._notes.append(f"{self.job.location}: {note}")

    def _store_reply(self, prompt: list[int], tokens: list[int], is_truncated: bool) -> None:
        self._append_tokens(prompt, tokens, has_loss=True)
        if self.job.settings.format == "messages":
            text = self._decode_reply(prompt, tokens, is_truncated)
            finish_reason = TRUNCATED if is_truncated else "stop"
            text_fields = {"completion": text, "finish_reason": finish_reason}
            self._records = [{**self.job.fields, **text_fields, **self._records[0]}]

    def _decode_reply(self, prompt: list[int], tokens: list[int], is_truncated: bool) -> str:
        return replies.decode_reply(
            self._tokenizer, prompt, tokens if is_truncated else tokens[:-1]
        )

    def _append_tokens(self, prompt: list[int], tokens: list[int], has_loss: bool) -> None:
        """Extends the last record if it is a prefix of `prompt`, so every context is exact.

        It is not if the template dropped earlier reasoning, or a reply was tokenized differently.
        """
        previous = self._records[-1]["input_ids"] if self._records else []
        is_extension = previous and prompt[: len(previous)] == previous
        labels = self._records.pop()["labels"] if is_extension else []
        labels += [IGNORED_LABEL] * (len(prompt) - len(labels))
        labels += tokens if has_loss else [IGNORED_LABEL] * len(tokens)
        self._records.append({"input_ids": prompt + tokens, "labels": labels})

    def _get_records(self) -> list[OutputRecord]:
        return [record for record in self._records if max(record["labels"]) != IGNORED_LABEL]


class ChatTranscript(Transcript):
    """Each prompt is rendered from the messages so far, as a server renders each request."""

    def _encode_first_prompt(self) -> list[int]:
        assert isinstance(self.job.example, Conversation)
        self._original_messages = self.job.example.messages
        self._conversation, self._turns = jobs.plan_turns(self.job.example)
        return self._encode_prompt() if self._turns else []

    def _encode_prompt(self) -> list[int]:
        prefix = jobs.get_prefix(self._conversation, self._turns[self.reply_count])
        return self._tokenizer.chat.encode_prompt(prefix, is_training=True)

    def _store_reply(self, prompt: list[int], tokens: list[int], is_truncated: bool) -> None:
        index = self._turns[self.reply_count - 1]
        conversation = self._conversation
        text = self._decode_reply(prompt, tokens, is_truncated)
        splits_reasoning = self._tokenizer.chat.reads_reasoning(conversation)
        message = replies.make_reply_message(self._tokenizer, prompt, text, splits_reasoning)
        if is_truncated:
            message["finish_reason"] = TRUNCATED
        messages = [*conversation.messages[:index], message, *conversation.messages[index + 1 :]]
        self._conversation = dataclasses.replace(conversation, messages=messages)
        if self.job.settings.format == "tokens":
            self._append_tokens(prompt, tokens, index not in conversation.masked_indices)
        else:
            text_tokens = tokens if is_truncated else tokens[:-1]
            is_special = self._tokenizer.special_token_ids.__contains__
            self._counts["omitted_special_tokens"] += sum(map(is_special, text_tokens))
        if self.reply_count < len(self._turns):
            self._start_next_turn()
        if self.prompt:
            self._count_unmatched_calls(index, text)
        else:
            self._conversation = jobs.get_prefix(self._conversation, index + 1)
            if self.job.settings.format == "messages":
                self._mask_omitted_replies()

    def _start_next_turn(self) -> None:
        try:
            prompt = self._encode_prompt()
            reason = self._describe_overflow(prompt)
        except UserError as error:  # Generated text must not be able to fail a long job.
            reason = str(error).removeprefix(f"{self.job.location}: ")
        if reason:
            count = len(self._turns) - self.reply_count
            self._record_skip(
                "dropped_turns", count, f"ends after reply {self.reply_count}: {reason}"
            )
        else:
            self.prompt = prompt

    def _count_unmatched_calls(self, index: int, text: str) -> None:
        calls = self._original_messages[index].get("tool_calls", ())
        self._counts["unmatched_tool_calls"] += sum(
            call["function"]["name"] not in text for call in calls
        )

    def _mask_omitted_replies(self) -> None:
        """Training rejects a reply that has only reasoning, if the template omits reasoning."""
        conversation = self._conversation
        targets = frozenset(conversation.target_indices)
        for index in (i for i in targets if not replies.has_answer(conversation.messages[i])):
            masked = conversation.masked_indices | targets - {index}
            try:
                single_target = dataclasses.replace(conversation, masked_indices=masked)
                self._tokenizer.chat.encode_conversations([single_target])
            except UserError:
                masked = self._conversation.masked_indices | {index}
                self._conversation = dataclasses.replace(conversation, masked_indices=masked)
                self._counts["masked_replies"] += 1

    def _get_records(self) -> list[OutputRecord]:
        if self.job.settings.format == "tokens" or not self.reply_count:
            return super()._get_records()
        conversation = self._conversation
        context = {
            "tools": conversation.tools,
            # With those of the flags, so that training renders the same prompts.
            "chat_template_kwargs": {**self._tokenizer.chat_variables, **conversation.variables},
        }
        messages = [
            _add_weight(message, index in conversation.masked_indices)
            for index, message in enumerate(conversation.messages)
        ]
        present = {name: value for name, value in context.items() if value}
        return [{**self.job.fields, "messages": messages, **present}]


def create_transcript(job: Job, tokenizer: Tokenizer) -> Transcript:
    return (ChatTranscript if isinstance(job.example, Conversation) else Transcript)(job, tokenizer)


def _add_weight(message: Message, is_masked: bool) -> Message:
    return {**message, "weight": 0} if is_masked and message["role"] == "assistant" else message
