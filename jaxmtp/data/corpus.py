"""Opens a run's token stores and token files, and prepares the stores that do not exist yet."""

import collections
import dataclasses
import functools
import itertools
import logging
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import numpy as np
from etils import epath

from jaxmtp.config.option_names import get_option_name, use_option_names
from jaxmtp.config.schema import DataConfig
from jaxmtp.data import bpe, cache, prepare, shards
from jaxmtp.data.recipe import Recipe, exclude_validation_files, find_corpus
from jaxmtp.data.source_names import get_pattern
from jaxmtp.data.sources import SourceFile, find_files, is_remote
from jaxmtp.data.store import FORMAT_VERSION, SPLITS, Split, TokenStore
from jaxmtp.data.token_files import TokenStream, find_token_files, open_token_stream
from jaxmtp.data.tokenizer import Tokenizer
from jaxmtp.data.windows import TokenSource, TokenSpan
from jaxmtp.errors import UserError, require
from jaxmtp.utils import files

logger = logging.getLogger(__name__)

TRAIN_TOKENIZER = "bpe"


@dataclasses.dataclass(frozen=True)
class Corpus:
    entries: list[list[TokenSource]]  # For each of `split_by_source`: a store, shards or a stream.
    tokenizer: Tokenizer
    data: DataConfig
    vocab_size: int
    version: int  # The format whose rules determine the batches.
    # For each entry of `data.validation` or, without any, of `data.train`.
    entry_spans: list[list[TokenSpan]]
    # Whether `data.validation` is read from `entry_spans`, and not from the training stores.
    has_separate_validation: bool

    @property
    def sources(self) -> list[TokenSource]:
        return list(itertools.chain(*self.entries))

    @property
    def stores(self) -> list[TokenStore]:
        return [source for source in self.sources if isinstance(source, TokenStore)]

    @property
    def validation_spans(self) -> list[TokenSpan]:
        """All of `data.validation`. Empty if that is."""
        if self.has_separate_validation:
            return list(itertools.chain(*self.entry_spans))
        # Every store has its own copy.
        return [TokenSpan.from_split(self.sources[0], "validation")] * bool(self.data.validation)

    @property
    def digest(self) -> str:
        spans = self.validation_spans if self.has_separate_validation else []
        return files.compute_digest(
            *(source.digest for source in self.sources),
            *((span.source.digest, span.split) for span in spans),
        )

    def has_prompts(self, source: TokenSource, split: Split) -> bool:
        """In format 1, prompts in either split determine how both splits are batched."""
        if isinstance(source, TokenStream):
            return False
        if self.version == 1:
            return source.manifest.prompt_tokens > 0
        return source.count_prompt_tokens(split) > 0

    def find_stop_tokens(self) -> tuple[int, ...]:
        """The ids other than end-of-text that end the corpus's replies."""
        stop_tokens = {token for store in self.stores for token in store.find_stop_tokens()}
        return tuple(sorted(stop_tokens - {self.tokenizer.end_of_text_id}))

    @property
    def is_truncated(self) -> bool:
        return any(store.manifest.cut_short for store in self.stores)

    @functools.cached_property
    def token_counts(self) -> list[int]:
        counts = np.sum([source.read_token_counts() for source in self.sources], axis=0)
        return counts[: self.vocab_size].tolist()


class _Input(NamedTuple):
    """What one of `split_by_source`, or an entry of `data.validation`, names. It has one kind."""

    data: DataConfig
    stores: Sequence[TokenStore] = ()
    token_files: Sequence[SourceFile] = ()
    text_files: Sequence[tuple[Split, SourceFile]] = ()


def split_by_source(data: DataConfig) -> list[DataConfig]:
    """One config for each store or stream. Sources that are weighted, truncated or already
    tokenized are separate. Each keeps only the entries of `data.validation` that are text.
    """
    option = get_option_name("data.train")
    require(data.train, f"{option} is empty: give it a file, a directory or a glob.")
    validation = tuple(e for e in data.validation if not _is_tokenized(e, "data.validation"))
    holdout = 0.0 if data.validation and not validation else data.holdout
    data = dataclasses.replace(data, validation=validation, holdout=holdout)
    is_separate = data.weights or data.max_tokens
    if not (is_separate or any(_is_tokenized(entry, "data.train") for entry in data.train)):
        return [data]
    weights = data.weights or (1.0,) * len(data.train)
    return [
        dataclasses.replace(
            data,
            train=(source,),
            weights=(),
            max_tokens=math.ceil(data.max_tokens * (weight / sum(weights) if data.weights else 1)),
        )
        for source, weight in zip(data.train, weights, strict=True)
    ]


def open_corpus(
    data: DataConfig,
    vocab_size: int,
    tokenizer: Tokenizer | None = None,
    version: int = FORMAT_VERSION,
) -> Corpus:
    """Opens or prepares every store of `data`.

    Args:
      data: The corpus and its settings.
      vocab_size: The number of rows in the model's embedding.
      tokenizer: An existing model's, which replaces `data.tokenizer` and the chat settings.
      version: The format whose rules apply. A run keeps the one that it started with.
    """
    # Every source is found before the first is prepared.
    parts = split_by_source(data)
    validation = [_find_validation_input(data, entry) for entry in data.validation]
    held_out_files = [file for entry in validation for file in entry.token_files]
    train = [_find_input(part, held_out_files) for part in parts]
    if len(train) > 1 and data.holdout and not data.validation:
        _check_sources_disjoint(train)
    tokenizer = tokenizer or _create_tokenizer(data, train, validation, vocab_size)

    def open_input(entry: _Input, holdout: float) -> list[TokenSource]:
        label = ", ".join(entry.data.train)
        if entry.token_files:
            stream = open_token_stream(entry.token_files, data, tokenizer, vocab_size, holdout)
            logger.info(f"{label}: {stream.summarize()}.")
            return [stream]
        stores = list(entry.stores)
        if entry.text_files:
            recipe = Recipe(list(entry.text_files), entry.data, tokenizer, version=version)
            stores.append(_prepare_cached(recipe))
        _check_tokenizer(stores, tokenizer, vocab_size)
        logger.info(f"{label}: {prepare.summarize_stores([store.manifest for store in stores])}.")
        return list(stores)

    def open_validation_spans(entry: _Input) -> list[TokenSpan]:
        with _use_validation_option():
            spans = _list_spans(open_input(entry, holdout=1))
        # Of a store that is trained on, only the held-out split is unseen.
        trained = {store.digest for part in train for store in part.stores}
        return [s for s in spans if s.split == "validation" or s.source.digest not in trained]

    entries = [open_input(part, 0 if data.validation else data.holdout) for part in train]
    is_separate = bool(validation) and not all(entry.text_files for entry in train + validation)
    if len(validation) == 1 and not is_separate:
        spans = [[TokenSpan.from_split(entries[0][0], "validation")]]
    elif validation:
        spans = list(map(open_validation_spans, validation))
    elif len(entries) == len(data.train):
        spans = list(map(_list_spans, entries))
    else:
        spans = _find_entry_spans(train[0], entries[0][0])
    return Corpus(entries, tokenizer, data, vocab_size, version, spans, is_separate)


def _is_tokenized(entry: str, field: str) -> bool:
    return bool(open_token_stores(entry) or find_token_files(entry, get_option_name(field)))


def _find_input(part: DataConfig, held_out_files: Sequence[SourceFile] = ()) -> _Input:
    if stores := open_token_stores(part.train[0]):
        return _Input(part, stores=stores)
    if token_files := find_token_files(part.train[0], get_option_name("data.train")):
        return _Input(part, token_files=exclude_validation_files(token_files, held_out_files))
    return _Input(part, text_files=find_corpus(part))


def _find_validation_input(data: DataConfig, entry: str) -> _Input:
    part = dataclasses.replace(
        data, train=(entry,), validation=(), weights=(), holdout=0.0, max_tokens=0
    )
    with _use_validation_option():
        return _find_input(part)


def _use_validation_option() -> AbstractContextManager[None]:
    """A validation entry is opened as a corpus of its own, but errors must name its field."""
    return use_option_names({"data.train": get_option_name("data.validation")})


def _create_tokenizer(
    data: DataConfig, train: list[_Input], validation: list[_Input], vocab_size: int
) -> Tokenizer:
    inputs = train + validation
    if data.tokenizer != TRAIN_TOKENIZER:
        tokenizer = Tokenizer.load(data.tokenizer)
    elif stores := [store for entry in inputs for store in entry.stores]:
        tokenizer = stores[0].tokenizer
    elif token_files := [file for entry in inputs for file in entry.token_files]:
        raise UserError(
            f"{token_files[0].path} contains token ids, so data.tokenizer must name the tokenizer "
            f"that wrote it, not {TRAIN_TOKENIZER!r}."
        )
    else:
        corpora = [list(entry.text_files) for entry in train if entry.text_files]
        tokenizer = bpe.train_tokenizer(corpora, data, vocab_size)
    tokenizer = tokenizer.configure_chat(data.chat_template, data.chat_template_kwargs)
    require(
        tokenizer.vocab_size <= vocab_size,
        f"The tokenizer produces token ids up to {tokenizer.vocab_size - 1}, outside "
        f"model.vocab_size={vocab_size}. Increase it to at least {tokenizer.vocab_size}.",
    )
    return tokenizer


def _list_spans(sources: list[TokenSource]) -> list[TokenSpan]:
    spans = (TokenSpan.from_split(source, split) for source in sources for split in SPLITS)
    return [span for span in spans if span.positions]


def _find_entry_spans(merged: _Input, store: TokenSource) -> list[list[TokenSpan]]:
    """Locates each entry of `data.train` in the one store that holds them all."""
    assert isinstance(store, TokenStore)
    if not store.manifest.file_tokens:
        logger.warning(
            f"{store.directory} does not record which file each token is from, so validation has "
            "no per-source losses. Delete it to prepare it again."
        )
    offsets = {
        split: list(itertools.accumulate(counts, initial=0))
        for split, counts in store.manifest.file_tokens.items()
    }

    def find_spans(entry: str) -> list[TokenSpan]:
        paths = {file.path for file in find_files(entry, get_option_name("data.train"))}
        is_member = [file.path in paths for _, file in merged.text_files]
        # The first and the last index + 1 of each run of the entry's files.
        runs = np.flatnonzero(np.diff([False, *is_member, False])).reshape(-1, 2)
        return [
            TokenSpan(store, split, range(starts[first], starts[stop]))
            for split, starts in offsets.items()
            for first, stop in runs
        ]

    return list(map(find_spans, merged.data.train))


def _prepare_cached(recipe: Recipe) -> TokenStore:
    def read_store(directory: epath.Path) -> TokenStore | None:
        if not directory.exists() or prepare.can_resume(directory):
            return None
        store = TokenStore.open(directory)
        store.verify()
        return store

    build_store = functools.partial(prepare.prepare_store, recipe)
    return cache.get_or_build_entry(recipe.data, recipe.digest, read_store, build_store)


def _check_tokenizer(stores: list[TokenStore], tokenizer: Tokenizer, vocab_size: int) -> None:
    first = stores[0]
    has_prompts = any(store.manifest.prompt_tokens for store in stores)

    def get_chat_format(tokenizer: Tokenizer) -> object:
        return tokenizer.chat_templates.get("default"), tokenizer.chat_variables

    require(
        first.manifest.tokenizer == tokenizer.fingerprint
        and (not has_prompts or get_chat_format(first.tokenizer) == get_chat_format(tokenizer)),
        f"{get_option_name('data.train')}: {first.directory} was made with another tokenizer, chat "
        "template or chat_template_kwargs than the model's. Prepare it again with the model's.",
    )
    # A published tokenizer may have added tokens, such as [PAD], that its model has no rows for.
    for store in stores if tokenizer.vocab_size > vocab_size else ():
        max_token = store.find_max_token()
        require(
            max_token < vocab_size,
            f"{get_option_name('data.train')} contains token id {max_token}, and the model's "
            f"embedding has only {vocab_size} rows. Remove that token from the data.",
        )


def has_remote_source(data: DataConfig) -> bool:
    """Whether any source must be downloaded. Then only the required tokens are prepared."""
    return any(is_remote(get_pattern(e)) and not open_token_stores(e) for e in data.train)


def open_token_stores(entry: str) -> list[TokenStore]:
    source = get_pattern(entry)
    if not files.is_supported_path(source):
        return []
    directory = files.resolve_path(source)
    require(
        TokenStore.exists(directory) or not prepare.is_unfinished(directory),
        f"{directory} is an unfinished token store. Run its `jaxmtp prepare` again.",
    )
    return (
        [TokenStore.open(directory)]
        if TokenStore.exists(directory)
        else shards.open_shards(directory)
    )


def get_source_version(pattern: str) -> object:
    """A value that changes when the token stores or the files that `pattern` names do."""
    digests = [store.manifest.digest for store in open_token_stores(pattern)]
    return digests or [file.identity for file in find_files(pattern, pattern)]


def _check_sources_disjoint(inputs: list[_Input]) -> None:
    groups = [[*i.token_files, *(file for _, file in i.text_files)] for i in inputs]
    entries = collections.Counter(path for g in groups for path in {file.location for file in g})
    for path, count in entries.most_common(1):
        require(
            count == 1,
            f"{path} is in {count} entries of data.train, so one could train on what another holds "
            "out. Name it once, or set data.validation.",
        )
