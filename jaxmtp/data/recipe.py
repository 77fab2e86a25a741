"""Everything that determines a token store's contents."""

import dataclasses
import functools
import posixpath
from collections.abc import Iterator, Sequence

from jaxmtp.config.option_names import get_option_name
from jaxmtp.config.schema import DataConfig
from jaxmtp.data import examples, format1, reading, sources, splits, store
from jaxmtp.data.examples import Example, Tokens
from jaxmtp.data.normalization import Normalizer
from jaxmtp.data.sources import SourceFile
from jaxmtp.data.store import Split
from jaxmtp.data.tokenizer import Tokenizer
from jaxmtp.errors import require
from jaxmtp.utils import files

type CorpusFiles = list[tuple[Split, SourceFile]]


@dataclasses.dataclass(frozen=True)
class Recipe:
    files: CorpusFiles
    data: DataConfig
    tokenizer: Tokenizer
    shard: tuple[int, int] = (0, 1)  # Its index, and the shard count.
    version: int = store.FORMAT_VERSION

    @property
    def shard_files(self) -> CorpusFiles:
        """Training files are assigned round-robin, and the first shard has those for validation."""
        index, count = self.shard
        validation, train = ([e for e in self.files if e[0] == s] for s in ("validation", "train"))
        require(count <= len(train), f"{len(train)} files are too few for {count} shards.")
        return validation * (index == 0) + train[index::count]

    @property
    def max_tokens(self) -> int:
        return -(-self.data.max_tokens // self.shard[1])

    @property
    def path_independent_digest(self) -> str:
        """Excludes directories and file versions, so it is equal for all shards on all machines."""
        data = self.data
        tokenizer = self.tokenizer
        chat_settings: object = sorted(tokenizer.chat_templates.items()), tokenizer.chat_settings
        if self.version == 1:
            chat_settings = tokenizer.chat_templates.get("default")
        return files.compute_digest(
            self.version,
            [(split, posixpath.basename(file.path), file.size) for split, file in self.files],
            (tokenizer.fingerprint, chat_settings),
            (data.text_field, data.prompt_field, data.completion_field, data.prompt_template),
            (float(data.holdout), data.max_tokens),
        )

    @property
    def digest(self) -> str:
        return files.compute_digest(
            self.path_independent_digest, [file.identity for _, file in self.files]
        )

    @functools.cached_property
    def normalizer(self) -> Normalizer:
        return Normalizer(self.data, bool(self.tokenizer.chat_templates))

    def read_examples(self, file: SourceFile) -> Iterator[Example]:
        if self.version == 1:
            return format1.read_examples(file, self.data)
        return reading.read_examples(file, self.normalizer)

    def encode_examples(self, batch: Sequence[Example]) -> list[Tokens]:
        chat_encoder = format1.encode_chats if self.version == 1 else examples.encode_chats
        return examples.encode_examples(batch, self.tokenizer, chat_encoder)


def find_corpus(data: DataConfig) -> CorpusFiles:
    """Validation comes first, so that stopping at `max_tokens` truncates only training data."""
    train_option, validation_option = map(get_option_name, ("data.train", "data.validation"))
    require(data.train, f"{train_option} is empty: give it a file, a directory or a glob.")
    train = sources.find_files(data.train, train_option)
    validation = sources.find_files(data.validation, validation_option)
    train = exclude_validation_files(train, validation)
    by_split: dict[Split, list[SourceFile]] = {"validation": validation, "train": train}
    return [(split, file) for split, split_files in by_split.items() for file in split_files]


def exclude_validation_files(
    train: Sequence[SourceFile], validation: Sequence[SourceFile]
) -> list[SourceFile]:
    """A directory or glob for training may match the validation files too."""
    held_out = {file.location for file in validation}
    remaining = [file for file in train if not (held_out and file.location in held_out)]
    require(
        remaining,
        f"{get_option_name('data.validation')} takes every file of "
        f"{get_option_name('data.train')}.",
    )
    return remaining


def create_splitter(corpus_files: CorpusFiles, normalizer: Normalizer) -> splits.Splitter:
    """Holds out a fraction of the documents, or else those that the validation files have too."""
    if not normalizer.data.validation:
        return splits.Splitter(normalizer.data.holdout)
    keys = (
        splits.compute_key(example)
        for split, file in corpus_files
        if split == "validation"
        for example in reading.read_examples(file, normalizer)
        if example.starts_document
    )
    return splits.Splitter(validation_keys=frozenset(keys))
