"""Converts a reply's tokens to the assistant message that a chat template renders as that text."""

import itertools
from collections.abc import Sequence
from typing import Any

from jaxmtp.data.conversations import Message
from jaxmtp.data.tokenizer import Tokenizer
from jaxmtp.decoding.detokenization import decode_tokens

_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"
_OPENING_TAG = "<think>"
_CLOSING_TAG = "</think>"


def decode_reply(tokenizer: Tokenizer, prompt: Sequence[int], tokens: Sequence[int]) -> str:
    """The same text as `generate`'s. Decoding one token at a time is too slow for 8 GPUs."""
    text = tokenizer.decode([*prompt, *tokens])
    prompt_text = tokenizer.decode(prompt)
    if _REPLACEMENT in text or _REPLACEMENT in prompt_text:
        return "".join(decode_tokens(tokenizer, tokens, prompt))
    return text[len(prompt_text) :]


def make_reply_message(
    tokenizer: Tokenizer, prompt: Sequence[int], text: str, splits_reasoning: bool
) -> dict[str, Any]:
    """Tool calls stay in `content` as the model wrote them, so that no parser can alter them."""
    special_ids = tokenizer.special_token_ids
    header = list(itertools.takewhile(lambda token: token not in special_ids, reversed(prompt)))
    _, tag, after = tokenizer.decode(reversed(header)).rpartition(_OPENING_TAG)
    if tag and not after.strip():
        text = tag + after + text  # The generation prompt opened the reasoning.
    if not (splits_reasoning and text.lstrip().startswith(_OPENING_TAG)):
        return {"role": "assistant", "content": text}
    reasoning, _, answer = text.partition(_OPENING_TAG)[2].partition(_CLOSING_TAG)
    return {
        "role": "assistant",
        "content": answer.lstrip("\n"),
        "reasoning_content": reasoning.strip("\n"),
    }


def has_answer(message: Message) -> bool:
    """Whether the message has text outside its reasoning."""
    return bool(message["content"].rpartition(_CLOSING_TAG)[2].strip())
