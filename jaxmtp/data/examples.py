"""The three kinds of example that records are normalized to, and their conversion to tokens."""

import dataclasses
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from jaxmtp.data.conversations import Conversation
from jaxmtp.data.tokenizer import Tokenizer
from jaxmtp.errors import UserError, require

# A long document is tokenized in chunks, which bounds memory and uses every core.
CHUNK_CHARACTERS = 2**18
IGNORED_LABEL = -100
# The end of the last word that a line break follows. No tokenizer's merges span that point.
_LAST_LINE_END = re.compile(r".*[^\W_](?=\n)|.*\S(?=\s)|.*", re.DOTALL)


class TextChunk(NamedTuple):
    """Part of a plain document, or of a completion. Only the first part has the prompt."""

    text: str
    starts_document: bool = True
    ends_document: bool = True
    prompt: str = ""

    @property
    def continues_text(self) -> bool:
        return bool(self.prompt) or not self.starts_document

    @property
    def is_empty(self) -> bool:
        is_blank = not self.text or self.text.isspace()
        return is_blank and self.starts_document and self.ends_document

    @property
    def character_count(self) -> int:
        return len(self.prompt) + len(self.text)

    def get_texts(self) -> list[str]:
        return [self.prompt, self.text]


@dataclasses.dataclass(frozen=True)
class TokenSequence:
    location: str
    ids: Int[np.ndarray, " n"]
    is_target: Bool[np.ndarray, " n"] | None = None  # None means every token.

    starts_document = ends_document = True

    @property
    def is_empty(self) -> bool:
        return len(self.ids) < 2 or (self.is_target is not None and not self.is_target[1:].any())

    @property
    def character_count(self) -> int:
        """An estimate, at 4 characters per token."""
        return 4 * len(self.ids)

    @property
    def prompt_length(self) -> int:
        """How many tokens precede the first target. A BOS token alone is not a prompt."""
        length = 0 if self.is_target is None else int(self.is_target.argmax())
        return length if length > 1 else 0

    def get_texts(self) -> list[str]:
        return []


type Example = TextChunk | Conversation | TokenSequence


class Tokens(NamedTuple):
    ids: list[int]
    is_target: Bool[np.ndarray, " n"] | None = None  # None means every token.
    omissions: Collection[str] = ()  # The kinds of content that a chat template did not write.


type ChatEncodeFn = Callable[[Tokenizer, list[Conversation]], Iterable[tuple]]


def encode_chats(tokenizer: Tokenizer, conversations: list[Conversation]) -> Iterable[tuple]:
    try:
        chat = tokenizer.chat
    except UserError as error:
        raise UserError(f"{conversations[0].location}: {error}") from error
    return chat.encode_conversations(conversations)


def encode_examples(
    examples: Sequence[Example], tokenizer: Tokenizer, chat_encoder: ChatEncodeFn = encode_chats
) -> list[Tokens]:
    chunks = [example for example in examples if isinstance(example, TextChunk)]
    texts = {
        continues: iter(
            tokenizer.encode_batch(
                [chunk.text for chunk in chunks if chunk.continues_text == continues], continues
            )
        )
        for continues in (False, True)
    }
    prompts = iter(tokenizer.encode_batch([chunk.prompt for chunk in chunks if chunk.prompt]))
    conversations = [example for example in examples if isinstance(example, Conversation)]
    chats = iter(chat_encoder(tokenizer, conversations) if conversations else ())

    def assemble_tokens(example: Example) -> Tokens:
        if isinstance(example, Conversation):
            return Tokens(*next(chats))
        if isinstance(example, TokenSequence):
            require(
                example.ids.min() >= 0 and example.ids.max() < tokenizer.vocab_size,
                f"{example.location}: input_ids must be from 0 to {tokenizer.vocab_size - 1}.",
            )
            return Tokens(example.ids.tolist(), example.is_target)
        ids = next(texts[example.continues_text])
        context = tokenizer.prefix if example.starts_document else []
        if example.ends_document:
            ids.append(tokenizer.end_of_text_id)
        if not example.prompt:
            return Tokens(context + ids if context else ids)
        context = context + next(prompts)
        return Tokens(context + ids, np.arange(len(context) + len(ids)) >= len(context))

    return list(map(assemble_tokens, examples))


def split_text(text: str, prompt: str = "") -> Iterable[TextChunk]:
    if len(text) <= CHUNK_CHARACTERS:
        return [TextChunk(text, prompt=prompt)]
    starts = range(0, len(text), CHUNK_CHARACTERS)
    return align_chunks((text[start : start + CHUNK_CHARACTERS] for start in starts), prompt)


def align_chunks(blocks: Iterable[str], prompt: str = "") -> Iterator[TextChunk]:
    """Moves the boundaries between a document's blocks to offsets that preserve its tokens."""
    pending = ""
    is_first = True
    for block in blocks:
        if pending:
            boundary = _LAST_LINE_END.match(pending).end()  # type: ignore[union-attr]
            yield TextChunk(pending[:boundary], is_first, False, prompt)
            pending = pending[boundary:]
            is_first = False
            prompt = ""
        pending += block
    yield TextChunk(pending, is_first, True, prompt)
