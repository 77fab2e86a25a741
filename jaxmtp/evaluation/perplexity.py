"""Perplexity and bits per byte of a file's documents."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from jaxmtp.config.option_names import get_option_name, use_option_names
from jaxmtp.data import examples, reading
from jaxmtp.data.evaluation_settings import resolve_data_settings
from jaxmtp.data.normalization import Normalizer
from jaxmtp.data.sources import Patterns, SourceFile, find_files
from jaxmtp.data.token_files import TokenChunk, open_token_stream
from jaxmtp.data.token_formats import is_token_file
from jaxmtp.data.tokenizer import Tokenizer
from jaxmtp.errors import require
from jaxmtp.evaluation.likelihood import Span, score_spans
from jaxmtp.language_model import Model

_SPANS_PER_BATCH = 512

type _Example = examples.Example | TokenChunk


def perplexity(
    model: Model,
    data: Patterns,
    seq_len: int | None = None,
    *,
    text_field: str = "",
    prompt_field: str = "",
    completion_field: str = "",
    prompt_template: str = "",
    limit: int | None = None,
) -> dict[str, dict[str, Any]]:
    """Returns, for each file, `tokens`, `bytes`, `loss`, `perplexity` and `bits_per_byte`.

    Each document is scored separately, in non-overlapping windows of `seq_len`. For chats and
    completions, only the training targets are scored.

    Args:
      model: From `load` or `train`.
      data: Files, directories or globs.
      seq_len: The window length. The default is the context length, up to 2,048.
      text_field: The field of a record to read. It overrides the setting of the model's run, as
        `prompt_field`, `completion_field` and `prompt_template` do.
      limit: The maximum number of documents per file.
    """
    overrides = {
        "text_field": text_field,
        "prompt_field": prompt_field,
        "completion_field": completion_field,
        "prompt_template": prompt_template,
    }
    tokenizer = model.require_tokenizer()
    length = model.resolve_seq_len(seq_len)

    def measure_file(file: SourceFile) -> dict[str, Any]:
        settings = resolve_data_settings(model.data_config, file, overrides)
        documents: Iterable[_Example]
        if is_token_file(file):
            stream = open_token_stream([file], settings, tokenizer, model.config.vocab_size, 0)
            documents = stream.iterate_chunks()
        else:
            normalizer = Normalizer(settings, bool(tokenizer.chat_templates))
            documents = reading.read_examples(file, normalizer)
        reader = _SpanReader(tokenizer, length)
        nats = 0.0
        token_count = 0
        for spans in itertools.batched(
            reader.iterate_spans(_take_documents(documents, limit)), _SPANS_PER_BATCH
        ):
            nats -= score_spans(model, spans).log_probability.sum()
            token_count += sum(len(span.targets) for span in spans)
        require(token_count and reader.bytes, f"{file.path} contains no text.")
        return {
            "tokens": token_count,
            "bytes": reader.bytes,
            "loss": float(nats / token_count),
            "perplexity": float(np.exp(nats / token_count)),
            "bits_per_byte": float(nats / math.log(2) / reader.bytes),
        }

    with use_option_names({"data.train": "data"} | {f"data.{name}": name for name in overrides}):
        return {
            file.path: measure_file(file)
            for file in find_files(data, get_option_name("data.train"))
        }


def _take_documents(documents: Iterable[_Example], limit: int | None) -> Iterator[_Example]:
    document_count = 0
    for example in (example for example in documents if not example.is_empty):
        yield example
        if (document_count := document_count + example.ends_document) == limit:
            return


class _SpanReader:
    """Splits documents into spans, and counts the UTF-8 bytes of their targets."""

    def __init__(self, tokenizer: Tokenizer, length: int):
        self._tokenizer = tokenizer
        self._length = length
        self.bytes = 0

    def iterate_spans(self, documents: Iterable[_Example]) -> Iterator[Span]:
        ids: list[int] = []
        target_flags: list[bool] = []
        for example in documents:
            new_ids, new_flags = self._encode_example(example)
            ids = ids + new_ids
            target_flags = target_flags + new_flags
            # A long document arrives in chunks, whose boundaries must not split its windows.
            min_length = 1 if example.ends_document else self._length
            start = 0
            while len(ids) - start > min_length:
                stop = start + self._length + 1
                yield Span(
                    ids[start:stop], (np.flatnonzero(target_flags[start + 1 : stop]) + 1).tolist()
                )
                start += self._length
            ids, target_flags = (
                ([], []) if example.ends_document else (ids[start:], target_flags[start:])
            )

    def _encode_example(self, example: _Example) -> tuple[list[int], list[bool]]:
        tokenizer = self._tokenizer
        if not isinstance(example, examples.TextChunk | TokenChunk):
            ((ids, is_target, _),) = examples.encode_examples([example], tokenizer)
            target_flags = [True] * len(ids) if is_target is None else is_target.tolist()
            self.bytes += len(
                tokenizer.decode(itertools.compress(ids[1:], target_flags[1:])).encode()
            )
            return ids, target_flags
        # End-of-text decodes to no bytes, so it is not scored.
        if isinstance(example, TokenChunk):
            text_ids = example.ids
            example = examples.TextChunk(tokenizer.decode(text_ids), example.starts_document)
        else:
            (text_ids,) = tokenizer.encode_batch([example.text], example.continues_text)
        context = []
        if example.starts_document:
            context = [*tokenizer.prefix, *tokenizer.encode(example.prompt)] or [tokenizer.start_id]
        self.bytes += len(example.text.encode())
        return context + text_ids, [False] * len(context) + [True] * len(text_ids)
